"""Runs an op on NumPy or CuPy arrays, which PyTorch views without a copy."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from warpfit._core import arrays as _arrays

_Result = TypeVar("_Result")


def on_arrays(op: Callable[..., _Result], *args: Any, **options: Any) -> _Result:
    """Runs the op on that library's stream, and returns arrays of the same library."""
    values = (*args, *options.values())
    if any(isinstance(value, Tensor) for value in values):
        raise TypeError(f"{op.__name__} takes tensors or arrays, but got some of each")
    first = next(filter(_arrays.is_array, values))
    with _stream_of(first):
        result = op(*map(_viewed, args), **{name: _viewed(each) for name, each in options.items()})
        # Still on the stream, so that neither library waits for the other.
        back = _arrays.library_of(first).from_dlpack
        arrays = tuple(map(back, result)) if isinstance(result, tuple) else back(result)
    return cast(_Result, arrays)


def _stream_of(array: Any) -> contextlib.AbstractContextManager[Any]:
    if not _arrays.is_on_gpu(array):
        return contextlib.nullcontext()
    device, handle = array.device.id, _arrays.stream_of(array)
    stream = torch.cuda.ExternalStream(handle, device) if handle else None
    return torch.cuda.stream(stream or torch.cuda.default_stream(device))


def _viewed(value: Any) -> Any:
    if not _arrays.is_array(value):
        return value
    return torch.utils.dlpack.from_dlpack(_arrays.exportable(value))
