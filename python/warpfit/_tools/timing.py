"""How long a call takes when it is repeated back to back, the host's part included."""

import statistics
import time
from collections.abc import Callable

import torch

_ROUNDS = 5


def seconds_per_call(work: Callable[[], object], device: torch.device, budget: float) -> float:
    """The median of a few rounds, which together take about `budget` seconds."""

    def timed(calls: int) -> float:
        wait_for(device)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait_for(device)
        return (time.perf_counter() - start) / calls

    calls = max(1, int(budget / _ROUNDS / min(timed(1), timed(2))))
    return statistics.median(timed(calls) for _ in range(_ROUNDS))


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def as_text(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e3)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"
