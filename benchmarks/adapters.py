"""A step of LoRA, DoRA and QLoRA as Trainer does it with bf16=True, and the expansion of NF4.

The adapters are float32, of rank 16, on all projections. QLoRA has double quantisation. Every stack
gets the same checkpointing, so Unsloth's offloaded kind does not count as the best peer. The run
needs Unsloth.

Each stack starts with its compiled kernels in the cache, and warpfit's are its default
configurations. A time is the median of 5 steps, or of 11 at 512 tokens. The pools of CUDA Graphs
count in full in the peak.
"""

import importlib
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks import machine, models, stacks
from benchmarks.harness import Harness, Task, without_compiler_pool
from benchmarks.kernel_time import cold_microseconds, copy_microseconds
from benchmarks.machine import DEVICE, HAS_GPU
from benchmarks.rows import Row
from benchmarks.training import profile
from benchmarks.turns import Turn
from warpfit._hf.bench import adapters
from warpfit._hf.bench.peers import COMPILE_MODES, by_unsloth
from warpfit._hf.bench.training import Training
from warpfit._tools.bench.case import UNSLOTH_SETTINGS

_WARM_UP_STEPS = 4
_SHALLOW_GIB = 8


class Case(NamedTuple):
    model: str
    method: str = "LoRA"
    is_checkpointed: bool = False
    dropout: float = 0.0
    batch: int = 2
    tokens: int = 2048

    def __str__(self) -> str:
        extras = ["checkpointed"] * self.is_checkpointed + ["dropout"] * bool(self.dropout)
        return ", ".join([self.model, self.method, f"{self.batch} x {self.tokens}", *extras])


CASES = (
    *(
        Case(model, method, is_checkpointed)
        for model in (models.MAIN, "llama-3.1-8b")
        for method, is_checkpointed in (("LoRA", False), ("LoRA", True), ("QLoRA", True))
    ),
    Case(models.MAIN, dropout=0.05),
    Case(models.MAIN, "DoRA"),
    *(Case(model, batch=1, tokens=512) for model in (models.MAIN, "qwen3-0.6b")),
)


def peers_of(case: Case) -> list[str]:
    """torch.compile's CUDA Graphs raise under checkpointing, which only Unsloth can offload."""
    own = "unsloth-offloaded" if case.is_checkpointed else "reduce-overhead"
    return ["stock", "liger", "compile", "unsloth", own]


def _lora(case: Case) -> dict[str, Any]:
    return adapters.LORA | {"lora_dropout": case.dropout, "use_dora": case.method == "DoRA"}


def _by_peft(harness: Harness, stack: str, case: Case, **overrides: Any) -> Any:
    model = stacks.build(
        stack, case.model, is_tiny=harness.is_tiny, may_checkpoint=False, **overrides
    )
    if case.method == "QLoRA":
        adapters.quantize(model)
    if case.is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return adapters.with_lora(model, **_lora(case))


def _by_unsloth(harness: Harness, stack: str, case: Case) -> Any:
    folder = models.saved(case.model, harness.scratch, is_tiny=harness.is_tiny)
    kind = "unsloth" if stack == "unsloth-offloaded" else case.is_checkpointed
    return by_unsloth(folder, case.tokens, kind, _lora(case), in_4_bits=case.method == "QLoRA")


def _most_gib(stack: str, case: Case) -> float:
    """Returns a rough bound on a peer's memory, from Qwen3-4B's at 4096 tokens."""
    layers: float = 3 if case.is_checkpointed else 24 if stack in ("stock", "liger") else 18
    layers *= 2.2 if case.method == "DoRA" else 1.35 if case.dropout else 1
    weights, loss = models.weights_gib(case.model), 10 if stack == "stock" else 4
    activations = layers * (weights / models.weights_gib(models.MAIN)) ** 0.5 + loss
    return float(weights + 2 + activations * case.batch * case.tokens / 4096)


def _compile(harness: Harness, stack: str, case: Case, turn: Turn) -> Iterator[Row]:
    """Fills the caches. A first layer differs from the rest: its input has no gradient."""
    turn.reserve(_SHALLOW_GIB)
    job = Training(
        _by_peft(harness, stack, case, num_hidden_layers=2), case.batch, autocast=torch.bfloat16
    )
    job.step(16 if harness.is_tiny else case.tokens)
    return iter(())


def _save_for_unsloth(harness: Harness, name: str, turn: Turn) -> Iterator[Row]:
    turn.reserve(models.weights_gib(name) + 2)
    models.saved(name, harness.scratch, is_tiny=harness.is_tiny)
    return iter(())


def _measure_step(harness: Harness, part: str, stack: str, case: Case, turn: Turn) -> Iterator[Row]:
    # warpfit keeps no graphs on a card that is full, so only two others may wait beside it.
    turn.reserve(machine.memory_gib() / 3.1 if stack in stacks.OURS else _most_gib(stack, case))
    build = _by_unsloth if stack.startswith("unsloth") else _by_peft
    job = Training(build(harness, stack, case).train(), case.batch, autocast=torch.bfloat16)
    tokens = 16 if harness.is_tiny else case.tokens
    if stack not in stacks.OURS:  # Ours times its kernels and the host as it warms up.
        job.warm_up(tokens, 2)
    with turn.alone():
        job.warm_up(tokens, _WARM_UP_STEPS if stack in stacks.OURS else 1)
        machine.forget_peak()
        seconds = [job.step(tokens) for _ in range(5 if case.batch > 1 else 11)]
        row = {
            "part": part,
            "case": str(case),
            "stack": stack,
            "peers": peers_of(case),
            "ms": round(statistics.median(seconds) * 1e3, 1),
            "peak_gib": machine.peak_gib(),
            "losses": [job.losses[0], job.losses[-1]],
            **stacks.counts(stack),
        }
        if HAS_GPU and harness.kernels:
            row |= profile(job, tokens, harness.kernels)
    yield row


def _measure_expansion(is_tiny: bool) -> Iterator[Row]:
    from warpfit._hf.adapters.bitsandbytes import described

    functional = importlib.import_module("bitsandbytes.functional")
    shape = (128, 64) if is_tiny else (9728, 2560)
    dense = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)
    codes, state = functional.quantize_4bit(dense, **adapters.NF4)
    weight: Any = described(codes, state)
    times = {
        "copy": copy_microseconds(dense.nbytes + codes.nbytes + state.absmax.nbytes),
        "bitsandbytes": cold_microseconds(lambda: functional.dequantize_4bit(codes, state)),
        "warpfit": cold_microseconds(lambda: weight.expanded(dense.dtype)),
    }
    yield {"part": "expansion", "shape": " x ".join(map(str, shape)), "us": times}


def _preparations(harness: Harness, rows: list[tuple[str, Case]], cache: str) -> Iterator[Task]:
    for name in {case.model for stack, case in rows if stack.startswith("unsloth")}:
        yield Task(f"saving {name}", partial(_save_for_unsloth, harness, name), {})
    untuned = {"WARPFIT_CACHE": cache, "WARPFIT_TUNE_SECONDS": "0"}  # The GPU is not its own.
    for wanted in (*COMPILE_MODES, "warpfit"):
        for case in (case for stack, case in rows if stack == wanted):
            job = partial(_compile, harness, wanted, case)
            yield Task(f"compiling {case}, {wanted}", job, untuned)


def _measurement(harness: Harness, part: str, stack: str, case: Case, cache: str) -> Task:
    job = partial(_measure_step, harness, part, stack, case)
    environment = harness.settings_of(stack, cache) | UNSLOTH_SETTINGS
    return Task(f"{case}, {stack}", job, environment, "unsloth" if "unsloth" in stack else "")


def _chosen(harness: Harness) -> list[Case]:
    cases = [case for case in CASES if harness.cases_among([str(case)])]
    return [case for case in cases if case.model == models.MAIN or not harness.is_tiny]


def _run_groups(harness: Harness, part: str, *groups: list[tuple[str, Case]]) -> None:
    every = [row for rows in groups for row in rows]
    models.import_code_of({case.model for _, case in every})
    without_compiler_pool()
    cache = harness.new_folder()
    harness.run_in_turns(list(_preparations(harness, every, cache)))
    for rows in groups:
        harness.run_in_turns([_measurement(harness, part, *row, cache) for row in rows])


def run(harness: Harness) -> None:
    cases = _chosen(harness)
    ours = [(stack, case) for case in cases for stack in harness.stacks_among("warpfit")]
    peers = [(stack, case) for case in cases for stack in harness.stacks_among(*peers_of(case))]
    peers.sort(key=lambda row: not row[0].startswith("unsloth"))  # Its start takes the longest.
    if harness.cases_among(["expansion"]):
        job = partial(_measure_expansion, harness.is_tiny)
        harness.run("expansion", job, **harness.tuned_in_full())
    _run_groups(harness, "adapter step", ours, peers)


def run_routes(harness: Harness) -> None:
    """Times the long LoRA jobs on Hopper's templates and on the libraries."""
    cases = [x for x in _chosen(harness) if x == Case(x.model, "LoRA", x.is_checkpointed)]
    rows = [(stack, case) for case in cases for stack in harness.stacks_among(*stacks.OURS)]
    _run_groups(harness, "adapter route", rows)
