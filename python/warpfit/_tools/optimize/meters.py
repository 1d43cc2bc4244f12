"""Measures the time, memory and power of one way to run a model."""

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
from warpfit._tools.timing import Work

_WARM_UP_CALLS = 10  # Within these a stack settles on whether it replays a graph.
_ENERGY_TICK = 0.1  # seconds between the updates of NVML's counter, at most
_ENERGY_SECONDS = 1.0


@dataclass
class Measurement:
    """Holds the figures of one stack, or why there are none."""

    stack: str
    seconds: float | None = None
    first_call_seconds: float | None = None  # with all compiling and tuning
    peak_bytes: int | None = None  # beyond the weights and the inputs
    watts: float | None = None
    joules: float | None = None  # for one call
    failure: str = ""


class Meter:
    """Measures a stack that is made after it, so that a graph's pool counts as that one's."""

    def __init__(self, stack: str, device: torch.device) -> None:
        self._measurement, self._device = Measurement(stack), device
        self._pooled = _bytes_in_pools(device)

    def first_call(self, work: Work) -> None:
        """Times the call that compiles and tunes."""
        self._measurement.first_call_seconds = timing.timed(work, self._device)

    def steady(self, work: Work, budget: float) -> Measurement:
        """Measures later calls, and times them for about `budget` seconds."""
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
    """Returns what live CUDA Graphs keep for themselves, which counts as free between replays."""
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
    """Returns the whole card's power, from the first to the last update of its counter."""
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
    """Returns each change of the counter, with its time. A thread reads, since that is slow."""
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
                timing.timed(work, device, calls)
        finally:
            done.set()
        watching.result()
    return readings[1:]
