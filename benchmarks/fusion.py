"""Generated kernels beside stock and torch.compile, without gradients.

A time is that of many calls in a row, so the host's share counts. "Without Dynamo" is the module
that `warpfit optimize` delivers. The error is the largest against float64. First calls start from
empty caches, and the peers' may be lengthened by compiling side by side on one core each.

The float32 runs have PyTorch's defaults, so convolutions may round to TF32 and matrix products may
not. The runs in bf16 and with TF32 allowed add the peer's `max-autotune`.
"""

import copy
import importlib
import os
import time
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import warpfit
from benchmarks import machine, programs
from benchmarks.harness import Harness, processes, without_compiler_pool
from benchmarks.kernel_time import kernels_of
from benchmarks.machine import DEVICE, HAS_GPU
from benchmarks.rows import Row
from warpfit._compile.export.optimize import optimize
from warpfit._tools.timing import seconds_per_call

_PEERS = ("compile", "reduce-overhead")
# "optimized" is the module that `warpfit optimize` delivers, which is called without Dynamo.
_STACKS = ("stock", *_PEERS, "warpfit", "optimized")
# max-autotune times its own candidates, so it compiles only when it has the GPU to itself.
_ROUNDED_STACKS = ("stock", *_PEERS, "max-autotune", "warpfit")
_ROUNDED = ("bf16", "tf32")

_WARM_UP_CALLS, _TIMED_SECONDS = 12, 0.05


def _with_own_code(model: nn.Module) -> nn.Module:
    """Dynamo keeps one list of compiled forms for a function, which stacks must not share."""
    twin, forward = copy.deepcopy(model), type(model).forward
    own = types.FunctionType(forward.__code__.replace(), forward.__globals__)
    twin.__class__ = type(type(model).__name__, (type(model),), {"forward": own})
    return twin


def _prepared(stack: str, model: nn.Module, x: Tensor) -> tuple[Callable[[Tensor], Tensor], float]:
    """The stack's form of the model, and the seconds to the end of its first call."""
    run: Any = _with_own_code(model)
    start = time.perf_counter()
    if stack == "optimized":
        run = optimize(run, [x])
    elif stack == "warpfit":
        run = torch.compile(run, backend="warpfit")
    elif stack != "stock":
        run = torch.compile(run, mode=None if stack == "compile" else stack)
    run(x)
    machine.wait()
    return run, round(time.perf_counter() - start, 2)


def _dynamo_alone(model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    """With a back end that does no work, which no other can beat."""
    results = (model(x),)
    return torch.compile(_with_own_code(model), backend=lambda *_: lambda *_: results)


def _microseconds(run: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """For each of many calls in a row: the host's time or the GPU's, whichever is longer."""
    for _ in range(_WARM_UP_CALLS if HAS_GPU else 1):
        run(x)
    return round(1e6 * seconds_per_call(partial(run, x), x.device, _TIMED_SECONDS), 1)


def _measure(
    harness: Harness, part: str, name: str, case: programs.Case, turn: Any, all_compiled: Any
) -> Iterator[Row]:
    """The peers compile side by side. Then this process has the GPU, and warpfit tunes on it."""
    os.environ.update(harness.empty_caches())
    torch.set_grad_enabled(False)
    try:
        torch.manual_seed(0)
        with torch.device(DEVICE) as device:
            model, x = case.build(), case.input(device, tiny=harness.is_tiny)
        if part == "bf16":
            model, x = model.bfloat16(), x.bfloat16() if x.is_floating_point() else x
        elif part == "tf32":
            torch.set_float32_matmul_precision("high")
        # No stack should pay for starting CUDA, its libraries or Dynamo.
        ready = {"stock": _prepared("stock", model, x)}
        torch.compile(lambda x: x + 1, backend="aot_eager")(x[:1])
        ready |= {stack: _prepared(stack, model, x) for stack in harness.stacks_among(*_PEERS)}
        torch.cuda.empty_cache()
    finally:
        all_compiled.wait(harness.timeout)

    with turn:
        exact = copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)
        rows = []
        for stack in harness.stacks_among(*_ROUNDED_STACKS if part in _ROUNDED else _STACKS):
            if stack not in ready:
                ready[stack] = _prepared(stack, model, x)
            run, first_call = ready[stack]
            row: Row = {"part": f"fusion {part}", "case": name, "stack": stack}
            row |= {"us": _microseconds(run, x), "first_call_s": first_call}
            if (part, stack) == ("examples", "warpfit"):
                row["dynamo_us"] = _microseconds(_dynamo_alone(model, x), x)
            before = warpfit.stats()["fallbacks"]
            row["error"] = float(f"{(run(x) - exact).abs().max():.2g}")
            rows.append(row | {"fallbacks": warpfit.stats()["fallbacks"] - before})
        # The profiler slows every launch after it.
        for row in rows if HAS_GPU and (part == "examples" or harness.kernels) else ():
            found = kernels_of(partial(ready[row["stack"]][0], x))
            row["kernels"] = [(kernel[:60], (end - start) / 1e3) for (start, end), kernel in found]
        yield from rows
        del ready, run, exact
        torch.cuda.empty_cache()


def _run(harness: Harness, part: str, cases: dict[str, programs.Case]) -> None:
    for module in ("torch._inductor.compile_fx", "warpfit._compile.dynamo.backend"):
        importlib.import_module(module)
    without_compiler_pool()
    names = harness.cases_among(cases)[: 3 if harness.is_tiny else None]
    # A core for each process, and two for the one whose turn it is.
    together = max(len(os.sched_getaffinity(0)) - 2, 1)
    for first in range(0, len(names), together):
        batch = names[first : first + together]
        waits = processes.Lock(), processes.Barrier(len(batch))
        jobs = [partial(_measure, harness, part, name, cases[name], *waits) for name in batch]
        harness.run_together(", ".join(batch), jobs)


def run_examples(harness: Harness) -> None:
    _run(harness, "examples", programs.EXAMPLES)


def run_models(harness: Harness) -> None:
    for kind in ("resnet", "vit", "bert"):
        importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    _run(harness, "models", programs.MODELS)


def run_programs(harness: Harness) -> None:
    _run(harness, "programs", programs.PROGRAMS)


def run_in_bf16(harness: Harness) -> None:
    _run(harness, "bf16", programs.PROGRAMS | programs.MODELS)


def run_in_tf32(harness: Harness) -> None:
    _run(harness, "tf32", programs.PROGRAMS | programs.MODELS)
