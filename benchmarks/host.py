"""What a call costs the host: from Python, and from C++ through dispatch.cpp.

The op is an RMSNorm of 1 x 2560, in bursts of 100 or 200 on an idle GPU. The bare launch is of the
same kernel and parameters, and takes turns with `wf_call` in each of five processes. The Python
calls are under `no_grad`.
"""

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks import machine
from benchmarks.harness import Harness
from benchmarks.machine import DEVICE, HAS_GPU
from benchmarks.rows import Row

# Few enough that the GPU's queue never fills, which would make the host wait.
_CALLS = 200
_ROUNDS = 100
# What wf_call adds is a small difference of two times, too small to trust one process with.
_PROCESSES = 5


def _microseconds(call: Callable[[], object]) -> float:
    machine.wait()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return (time.perf_counter() - start) / _CALLS * 1e6


def _measure_python() -> Iterator[Row]:
    from warpfit import ops

    x = torch.randn(1, 2560, device=DEVICE, dtype=torch.bfloat16)
    weight = torch.nn.Parameter(torch.randn_like(x[0]))
    calls: dict[str, Callable[[], object]] = {
        "warpfit.ops.rms_norm": lambda: ops.rms_norm(x, weight, 1e-6),
        "F.silu": lambda: functional.silu(x),
        "F.rms_norm": lambda: functional.rms_norm(x, (2560,), weight, 1e-6),
    }
    with torch.no_grad():
        rounds = [[_microseconds(call) for call in calls.values()] for _ in range(_ROUNDS)]
    medians = (round(statistics.median(times), 2) for times in zip(*rounds, strict=True))
    yield {"part": "python call", "us": dict(zip(calls, medians, strict=True))}


def _measure_native(build: Path) -> Iterator[Row]:
    program = build / "bin" / "benchmark_dispatch"
    for arguments in [[], *[["warm"]] * (_PROCESSES - 1)]:
        yield from map(json.loads, subprocess.check_output([program, *arguments]).splitlines())


def run(harness: Harness) -> None:
    if HAS_GPU:
        harness.run("C++ calls", partial(_measure_native, harness.build))
    harness.run("Python calls", _measure_python, WARPFIT_CACHE=harness.new_folder())
