"""Finds PyTorch's private ways to save the host's time.

One from `torch._C` is used only if it does what the public way does on a small example.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]

# Each is one launch for a list of tensors of one dtype.
copy_each, multiply_each = torch._foreach_copy_, torch._foreach_mul


def _private(name: str, works: Callable[[Any], bool]) -> Any:
    """Finds `torch._C.NAME`. Gives None if it is missing or does not work."""
    with contextlib.suppress(Exception):
        found = operator.attrgetter(name)(torch._C)
        return found if works(found) else None
    return None


def alias(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """Views x from an offset beyond its own. The result shares its version, but not its history."""
    return x.as_strided(shape, strides, x.storage_offset() + offset).detach()


def _views(view: Any) -> bool:
    x = torch.arange(9, device="cpu")[1:]
    found, expected = (each(x, (2, 2), (1, 3), 2) for each in (view, alias))
    return bool(found.equal(expected) and found.data_ptr() == expected.data_ptr())


# As `alias`, in a third of the time, for a tensor whose version does not matter.
view: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = (
    _private("_dynamo.guards._reinterpret_tensor", _views) or alias
)


@functools.cache
def allocator(device: torch.device) -> Allocator:
    """Returns `torch.empty_strided` for the device, as a function of shape, strides and dtype."""

    def public(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def works(empty: Any) -> bool:
        x = empty((0, 3), (1, 2), torch.int16)
        return bool(
            (x.shape, x.stride(), x.dtype, x.is_cuda) == ((0, 3), (1, 2), torch.int16, True)
        )

    # The private one knows only the current device.
    is_alone = device.type == "cuda" and torch.cuda.device_count() == 1
    return (is_alone and _private("_dynamo.guards._empty_strided_cuda", works)) or public


@functools.cache
def stream_reader(device: torch.device) -> Callable[[], int]:
    """Makes the function that gives the handle of the device's current stream."""

    def public() -> int:
        return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0

    def works(read: Any) -> bool:
        return device.type == "cuda" and read(device.index) == public()

    read = _private("_cuda_getCurrentRawStream", works)
    return functools.partial(read, device.index) if read else public


def likeness(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Makes a test that only tensors with these layouts pass. It may fail them all."""
    guards = _tensor_guards()
    return _guarding(guards, tensors) if guards else lambda *_: False


def _guarding(guards: Any, tensors: Sequence[Tensor]) -> Callable[..., bool]:
    check: Callable[..., bool] = guards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


@functools.cache
def _tensor_guards() -> Any:
    def works(guards: Any) -> bool:
        x = torch.ones(2, 2, device="cpu")
        check = _guarding(guards, [x])
        return check(x + 1) and not any(map(check, (x.t(), x[:1], x.int(), None)))

    return _private("_dynamo.guards.TensorGuards", works)
