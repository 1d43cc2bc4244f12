"""Measures how long a call takes when it is repeated back to back, the host's part included."""

import statistics
import time
from collections.abc import Callable

import torch

from warpfit import _native
from warpfit._core.errors import ArgumentError

Work = Callable[[], object]

# A smaller gain is within the noise of two timings.
LEAST_GAIN = 1.03
_ROUNDS = 5


def open_device(given: str | None, runtime: _native.Runtime) -> tuple[torch.device, str]:
    """Returns the device to measure on, by default the first GPU or else the CPU, and its name."""
    device = torch.device(given or ("cuda" if torch.cuda.is_available() else "cpu"))
    if obstacle := runtime.obstacle(device.type == "cuda", device.index or 0):
        raise ArgumentError(obstacle)
    return device, torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def seconds_per_call(work: Work, device: torch.device, budget: float) -> float:
    """Returns the median of a few rounds, which together take about `budget` seconds."""
    calls = max(1, int(budget / _ROUNDS / min(timed(work, device), timed(work, device, 2))))
    return statistics.median(timed(work, device, calls) for _ in range(_ROUNDS))


def timed(work: Work, device: torch.device, calls: int = 1) -> float:
    """Returns the seconds for each of that many calls, from an idle device to an idle device."""
    wait_for(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait_for(device)
    return (time.perf_counter() - start) / calls


def wait_for(device: torch.device) -> None:
    """Waits until the device has done all its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
