"""Gives the binding what it needs from an array's own library: PyTorch, CuPy or NumPy."""

import sys
from collections.abc import Sequence
from typing import Any

from warpfit._core.errors import ArgumentError

_CUDA = 2
_DTYPES_OF_ONE_SIZE = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_DTYPE_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}


def is_torch(array: object) -> bool:
    """Tells whether it is a tensor, without importing PyTorch."""
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _owner(value: object) -> Any:
    libraries = filter(None, map(sys.modules.get, ("cupy", "numpy")))
    return next((each for each in libraries if isinstance(value, each.ndarray)), None)


def is_array(value: object) -> bool:
    """Tells whether it is an array of CuPy or NumPy."""
    return _owner(value) is not None


def is_on_gpu(array: Any) -> bool:
    """Tells whether the array lies on a GPU."""
    return bool(array.__dlpack_device__()[0] == _CUDA)


def library_of(array: object) -> Any:
    """Returns the module `cupy` or `numpy`, whichever owns the array."""
    if (library := _owner(array)) is not None:
        return library
    raise ArgumentError(f"a {type(array).__name__} is not a PyTorch, CuPy or NumPy array")


def stream_of(array: Any) -> int:
    """Returns the stream on which the array's library is now queuing work."""
    if is_torch(array):
        return int(sys.modules["torch"].cuda.current_stream(array.device).cuda_stream)
    return int(library_of(array).cuda.get_current_stream(array.device.id).ptr)


def capsule_of(array: Any) -> object:
    """Exports the array as a DLPack capsule."""
    if is_torch(array):
        return sys.modules["torch"].utils.dlpack.to_dlpack(array.detach())
    # The kernel runs on the array's own stream, so there is nothing to wait for.
    options = {"stream": -1} if is_on_gpu(array) else {}
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return array.__dlpack__(**options)


def exportable(value: Any) -> Any:
    """Returns the value, or a copy if DLPack would misdescribe it.

    That is so of a tensor with a pending negation, and of an array with strides between elements or
    with negative ones, which CuPy exports wrongly and PyTorch refuses.
    """
    if isinstance(value, list | tuple):
        return [exportable(member) for member in value]
    if is_torch(value):
        return value.resolve_neg()
    is_odd = is_array(value) and any(step < 0 or step % value.itemsize for step in value.strides)
    return value.copy() if is_odd else value


def is_negated(value: Any) -> bool:
    """Says whether the value is, or lists, a tensor whose memory holds its elements' negatives."""
    if isinstance(value, list | tuple):
        return any(map(is_negated, value))
    return is_torch(value) and value.is_neg()


def dense(value: Any) -> Any:
    """Returns the same values without strides, copied only if need be."""
    if isinstance(value, list | tuple):
        return [dense(member) for member in value]
    if value is None:
        return None
    return (
        value.contiguous()
        if is_torch(value)
        else library_of(value).require(value, requirements="C")
    )


def empty(beside: Any, code: int, bits: int, shape: Sequence[int]) -> Any:
    """Allocates an array of a DLPack dtype, with the library and the device of `beside`."""
    name = _DTYPES_OF_ONE_SIZE.get(code) or f"{_DTYPE_FAMILIES[code]}{bits}"
    if is_torch(beside):
        return beside.new_empty(shape, dtype=getattr(sys.modules["torch"], name))
    return library_of(beside).empty_like(beside, dtype=name, shape=tuple(shape), order="C")
