"""Holds what a plan calls while it runs, or before its first run."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit import _native
from warpfit._compat.capture import capturing
from warpfit._compat.fast_paths import alias
from warpfit._core import runtime as _runtime
from warpfit._core.errors import Error

# On a CPU the scratch runs would take longer than the compilations.
COMPILED_AHEAD = ("cuda",)
_MOST_THREADS = 16

# A program. It empties the list of its inputs.
Run = Callable[[list[Any]], Sequence[Any]]


class Staged(NamedTuple):
    """Is a program whose last kernel makes all its results, from what `start` returns.

    A graph can stop short of that kernel, and then has nothing to copy out.
    """

    start: Run
    finish: Callable[..., Sequence[Any]]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self.finish(*self.start(inputs))


def laid(x: Tensor, strides: Sequence[int]) -> Tensor:
    """Returns x with those strides. A trace does not always foresee an op's layout."""
    if all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    once = x[tuple(slice(None if stride else 1) for stride in strides)]
    return alias(x.new_empty_strided(once.shape, strides).copy_(once), x.shape, strides, 0)


def twin(x: Tensor) -> Tensor:
    """Returns a copy that a program takes for the same, where `clone` would close the gaps."""
    return laid(x.clone(), x.stride())


def allows_tf32(of: str) -> bool:
    """Reads PyTorch's switch for "matmul" or "conv", however it was set."""
    return _tf32_switch(of)()


@functools.cache
def _tf32_switch(of: str) -> Callable[[], bool]:
    # Where there is an `fp32_precision`, reading `allow_tf32` raises once the other has been set.
    cudnn = torch.backends.cudnn
    owner: Any = torch.backends.cuda.matmul if of == "matmul" else getattr(cudnn, "conv", cudnn)
    if hasattr(owner, "fp32_precision"):
        return lambda: bool(owner.fp32_precision == "tf32")
    return lambda: bool(owner.allow_tf32)


def is_autocast_enabled() -> bool:
    """Tells whether autocast is on for either kind of device."""
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


def open_template(path: str | os.PathLike[str]) -> _native.Kernel:
    """Opens a template once for each runtime."""
    return _opened(_runtime.shared(), os.fsencode(path))


@functools.cache
def _opened(runtime: _native.Runtime, path: bytes) -> _native.Kernel:
    return runtime.open(path)


def compile_side_by_side(
    make_jobs: Callable[[], Sequence[Callable[[], object]]], device: torch.device
) -> None:
    """Runs jobs that launch kernels on scratch tensors, so that those compile on all cores."""
    if device.type not in COMPILED_AHEAD or capturing(device):
        return
    # On the caller's stream nothing has to be waited for, and no other thread's work is touched.
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    errors = Error, torch.OutOfMemoryError  # The first run will meet them again, and report them.

    def run(job: Callable[[], object]) -> None:
        on_stream = torch.cuda.stream(stream) if stream else contextlib.nullcontext()
        with on_stream, torch.no_grad(), _runtime.untuned(), contextlib.suppress(*errors):
            job()

    with contextlib.suppress(*errors), _runtime.untuned():
        if len(jobs := make_jobs()) > 1:
            with ThreadPoolExecutor(_MOST_THREADS) as pool:
                list(pool.map(run, jobs))
