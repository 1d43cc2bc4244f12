"""Training mixtures of experts, with even and skewed routing: a block, a full step and LoRA's.

Under Transformers' random weights all tokens choose the same experts. So the embedding here
outweighs what the layers add, and one constant channel gives each router a bias. Skewed biases
follow a power law, so that the busiest expert gets eight times the mean, or in OLMoE and gpt-oss
97% of the tokens. The skew is counted with stock's routers, after the timing.

- Stock has `grouped_mm`, since `batched_mm` would copy hundreds of gigabytes of weights.
- Liger's experts search all their candidates. OLMoE gets its parts for Qwen3-MoE, and gpt-oss keeps
  `grouped_mm`.
- torch.compile has each layer and the loss. PEFT gives experts a new class at every call, so its
  wrapper runs eagerly and the experts are compiled as a function of the summed weights.
- On gpt-oss, stock and torch.compile try eager and flex attention, and the others have flex.

A ratio needs those three peers, and counts Unsloth and eager experts where they ran. For the H200's
cases those two have their rows in `experts-other-peers.jsonl`, from another run on that kind of
card. Delete that file when `experts` has measured them again.

A block is a router and its experts with both passes, called with no pause for about a second. The
steps have 4096 tokens. LoRA's is checkpointed, with rank 16 on the attention's projections and on
the experts. A step's time is the median of 5, or one step where it takes over a second.
"""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks import expert_stacks, liger_tuning, machine, models, routing, stacks
from benchmarks.expert_stacks import GPT_OSS, OLMOE, QWEN, Variant
from benchmarks.harness import Harness, Task, without_compiler_pool
from benchmarks.machine import DEVICE, HAS_GPU
from benchmarks.rows import Row
from benchmarks.sustained import sustained_microseconds
from benchmarks.training import profile
from benchmarks.turns import Turn
from warpfit._hf.bench.training import Training

_TOKENS, _TINY_TOKENS = 4096, 64
_STEPS, _ROUNDS = 5, 7
_LIGER_SHARES = 7


class Case(NamedTuple):
    model: str
    kind: str  # "block", "full" or "LoRA"
    layers: int = 1
    tokens: int = _TOKENS

    def __str__(self) -> str:
        return f"{self.model}, {self.kind}" + f", {self.tokens}" * (self.kind == "block")

    def variants(self) -> list[Variant]:
        """Lists the peers, with those that take longest to set up first."""
        if self.model != GPT_OSS:
            return [Variant(x) for x in ("unsloth", "compile", "stock", "eager-experts", "liger")]
        flex = "flex" if HAS_GPU else ""  # On a CPU it has neither sinks nor a backward pass.
        both = [Variant(x, setting) for x in ("compile", "stock") for setting in (flex, "")]
        # These two run attention as stock does, whose rows show which kind is the faster.
        rest = [Variant("liger", flex), Variant("eager-experts", flex)]
        return list(dict.fromkeys([Variant("unsloth"), *both, *rest]))

    def most_gib(self) -> float:
        """Returns a rough bound on a peer's memory."""
        if self.kind == "block":
            return 8 + 1.25 * self.tokens / _TOKENS
        weights = models.mixture_gib(self.model, self.layers)
        loss = 14 * self.tokens * int(models.DIMENSIONS[self.model]["vocab_size"]) / 2**30
        if self.kind == "full":
            return 4 * weights + 0.5 * self.layers + loss + 2
        return weights + 0.25 * self.layers + loss + (14 if self.model == GPT_OSS else 7)


CASES = (
    Case(OLMOE, "full", 16),
    Case(QWEN, "full", 8),
    Case(QWEN, "LoRA", 48),
    Case(GPT_OSS, "LoRA", 24),
    Case(QWEN, "block"),
    Case(QWEN, "block", tokens=32768),
)


class _Step(Training):
    is_eager = False

    def __init__(self, module: Any, tokens: int, *, autocasts: bool = False) -> None:
        super().__init__(module, autocast=torch.bfloat16 if autocasts else None)
        self.module, self.tokens = module, tokens

    def forward(self) -> None:
        ids = torch.randint(self.module.config.vocab_size, (1, self.tokens), device=DEVICE)
        self.module(input_ids=ids, use_cache=False, logits_to_keep=1)

    def figures(self) -> Row:
        machine.forget_peak()
        seconds = [self.step(self.tokens)]
        if not (self.is_eager and seconds[0] > 1):  # It has nothing to adapt to a new routing.
            machine.forget_peak()
            seconds = [self.step(self.tokens) for _ in range(1 if seconds[0] > 1 else _STEPS)]
        return {
            "ms": round(statistics.median(seconds) * 1e3, 1),
            "peak_gib": machine.peak_gib(),
            "losses": [self.losses[0], self.losses[-1]],
        }


class _Block(_Step):
    """Is both passes of the router and the experts alone, with all gradients."""

    def __init__(self, model: Any, tokens: int, *, is_compiled: bool) -> None:
        super().__init__(model.model.layers[0].mlp, tokens)
        if is_compiled:
            self.module.compile(dynamic=False)
        self._x = routing.inputs(1, tokens, model.config.hidden_size).requires_grad_()
        self._dy = torch.randn_like(self._x)
        experts, router = self.module.experts, self.module.gate
        used = (experts.gate_up_proj[0].numel() + experts.down_proj[0].numel()) * router.top_k
        self._gflop = round(6 * tokens * (used + router.weight.numel()) / 1e9, 1)

    def forward(self) -> None:
        self.module(self._x)

    def step(self, tokens: int) -> float:
        start = time.perf_counter()
        self._passes()
        machine.wait()
        return time.perf_counter() - start

    def figures(self) -> Row:
        (us,) = sustained_microseconds({"": self._passes}, _ROUNDS if HAS_GPU else 1).values()
        return {"ms": round(us / 1e3, 3), "gflop": self._gflop}

    def _passes(self) -> None:
        self.module(self._x).backward(self._dy)
        self.module.zero_grad()
        self._x.grad = None


def _job(harness: Harness, variant: Variant, case: Case) -> _Step:
    depth = {"num_hidden_layers": min(case.layers, 2) if harness.is_tiny else case.layers}
    tokens = _TINY_TOKENS if harness.is_tiny else case.tokens
    model = expert_stacks.build(harness, variant, case.model, case.kind, **depth)
    if case.kind == "block":
        return _Block(model, tokens, is_compiled=variant.stack == "compile")
    return _Step(model, tokens, autocasts=case.kind == "LoRA" or variant.stack == "unsloth")


def _step_once(harness: Harness, variant: Variant, case: Case, turn: Turn) -> None:
    turn.reserve(case.most_gib())
    job = _job(harness, variant, case)
    job.step(job.tokens)


def _measure_peer(harness: Harness, variant: Variant, case: Case, turn: Turn) -> Iterator[Row]:
    if (variant.stack, case.kind) == ("compile", "LoRA"):
        expert_stacks.compile_experts_apart()
    if case.kind == "full" and variant.stack in ("compile", "unsloth"):
        # One layer compiles the same code, and meanwhile leaves the memory to others.
        _step_once(harness, variant, case._replace(layers=1), turn)
        machine.release_memory()
    turn.reserve(case.most_gib())
    job = _job(harness, variant, case)
    if variant.stack == "liger" and case.model != GPT_OSS:
        liger_tuning.search_briefly(is_shared=case.tokens == _TOKENS)
        with turn.alone():
            job.step(job.tokens)
    job.is_eager = variant.stack == "eager-experts"
    job.warm_up(job.tokens, 1 if job.is_eager else 2)
    with turn.alone():
        yield from _with_profiles(harness, job, _timed(job, variant, case))


def _measure_ours(harness: Harness, case: Case, turn: Turn) -> Iterator[Row]:
    # It times its kernels as it warms up, and keeps no graphs on a card that is full.
    turn.reserve(machine.memory_gib())
    job = _job(harness, variant := Variant("warpfit"), case)
    warm_up = job.warm_up(job.tokens, 4)
    rows = list(_with_profiles(harness, job, _timed(job, variant, case)))
    for row in rows:  # Last, since hooks would change how the layers run.
        routing.steer(job.module, row["routing"])
        yield row | warm_up | {"skew": routing.skew(routing.choices(job.module, job.forward))}


def _timed(job: _Step, variant: Variant, case: Case) -> list[Row]:
    rows = []
    for kind in routing.KINDS:
        routing.steer(job.module, kind)
        row = {"part": "expert step", "case": str(case), "layers": case.layers, "routing": kind}
        rows.append(row | variant._asdict() | job.figures() | stacks.counts(variant.stack))
    return rows


def _with_profiles(harness: Harness, job: _Step, rows: list[Row]) -> Iterator[Row]:
    for row in rows:
        routing.steer(job.module, row["routing"])
        yield row | (profile(job, job.tokens, harness.kernels) if harness.kernels else {})


def _compile_liger(harness: Harness, name: str, share: int, turn: Turn) -> Iterator[Row]:
    liger_tuning.only_compile(share, _LIGER_SHARES)
    _step_once(harness, Variant("liger"), Case(name, "block"), turn)
    return iter(())


def _ligers_compiles(harness: Harness, cases: list[Case]) -> list[Task]:
    return [
        Task(f"compiling {name}, liger", partial(_compile_liger, harness, name, share), {})
        for name in {case.model for case in cases} - {GPT_OSS}
        for share in range(_LIGER_SHARES if "liger" in harness.stacks else 0)
    ]


def run(harness: Harness) -> None:
    cases = [case for case in CASES if harness.cases_among([str(case)])]
    models.import_code_of({case.model for case in cases})
    without_compiler_pool()
    for case in cases if "warpfit" in harness.stacks else ():
        job = partial(_measure_ours, harness, case)
        harness.run_in_turns([expert_stacks.task(harness, case, Variant("warpfit"), job)])
    harness.run_in_turns(_ligers_compiles(harness, cases))
    peers = [(x, case) for case in cases for x in case.variants() if x.stack in harness.stacks]
    peers.sort(key=lambda peer: peer[1].variants().index(peer[0]))
    harness.run_in_turns(
        [
            expert_stacks.task(harness, case, x, partial(_measure_peer, harness, x, case))
            for x, case in peers
        ]
    )
