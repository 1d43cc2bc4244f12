"""What a written program calls."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit import _native
from warpfit._compat.fast_paths import alias
from warpfit._core import runtime as _runtime

# A program. It empties the list of its inputs.
Run = Callable[[list[Any]], Sequence[Any]]


class Staged(NamedTuple):
    """A program whose last kernel makes all its results, from what `start` returns.

    A graph can stop short of that kernel, and then has nothing to copy out.
    """

    start: Run
    finish: Callable[..., Sequence[Any]]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self.finish(*self.start(inputs))


def laid(x: Tensor, strides: Sequence[int]) -> Tensor:
    """With those strides. A trace does not always foresee which layout an op picks."""
    if all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    once = x[tuple(slice(None if stride else 1) for stride in strides)]
    return alias(x.new_empty_strided(once.shape, strides).copy_(once), x.shape, strides, 0)


def twin(x: Tensor) -> Tensor:
    """A copy that a program takes for the same, where `clone` would close the gaps."""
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
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


def open_template(path: str | os.PathLike[str]) -> _native.Kernel:
    return _opened(_runtime.shared(), os.fsencode(path))


@functools.cache
def _opened(runtime: _native.Runtime, path: bytes) -> _native.Kernel:
    return runtime.open(path)
