"""Greedy generate() in bf16, beside stock and stock with a static cache and torch.compile.

The prompt has 512 tokens, and 128 are new. A token's time is the whole call less one that ends
after the prompt: the median of three calls, or one call for stock.

- Stock has cuDNN's attention off, since it would build a plan for each token.
- torch.compile is what Transformers starts for a static cache, with CUDA Graphs. Its large models'
  layers share one layer's weights, so that all can compile at once. A layer is still several times
  the L2.
- warpfit is the import alone, with its kernels tuned at the first call.

The bandwidth is the fastest of three plain reads of 4 GiB.
"""

import collections
import importlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import models, stacks, training
from benchmarks.harness import Harness, Job, processes, without_compiler_pool
from benchmarks.kernel_time import busy_microseconds, cold_microseconds, kernels_of
from benchmarks.machine import DEVICE
from benchmarks.rows import Row
from warpfit._hf.bench import generation

_SMALL_MODEL = "qwen3-0.6b"
BATCHES = (1, 8)


class Generation(generation.Generation):
    def __init__(
        self, harness: Harness, stack: str, name: str, model: Any = None, new_tokens: int = 128
    ) -> None:
        if stack == "warpfit":
            importlib.import_module("warpfit.auto")
        model = models.build(name, is_tiny=harness.is_tiny) if model is None else model
        super().__init__(model, stack, *(16, 8) if harness.is_tiny else (512, new_tokens))
        self.name = name

    def row(self, batch: int) -> Row:
        token = self.token_seconds(batch)
        return {
            "part": "decode",
            "model": self.name,
            "batch": batch,
            "stack": self.stack,
            "ms": round(token * 1e3, 3),
            "gb_per_s": round(weight_bytes(self.model) / token / 1e9),
        }


def weight_bytes(model: Any) -> int:
    """Returns what a token reads: all but the embedding tables, of which it needs a row each."""
    parts = (m for m in model.modules() if not isinstance(m, torch.nn.Embedding))
    return sum(p.nbytes for module in parts for p in module.parameters(recurse=False))


def gigabytes_per_second(harness: Harness) -> int:
    """Returns the card's bandwidth: the fastest of three ways to read 4 GiB."""
    from warpfit._ops import clip

    x = torch.randn(1 << (20 if harness.is_tiny else 30), device=DEVICE)
    matrix = x.view(-1, 1 << 13)
    readers: list[Callable[[], object]] = [
        x.sum,
        partial(matrix.mv, matrix[0]),
        partial(clip.total_norm, [x]),
    ]
    microseconds = min(map(cold_microseconds, readers))
    return round(x.nbytes / microseconds / 1e3)


def _bandwidth(harness: Harness) -> Iterator[Row]:
    yield {"part": "bandwidth", "gb_per_s": gigabytes_per_second(harness)}


def _measure(harness: Harness, stack: str, name: str) -> Iterator[Row]:
    job = Generation(harness, stack, name)
    tokens = 2 if stack == "stock" else job.new_tokens
    for batch in BATCHES:
        job.seconds(batch, tokens)
        yield job.row(batch) | stacks.counts(stack)
    for batch in BATCHES if harness.kernels else ():
        yield {"part": "decode profile", "model": name, "batch": batch} | profile(
            partial(job.generate, batch), harness.kernels
        )


def profile(generate: Callable[[int], object], count: int) -> Row:
    """Microseconds a token. Kernels overlap, so each is charged for how much later it ends."""
    tokens = 9
    generate(tokens)
    prefill = len(kernels_of(lambda: generate(1)))
    kernels = kernels_of(lambda: generate(tokens))[prefill:]
    totals: collections.Counter[str] = collections.Counter()
    reached = 0
    for (start, end), name in kernels:
        totals[name[:80]] += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return {
        "gpu_us": round(busy_microseconds(span for span, _ in kernels) / (tokens - 1)),
        "launches": len(kernels) // (tokens - 1),
        "kernels": [(round(ns / 1e3 / (tokens - 1)), key) for key, ns in totals.most_common(count)],
    }


def share_weights_between_layers(model: Any, part: str = "") -> None:
    """A large model's layer is several times the L2, so this saves memory and no time."""
    first: dict[tuple[str, torch.Size], Tensor] = {}
    for name, parameter in model.named_parameters():
        role = re.sub(r"\d+", "", name), parameter.shape
        if part in name:
            parameter.data = first.setdefault(role, parameter.data)
    torch.cuda.empty_cache()


def _measure_compiled(
    harness: Harness, name: str, batch: int, turn: Any, all_compiled: Any
) -> Iterator[Row]:
    """Each takes minutes to compile, so all do that side by side. Then each is timed alone."""
    try:
        with turn:
            job = Generation(harness, "compile", name)
            if name != _SMALL_MODEL:
                share_weights_between_layers(job.model)
        # With a sliding cache every length has a graph, which the second call records.
        for _ in range(2):
            job.seconds(batch, job.new_tokens)
    finally:
        all_compiled.wait(harness.timeout)
    with turn:
        yield job.row(batch)


def _accuracy(harness: Harness, name: str) -> Iterator[Row]:
    """Every run is forced along the same tokens."""
    import warpfit

    job = Generation(harness, "warpfit", name)
    logits = partial(job.forced_logits, 1, min(32, job.new_tokens))
    runs = {"warpfit": logits()}
    torch.backends.cuda.enable_cudnn_sdp(False)
    with warpfit.disabled():
        runs["stock"] = logits()
        job.model.float()
        exact = logits()
    errors = {stack: float((run - exact).norm() / exact.norm()) for stack, run in runs.items()}
    yield {"part": "decode accuracy", "model": name, "error": errors}


def run(harness: Harness) -> None:
    def measure(name: str, part: str, job: Job) -> None:
        if name in names:
            harness.run(
                f"{name}, {part}", job, WARPFIT_CACHE=str(harness.scratch / f"{name}.cache")
            )

    larger = [models.MAIN] if harness.is_tiny else training.FAMILIES
    names = harness.cases_among([*larger, _SMALL_MODEL])
    models.import_code_of(names)
    harness.run("bandwidth", partial(_bandwidth, harness), WARPFIT_CACHE=harness.new_folder())
    for name in names:
        for stack in harness.stacks_among("warpfit", "stock"):
            measure(name, stack, partial(_measure, harness, stack, name))
    if "warpfit" in harness.stacks:
        measure(_SMALL_MODEL, "accuracy", partial(_accuracy, harness, _SMALL_MODEL))
    if "compile" in harness.stacks and names:
        without_compiler_pool()
        cases = [(name, batch) for name in names for batch in BATCHES]
        waits = processes.Lock(), processes.Barrier(len(cases))
        jobs = [partial(_measure_compiled, harness, *case, *waits) for case in cases]
        harness.run_together("torch.compile", jobs)
