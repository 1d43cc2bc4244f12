"""The first GPU or, for a rehearsal, the CPU; and the software that runs on it."""

import gc
import math
import os
import subprocess
import time
from importlib import metadata
from pathlib import Path

import pynvml
import torch

from benchmarks.rows import Row

# Without this, asking whether there is a GPU starts the driver, and no forked child could use it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"

_ROOT = Path(__file__).resolve().parents[1]
_IDLE_SECONDS, _SLICE_SECONDS, _QUICK_PROBES = 5, 0.5e-3, 20
_PEERS = ("triton", "liger-kernel", "fla-core", "unsloth")
_PACKAGES = ("torch", "transformers", "peft", "bitsandbytes", *_PEERS)


def origin(commit: str) -> Row:
    """Describes what a row is measured on. This starts the driver."""
    gpu = torch.cuda.get_device_name() if HAS_GPU else None
    versions = {name: _version(name) for name in _PACKAGES}
    return {"commit": commit, "gpu": gpu, "cuda": torch.version.cuda, **versions}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def checked_out_commit() -> str | None:
    """Names the checkout's commit, with "-dirty" if files differ from it. None without git."""
    if not (_ROOT / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=_ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def memory_gib() -> float:
    """Returns the smallest card's memory, without starting the driver."""
    if not HAS_GPU:
        return math.inf
    pynvml.nvmlInit()
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return float(min(pynvml.nvmlDeviceGetMemoryInfo(card).total for card in cards) / 2**30)


def wait_until_idle() -> None:
    """Waits a few seconds at most until no other process has work on the card.

    Processes take turns there, so an empty kernel then waits for the end of another's time slice.
    """
    quick, deadline = 0, time.time() + _IDLE_SECONDS
    while HAS_GPU and quick < _QUICK_PROBES and time.time() < deadline:
        time.sleep(_SLICE_SECONDS)
        start = time.perf_counter()
        torch.cuda._sleep(1)
        wait()
        quick = quick + 1 if time.perf_counter() - start < _SLICE_SECONDS else 0


def wait() -> None:
    if HAS_GPU:
        torch.cuda.synchronize()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def forget_peak() -> None:
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()


def peak_gib() -> float:
    from warpfit._tools.bench import measuring  # Unsloth must come before its imports.

    return measuring.peak_gib() if HAS_GPU else math.nan


def millijoules() -> float:
    """NaN where NVML keeps no count."""
    try:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
        return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(card))
    except pynvml.NVMLError:
        return math.nan
