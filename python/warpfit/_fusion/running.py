"""What a written program calls."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit import _native, _runtime

# A program. It empties the list of its inputs.
Run = Callable[[list[Any]], Sequence[Any]]

_guards: Any = torch._C._dynamo.guards

# As `as_strided` with an offset from the tensor's own, in a third of the time.
view: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = _guards._reinterpret_tensor


class Staged(NamedTuple):
    """A program whose last kernel makes all its results, from what `start` returns.

    A graph can stop short of that kernel, and then has nothing to copy out.
    """

    start: Run
    finish: Callable[..., Sequence[Any]]

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        return self.finish(*self.start(inputs))


def allocator(
    device: torch.device,
) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    # PyTorch's own short cut knows only the current device.
    if device.type == "cuda" and torch.cuda.device_count() == 1:
        return _guards._empty_strided_cuda  # type: ignore[no-any-return]
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def laid(x: Tensor, strides: Sequence[int]) -> Tensor:
    """With those strides. A trace does not always foresee which layout an op picks."""
    if all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x
    once = x[tuple(slice(None if stride else 1) for stride in strides)]
    return view(x.new_empty_strided(once.shape, strides).copy_(once), x.shape, strides, 0)


def twin(x: Tensor) -> Tensor:
    """A copy that a program takes for the same, where `clone` would close the gaps."""
    return laid(x.clone(), x.stride())


def allows_tf32(of: str) -> bool:
    """PyTorch's switch for "matmul" or "conv", however it was set."""
    return bool(torch._C._get_fp32_precision_getter("cuda", of) == "tf32")


def open_template(path: str | os.PathLike[str]) -> _native.Kernel:
    return _opened(_runtime.runtime(), os.fsencode(path))


@functools.cache
def _opened(runtime: _native.Runtime, path: bytes) -> _native.Kernel:
    return runtime.open(path)
