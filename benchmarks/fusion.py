"""Generated kernels beside stock and torch.compile, without gradients.

A time is that of many calls in a row, so the host's share counts. The host's speed drifts, so the
stacks take turns and each one's median counts. The input stays in one place, and torch.compile is
told so, which spares its graphs a copy.

"Without Dynamo" is the module that `warpfit optimize` delivers. The error is the largest against
float64. First calls start from empty caches, and the peers' may be lengthened by compiling side by
side on one core each.

The float32 runs have PyTorch's defaults, so convolutions may round to TF32 and matrix products may
not. The runs in bf16 and with TF32 allowed add the peer's `max-autotune`. It takes the least of 100
times for each candidate, so the other processes' time slices do not mislead it.
"""

import copy
import importlib
import itertools
import math
import statistics
import time
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import warpfit
from benchmarks import machine, programs
from benchmarks.harness import Harness, Task, without_compiler_pool
from benchmarks.kernel_time import kernels_of
from benchmarks.machine import DEVICE, HAS_GPU
from benchmarks.rows import Row
from benchmarks.turns import Turn
from warpfit._compile.export.optimize import optimize
from warpfit._tools.timing import Work, timed

_PEERS = ("compile", "reduce-overhead", "max-autotune")
# "optimized" is the module that `warpfit optimize` delivers, which is called without Dynamo.
_STACKS = ("stock", *_PEERS[:2], "warpfit", "optimized")
_ROUNDED_STACKS = ("stock", *_PEERS, "warpfit")
_ROUNDED = ("bf16", "tf32")
_CASES = programs.MODELS | programs.EXAMPLES | programs.PROGRAMS

_LARGE_GIB, _SMALL_GIB = 12, 1.5
_WARM_UP_CALLS, _TURNS, _TURN_SECONDS = 12, 5, 0.01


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


def _microseconds(works: dict[str, Work], device: torch.device) -> dict[str, float]:
    """For each of many calls in a row: the host's time or the GPU's, whichever is longer."""
    calls, times = dict[str, int](), defaultdict[str, list[float]](list)
    for name, work in works.items():
        timed(work, device, _WARM_UP_CALLS if HAS_GPU else 1)
        calls[name] = math.ceil(_TURN_SECONDS / timed(work, device, 2))
    for _, (name, work) in itertools.product(range(_TURNS), works.items()):
        timed(work, device, 2)  # Another stack has had the caches.
        times[name].append(timed(work, device, calls[name]))
    return {name: round(1e6 * statistics.median(each), 1) for name, each in times.items()}


def _measure(harness: Harness, part: str, name: str, turn: Turn) -> Iterator[Row]:
    """The peers compile side by side. Then this process has the GPU, and warpfit tunes on it."""
    turn.reserve(_LARGE_GIB if name.endswith("large") else _SMALL_GIB)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with torch.device(DEVICE) as device:
        model, x = _CASES[name].build(), _CASES[name].input(device, tiny=harness.is_tiny)
    if part == "bf16":
        model, x = model.bfloat16(), x.bfloat16() if x.is_floating_point() else x
    elif part == "tf32":
        torch.set_float32_matmul_precision("high")
    torch._dynamo.mark_static_address(x)  # The peers' graphs then read it in place, as ours do.
    exact = copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)
    # No stack should pay for starting CUDA, its libraries or Dynamo.
    ready = {"stock": _prepared("stock", model, x)}
    torch.compile(lambda x: x + 1, backend="aot_eager")(x[:1])
    chosen = harness.stacks_among(*_ROUNDED_STACKS if part in _ROUNDED else _STACKS)
    ready |= {stack: _prepared(stack, model, x) for stack in chosen if stack in _PEERS}
    torch.cuda.empty_cache()

    with turn.alone():
        ready |= {stack: _prepared(stack, model, x) for stack in chosen if stack not in ready}
        works: dict[str, Work] = {stack: partial(ready[stack][0], x) for stack in chosen}
        if part == "examples":
            works["dynamo"] = partial(_dynamo_alone(model, x), x)
        times, rows = _microseconds(works, x.device), []
        for stack in chosen:
            run, first_call = ready[stack]
            row: Row = {"part": f"fusion {part}", "case": name, "stack": stack}
            row |= {"us": times[stack], "first_call_s": first_call}
            if (part, stack) == ("examples", "warpfit"):
                row["dynamo_us"] = times["dynamo"]
            before = warpfit.stats()["fallbacks"]
            row["error"] = float(f"{(run(x) - exact).abs().max():.2g}")
            rows.append(row | {"fallbacks": warpfit.stats()["fallbacks"] - before})
    # The profiler slows every launch after it.
    for row in rows if HAS_GPU and (part == "examples" or harness.kernels) else ():
        found = kernels_of(partial(ready[row["stack"]][0], x))
        row["kernels"] = [(kernel[:60], (end - start) / 1e3) for (start, end), kernel in found]
    yield from rows


def _run(harness: Harness, part: str, cases: dict[str, programs.Case]) -> None:
    modules = ["torch._inductor.compile_fx", "warpfit._compile.dynamo.backend"]
    if cases.keys() & programs.MODELS:
        modules += [f"transformers.models.{x}.modeling_{x}" for x in ("resnet", "vit", "bert")]
    for module in modules:
        importlib.import_module(module)
    without_compiler_pool()
    names = harness.cases_among(cases)[-3 if harness.is_tiny else 0 :]
    harness.run_in_turns(
        [Task(x, partial(_measure, harness, part, x), harness.empty_caches()) for x in names]
    )


def run_examples(harness: Harness) -> None:
    _run(harness, "examples", programs.EXAMPLES)


def run_models(harness: Harness) -> None:
    _run(harness, "models", programs.MODELS)


def run_programs(harness: Harness) -> None:
    _run(harness, "programs", programs.PROGRAMS)


def run_in_bf16(harness: Harness) -> None:
    _run(harness, "bf16", programs.MODELS | programs.PROGRAMS)


def run_in_tf32(harness: Harness) -> None:
    _run(harness, "tf32", programs.MODELS | programs.PROGRAMS)
