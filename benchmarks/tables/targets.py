"""What warpfit must reach, beside what the saved rows show.

A figure counts only if every peer that it names was measured with the same origin.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from benchmarks.rows import Row, of
from benchmarks.tables import (
    adapters,
    cells,
    decoding,
    experts,
    fusion,
    generation,
    tensor_cores,
    training,
)
from benchmarks.tables.cells import PEERS, Table, Tables

_MAIN = "qwen3-4b"
_DENSE = (_MAIN, "llama-3.1-8b", "mistral-7b", "phi-4-mini")
_FAMILIES = (*_DENSE, "gemma-4-e4b")
_PROGRAMS, _MODELS, _LONG_LORA_CASES = 30, 3, 4
_EXPERT_CASES = {
    "qwen3-30b-a3b, block, 4096": 1.2,
    "qwen3-30b-a3b, block, 32768": 1.15,
    "olmoe-1b-7b, full": 1.25,
    "qwen3-30b-a3b, full": 1.25,
    "qwen3-30b-a3b, LoRA": 1.4,
    "gpt-oss-20b, LoRA": 1.4,
}


class Target(NamedTuple):
    text: str
    low: float
    high: float
    figure: Callable[[], float]


def _at_least(bound: float, text: str, figure: Callable[[], float]) -> Target:
    return Target(text, bound, math.inf, figure)


def _at_most(bound: float, text: str, figure: Callable[[], float]) -> Target:
    return Target(text, -math.inf, bound, figure)


class _Unmeasured(Exception):
    pass


class _Saved:
    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows

    def every(self, part: str, fewest: int = 1, /, **fields: object) -> list[Row]:
        found = [row for row in of(part, self._rows) if fields.items() <= row.items()]
        if len(found) < fewest:
            raise _Unmeasured
        return found

    def ours(self, part: str, **fields: object) -> Row:
        return self.every(part, stack="warpfit", **fields)[-1]

    def beside(self, ours: Row, stacks: Iterable[str], *same: str) -> list[Row]:
        case = {name: ours[name] for name in ("origin", *same)}
        return [self.every(ours["part"], stack=stack, **case)[-1] for stack in stacks]

    def gain(self, ours: Row, figure: str, stacks: Iterable[str], *same: str) -> float:
        return cells.gain(ours, figure, self.beside(ours, stacks, *same))


def _ops(saved: _Saved) -> Iterator[Target]:
    def times(part: str, **fields: object) -> Any:
        return saved.every(part, **fields)[-1]["us"]

    def ratio(part: str, first: str, second: str, **fields: object) -> float:
        return float(times(part, **fields)[first] / times(part, **fields)[second])

    def worst(passes: Iterable[int], others: Iterable[str]) -> float:
        each = [row["us"] for row in saved.every("ops")]
        if not all(any(other in us for us in each) for other in others):
            raise _Unmeasured
        pairs = ((us["warpfit"], us[other]) for us in each for other in others if other in us)
        return float(max(ours[i] / theirs[i] for ours, theirs in pairs for i in passes))

    def first_call(cache: str) -> float:
        return float(max(row["ms"] for row in saved.every("first call", cache=cache)))

    def added() -> float:
        each = (row["us"] for row in saved.every("c++ call"))
        return float(statistics.median(us["wf_call"] - us["cuLaunchKernel"] for us in each))

    python = partial(ratio, "python call", "warpfit.ops.rms_norm", "F.silu")
    loss = partial(ratio, "step ops", "warpfit, owning the logits", "copy", op="cross_entropy")
    yield _at_most(1.10, "Ops forward, over a copy", partial(worst, [0], ["copy"]))
    yield _at_most(1.25, "Ops with backward, over a copy", partial(worst, [1], ["copy"]))
    yield _at_most(1.02, "Ops, over the best peer with 2% for noise", partial(worst, [0, 1], PEERS))
    yield _at_most(1.25, "Cross-entropy, over a copy", loss)
    yield _at_most(
        1.10, "AdamW, over a copy", partial(ratio, "step ops", "warpfit", "copy", op="adamw")
    )
    yield _at_most(0.3, "Microseconds that wf_call adds", added)
    yield _at_most(1.25, "A call from Python, over F.silu", python)
    yield _at_least(8, "A replay, over launches", partial(ratio, "region", "launched", "replayed"))
    yield _at_most(2000, "Milliseconds for a cold key", partial(first_call, "cold"))
    yield _at_most(5, "Milliseconds for a cached key", partial(first_call, "warm"))


def _training(saved: _Saved) -> Iterator[Target]:
    def step(model: str, tokens: int = 4096, cache: str = "cold") -> Row:
        return saved.ours("step", model=model, tokens=tokens, cache=cache)

    def gain(model: str, tokens: int = 4096, stacks: Iterable[str] = PEERS) -> float:
        return saved.gain(step(model, tokens), "ms", stacks, "model", "tokens")

    def memory(model: str) -> float:
        peers = saved.beside(step(model), PEERS, "model", "tokens")
        return float(step(model)["peak_gib"] / min(peers, key=lambda row: row["ms"])["peak_gib"])

    def checkpointed_memory() -> float:
        return 1 / saved.gain(saved.ours("checkpointed step"), "peak_gib", ["stock"], "model")

    def first_step(model: str, cache: str) -> float:
        ours = step(model, cache=cache)
        (stock,) = saved.beside(ours, ["stock"], "model", "tokens")
        return float(ours["first_step_s"] - stock["first_step_s"])

    yield _at_least(1.25, f"{_MAIN} step, over stock", partial(gain, _MAIN, stacks=["stock"]))
    for model in _FAMILIES:
        bound = 1.12 if model in _DENSE else 1.4
        yield _at_least(bound, f"{model} step, over the best peer", partial(gain, model))
    for model in _DENSE:
        yield _at_most(1.03, f"{model} memory, over that peer's", partial(memory, model))
    yield _at_most(1, f"{_MAIN} memory with checkpointing, over stock's", checkpointed_memory)
    short = partial(gain, _MAIN, 512, training.peers_at(512))
    yield _at_least(1.5, "512 tokens, over the best peer", short)
    yield _at_least(
        1.25,
        "Varying lengths, over the best peer",
        lambda: saved.gain(saved.ours("varying"), "seconds", PEERS),
    )
    for model in _FAMILIES:
        text = f"{model} first step, seconds above stock's"
        yield _at_most(10, text, partial(first_step, model, "cold"))
    yield _at_most(1, f"The same for {_MAIN}, warm", partial(first_step, _MAIN, "warm"))


def _decoding(saved: _Saved) -> Iterator[Target]:
    def token(model: str, batch: int = 1) -> Row:
        return saved.ours("decode", model=model, batch=batch)

    def share(model: str) -> float:
        ours = token(model)
        limits = {row["origin"]["gpu"]: row["gb_per_s"] for row in saved.every("bandwidth")}
        return float(ours["gb_per_s"] / limits.get(ours["origin"]["gpu"], math.nan))

    def least_gain() -> float:
        cases = (token(model, batch) for model in everyone for batch in (1, 8))
        return min(saved.gain(row, "ms", decoding.PEERS, "model", "batch") for row in cases)

    def error() -> float:
        errors = saved.every("decode accuracy")[-1]["error"]
        return float(errors["warpfit"] / errors["stock"])

    everyone = (*_FAMILIES, "qwen3-0.6b")
    for bound, model in (0.7, "llama-3.1-8b"), (0.6, _MAIN):
        yield _at_least(bound, f"{model} decoding, share of the bandwidth", partial(share, model))
    yield _at_least(1.3, "Decoding, least gain over the best peer", least_gain)
    yield _at_most(1, "Error of the logits, over stock's", error)


def _generation(saved: _Saved) -> Iterator[Target]:
    def token(model: str, kind: str, batch: int = 1, context: int = 1024) -> Row:
        return saved.ours("token", case=f"{model}, {kind}, {batch} x {context}")

    def share(*case: Any) -> float:
        """The bounds are an H100's. An H200 has the same latencies, and so is given six points."""
        card = (ours := token(*case))["origin"]["gpu"] or "CPU"
        return experts.share(ours) + 0.06 * ("H200" in card)

    def lead(peer: str) -> float:
        timed = (x for x in sampled if peer != "continuous" or x[2] <= generation.MOST_CONTINUOUS)
        return min(saved.gain(token(*case), "ms", [peer], "case") for case in timed)

    def over_plain(kind: str) -> float:
        return float(token(_MAIN, "greedy")["ms"] / token(_MAIN, kind)["ms"])

    def encoders(use: str) -> float:
        ours = saved.every("encoder", 3, case=use, stack="warpfit")
        return min(saved.gain(row, "ms", ["stock"], "model", "case") for row in ours)

    def first_token() -> float:
        (stock,) = saved.beside(ours := saved.ours("cold start"), ["stock"])
        return float(ours["seconds"]["1"] - stock["seconds"]["1"])

    sampled = [(x, "sampled", batch) for x in _DENSE[:2] for batch in (1, 8, 16, 32, 128)]
    yield _at_least(0.7, "Sampling, least share", lambda: min(share(*each) for each in sampled))
    for peer, name in generation.PEERS.items():
        yield _at_least(1, f"Sampling, least gain over {name}", partial(lead, peer))
    for model, context, bound in (
        (_MAIN, 1024, 0.78),
        ("qwen3-0.6b", 1024, 0.52),
        (_MAIN, 32768, 0.76),
    ):
        text = f"{model} at {context} tokens, share of the floor's speed"
        yield _at_least(bound, text, partial(share, model, "greedy", 1, context))
    for kind, bound in ("LoRA", 0.85), ("NF4", 1.3):
        yield _at_least(bound, f"Decoding with {kind}, over without", partial(over_plain, kind))
    yield _at_least(
        4, "GRPO, over stock", lambda: saved.gain(saved.ours("grpo"), "seconds", ["stock"])
    )
    for use, bound in ("inference", 3), ("training", 1.4):
        yield _at_least(bound, f"Encoders' {use}, least gain over stock", partial(encoders, use))
    yield _at_most(2, "A first token, seconds above stock's", first_token)


def _deployment(saved: _Saved) -> Iterator[Target]:
    def step(part: str) -> float:
        return float(saved.every(part, use="train")[-1]["ms"])

    def growth() -> float:
        row = saved.every("soak")[-1]
        return float(max(kib[-1] / kib[0] for kib in (row["host kib"], row["device kib"]) if kib))

    def opening() -> float:
        return float(max(row["ms"]["slowest"] for row in saved.every("bundle", 2)))

    yield _at_most(120, "Seconds to prewarm", lambda: saved.every("prewarm")[-1]["seconds"])
    yield _at_most(
        0, "Compiles when frozen", lambda: saved.every("frozen")[-1]["so far"]["compiles"]
    )
    yield _at_most(1.02, "A frozen step, over a tuned one", lambda: step("frozen") / step("tuned"))
    yield _at_most(10, "Milliseconds to open a bundle", opening)
    yield _at_most(1.01, "Memory after a soak, over that after its first tenth", growth)


def _fusion(saved: _Saved) -> Iterator[Target]:
    def example(case: str, stack: str = "warpfit") -> Row:
        return saved.every("fusion examples", case=case, stack=stack)[-1]

    def gain(case: str, *stacks: str, of: str = "warpfit") -> float:
        return saved.gain(example(case, of), "us", stacks, "case")

    def kernels(case: str) -> float:
        return len(example(case).get("kernels", ())) or math.nan

    def error(case: str) -> float:
        return float(example(case)["error"])

    def programs() -> list[Row]:
        ours = saved.every("fusion programs", _PROGRAMS, stack="warpfit")
        return ours + saved.every("fusion models", _MODELS, stack="warpfit")

    def gains(figure: str, *stacks: str) -> list[float]:
        return [saved.gain(row, figure, stacks, "case") for row in programs()]

    def relative_error(ours: Row) -> float:
        """The layout decides whether cuDNN takes TF32, so either peer may be the yardstick."""
        peers = saved.beside(ours, ["stock", "compile"], "case")
        return float(ours["error"] / max(row["error"] for row in peers))

    def mean(figure: str, *stacks: str) -> float:
        return statistics.geometric_mean(gains(figure, *stacks))

    def in_bf16() -> float:
        ours = saved.every("fusion bf16", _PROGRAMS + _MODELS, stack="warpfit")
        return statistics.geometric_mean(
            saved.gain(x, "us", fusion.EVERY_MODE, "case") for x in ours
        )

    yield _at_least(1.15, "Programs in bf16, over torch.compile's best", in_bf16)
    for bound, case in (3.8, "conv, small"), (5, "linear, small"):
        yield _at_least(bound, f"{case}, over torch.compile", partial(gain, case, "compile"))
        delivered = partial(gain, case, "compile", of="optimized")
        yield _at_least(bound, f"{case}, the same without Dynamo", delivered)
        yield _at_least(1, f"{case}, over reduce-overhead", partial(gain, case, "reduce-overhead"))
        yield _at_most(1, f"{case}, kernels", partial(kernels, case))
        yield _at_most(1e-5, f"{case}, error", partial(error, case))
    for case in ("conv, large", "linear, large"):
        yield _at_least(
            1, f"{case}, over the best peer", partial(gain, case, "stock", *fusion.PEERS)
        )
    yield _at_most(
        2, "Programs, worst error over the peers'", lambda: max(map(relative_error, programs()))
    )
    yield _at_least(1, "Programs, least gain over stock", lambda: min(gains("us", "stock")))
    yield _at_least(1.1, "Programs, over torch.compile's best", partial(mean, "us", *fusion.PEERS))
    yield _at_least(
        3, "Programs, its first call over ours", partial(mean, "first_call_s", "compile")
    )


def _hybrid(saved: _Saved) -> Iterator[Target]:
    def delta_rule(passes: int) -> float:
        ours = saved.ours("hybrid", op="delta_rule", shape="4096 x 32 x 128")
        return float(ours["us"][passes] / saved.beside(ours, ["fla"], "op", "shape")[0]["us"][0])

    def convolution() -> float:
        row = saved.ours("hybrid", op="causal_conv")
        return float(row["us"][0] / row["copy"][0])

    def step() -> float:
        yardstick = saved.ours("yardstick")
        ours = saved.ours("step", model="qwen3.5-4b", origin=yardstick["origin"])
        return float(ours["ms"] / yardstick["ms"])

    def gain(batches: str, stacks: Iterable[str]) -> float:
        ours = saved.ours("packing", batches=batches)
        peers = saved.beside(ours, stacks, "batches")
        return float(ours["tokens_per_s"] / max(row["tokens_per_s"] for row in peers))

    def fill() -> float:
        return float(saved.every("packing fill", samples=1000)[-1]["filled"])

    yield _at_most(1, "Delta rule forward, over fla's", partial(delta_rule, 0))
    yield _at_most(5, "Delta rule with backward, over fla's forward", partial(delta_rule, 1))
    yield _at_most(1.25, "Causal convolution, over a copy", convolution)
    yield _at_most(1.3, f"qwen3.5-4b step, over {_MAIN}'s", step)
    yield _at_least(2.2, "Padded batches, over stock", partial(gain, "padded", ["stock"]))
    yield _at_least(1.4, "Padded batches, over the best peer", partial(gain, "padded", PEERS))
    yield _at_least(1.6, "Packed rows, over the best peer", partial(gain, "packed", PEERS))
    yield _at_least(0.98, "Packed rows, filled", fill)


def _is_long_lora(case: str) -> bool:
    return ", LoRA, 2" in case and "dropout" not in case


def _adapters(saved: _Saved) -> Iterator[Target]:
    def least_gain(figure: str, count: int, chosen: Callable[[str], bool]) -> float:
        ours = [row for row in saved.every("adapter step", stack="warpfit") if chosen(row["case"])]
        if len(ours) < count:
            raise _Unmeasured
        return min(saved.gain(row, figure, adapters.peers_beside(row), "case") for row in ours)

    def expansion() -> float:
        times = saved.every("expansion")[-1]["us"]
        return float(times["warpfit"] / times["copy"])

    kinds: dict[str, tuple[float, int, Callable[[str], bool]]] = {
        "LoRA": (1.2, _LONG_LORA_CASES, _is_long_lora),
        "QLoRA": (1.25, 2, lambda case: "QLoRA" in case),
        "Dropout and DoRA": (1.25, 2, lambda case: "dropout" in case or "DoRA" in case),
        "LoRA at 512 tokens": (1.25, 2, lambda case: "x 512" in case),
    }
    for text, (bound, count, chosen) in kinds.items():
        figure = partial(least_gain, "ms", count, chosen)
        yield _at_least(bound, f"{text}, over the best peer", figure)
    memory = "Adapters' memory, over the leanest peer's"
    yield _at_most(1.05, memory, lambda: 1 / least_gain("peak_gib", 10, bool))
    yield _at_most(1.15, "Expanding NF4, over a copy", expansion)


def _tensor_cores(saved: _Saved) -> Iterator[Target]:
    def least_gain(start: str, count: int) -> float:
        cases = [row for row in saved.every("tensor cores") if row["case"].startswith(start)]
        if len(cases) < count:
            raise _Unmeasured
        return min(map(tensor_cores.gain, cases))

    def packed_step(model: str) -> float:
        return saved.gain(saved.ours("packed step", model=model), "ms", PEERS, "model")

    def adapter_step() -> float:
        ours = saved.every("adapter route", _LONG_LORA_CASES, stack="warpfit")
        return min(saved.gain(row, "ms", ["libraries"], "case") for row in ours)

    yield _at_least(0.95, "GEMMs, over cuBLAS", partial(least_gain, "GEMM", 15))
    yield _at_least(1.04, "A gated MLP, over cuBLAS", partial(least_gain, "gated MLP", 1))
    for case, peer, bound in (
        ("causal", "cuDNN", 1),
        ("packed", "flash", 1.4),
        ("window", "flash", 1.4),
    ):
        figure = partial(least_gain, f"attention, {case}, both", 1)
        yield _at_least(bound, f"Attention, {case}, over {peer}", figure)
    for model in _DENSE:
        packed = partial(packed_step, model)
        yield _at_least(1.2, f"{model} packed step, over the best peer", packed)
    yield _at_least(1.05, "LoRA, over warpfit on the libraries", adapter_step)


def _experts(saved: _Saved) -> Iterator[Target]:
    def pairs(case: str) -> Iterator[tuple[Row, Row]]:
        """Yields warpfit's row and the fastest peer's, for each routing."""
        for routing in ("even", "skewed"):
            ours = saved.ours("expert step", case=case, routing=routing)
            each = saved.every("expert step", case=case, routing=routing)
            # A peer that is not needed counts from any run on the same card.
            card = ours["origin"].get("gpu")
            rows = [
                row
                for row in each
                if row["origin"] == ours["origin"]
                or (row["stack"] not in cells.STACKS and row["origin"].get("gpu") == card)
            ]
            (group,) = experts.at_their_best(rows, "routing").values()
            if (peer := experts.best_peer(group, PEERS)) is None:
                raise _Unmeasured
            yield ours, peer

    def gain(case: str) -> float:
        return min(cells.gain(ours, "ms", [peer]) for ours, peer in pairs(case))

    def memory(case: str) -> float:
        return float(max(ours["peak_gib"] / peer["peak_gib"] for ours, peer in pairs(case)))

    def share(model: str, batch: int) -> float:
        return experts.share(saved.ours("expert decode", model=model, batch=batch))

    for case, bound in _EXPERT_CASES.items():
        yield _at_least(bound, f"{case}, over the best peer", partial(gain, case))
        if "LoRA" in case:
            yield _at_most(1, f"{case}, memory over that peer's", partial(memory, case))
    for model in ("qwen3-30b-a3b", "gpt-oss-20b"):
        for batch, bound in (1, 0.5), (8, 0.55):
            text = f"{model} decoding at batch {batch}, share of the bandwidth"
            yield _at_least(bound, text, partial(share, model, batch))


def _outside(saved: _Saved) -> Iterator[Target]:
    def gain(case: str) -> float:
        return tensor_cores.gain(saved.every("outside kernel", case=case)[-1])

    for case in "wkv", "unpack", "rmsnorm":
        yield _at_least(1, f"Another project's {case}, over nvcc's build", partial(gain, case))


def _exported(saved: _Saved) -> Iterator[Target]:
    def gain(case: str, *peers: str) -> float:
        return saved.gain(
            saved.every("exported", case=case, stack="exported")[-1], "ms", peers, "case"
        )

    def largest(figure: str) -> float:
        return float(max(row[figure] for row in saved.every("exported start")))

    for model in _MAIN, "llama-3.1-8b":
        for case in (f"{model}, decoding, {batch} x 512" for batch in (1, 32)):
            yield _at_least(1, f"Exported {case}, over generate()", partial(gain, case, "warpfit"))
        case = f"{model}, prefill, 1 x 2048"
        yield _at_least(
            1,
            f"Exported {case}, over torch.compile",
            partial(gain, case, "compile", "reduce-overhead"),
        )
    for bound, shape in (1.3, "1 x 128"), (1, "32 x 512"):
        case, peers = f"modernbert, forward, {shape}", ("reduce-overhead", "aotinductor")
        yield _at_least(bound, f"Exported {case}, over the best peer", partial(gain, case, *peers))
    yield _at_most(0.5, "Seconds to an exported model's first result", partial(largest, "first_s"))
    yield _at_most(30, "MB beside an exported model's weights", partial(largest, "mb"))


def _cells(target: Target) -> list[object]:
    need = f"at most {target.high:g}" if target.low < 0 else f"at least {target.low:g}"
    try:
        figure = target.figure()
    except _Unmeasured:
        return [target.text, need, "-", "not measured"]
    is_met = target.low <= figure <= target.high
    return [target.text, need, f"{figure:.4g}", "met" if is_met else "MISSED"]


def _targets(rows: list[Row]) -> Table:
    topics = _ops, _training, _adapters, _tensor_cores, _decoding, _deployment, _fusion, _hybrid
    return ["Figure", "Must be", "Is", "Verdict"], [
        _cells(target)
        for topic in (*topics, _experts, _generation, _outside, _exported)
        for target in topic(_Saved(rows))
    ]


TABLES: Tables = {"targets": _targets}
