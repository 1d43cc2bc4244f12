"""Time, memory and power of one way to run a model."""

import gc
import itertools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from warpfit._tools import timing

Work = Callable[[], object]

_WARM_UP_CALLS = 10  # Within these a stack settles on whether it replays a graph.
_ENERGY_TICK = 0.1  # seconds between the updates of NVML's counter, at most
_ENERGY_SECONDS = 1.0


@dataclass
class Measurement:
    stack: str
    seconds: float | None = None
    first_call_seconds: float | None = None  # with all compiling and tuning
    peak_bytes: int | None = None  # beyond the weights and the inputs
    watts: float | None = None
    joules: float | None = None  # for one call
    failure: str = ""


class Meter:
    """Make it before the stack, since what that keeps, such as a graph's pool, is its memory."""

    def __init__(self, stack: str, device: torch.device) -> None:
        self._measurement, self._device = Measurement(stack), device
        self._pooled = _bytes_in_pools(device)

    def first_call(self, work: Work) -> None:
        start = time.perf_counter()
        work()
        timing.wait_for(self._device)
        self._measurement.first_call_seconds = time.perf_counter() - start

    def steady(self, work: Work, budget: float) -> Measurement:
        found, device = self._measurement, self._device
        for _ in range(_WARM_UP_CALLS):
            work()
        found.seconds = timing.seconds_per_call(work, device, budget)
        if device.type == "cuda":
            found.watts = _watts(work, device, max(1, round(_ENERGY_TICK / found.seconds)))
            found.joules = found.watts and found.watts * found.seconds
            pooled = max(_bytes_in_pools(device) - self._pooled, 0)
            torch.cuda.reset_peak_memory_stats(device)
            held = torch.cuda.memory_allocated(device)
            work()
            found.peak_bytes = torch.cuda.max_memory_allocated(device) - held + pooled
        else:
            found.peak_bytes = _peak_on_cpu(work)
        return found


def _bytes_in_pools(device: torch.device) -> int:
    """What live CUDA Graphs keep for themselves, which counts as free between replays."""
    if device.type != "cuda":
        return 0
    gc.collect()
    torch.cuda.empty_cache()
    segments = torch.cuda.memory_snapshot()
    return sum(each["total_size"] for each in segments if any(each["segment_pool_id"]))


def _peak_on_cpu(work: Work) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs an error if there is no GPU.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = (each for each in profile.kineto_results.events() if each.name() == "[memory]")
    changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    return max(itertools.accumulate(changes, initial=0))


def _watts(work: Work, device: torch.device, calls: int) -> float | None:
    """The whole card's, from the first to the last update of its counter."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        uuid = torch.cuda.get_device_properties(device).uuid
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        readings = _readings(
            lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(card), work, calls, device
        )
    except pynvml.NVMLError:
        return None
    if len(readings) < 2:
        return None
    (start, first), (end, last) = readings[0], readings[-1]
    return (last - first) / 1e3 / (end - start)


def _readings(
    millijoules: Callable[[], int], work: Work, calls: int, device: torch.device
) -> list[tuple[float, int]]:
    """Each change of the counter, with its time. A thread reads, since a reading takes a while."""
    readings, done = [(0.0, millijoules())], threading.Event()

    def watch() -> None:
        while not done.wait(_ENERGY_TICK / 10):
            if (count := millijoules()) != readings[-1][1]:
                readings.append((time.perf_counter(), count))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            end = time.perf_counter() + _ENERGY_SECONDS
            while time.perf_counter() < end:
                for _ in range(calls):
                    work()
                timing.wait_for(device)
        finally:
            done.set()
        watching.result()
    return readings[1:]
