"""Says which of PyTorch's tensors the written kernels take, and reads a tensor's private state."""

from collections.abc import Callable

import torch

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# By their names in a template's declaration.
DTYPES = {
    **{"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64},
    **{"i64": torch.int64, "i32": torch.int32, "i16": torch.int16, "i8": torch.int8},
    **{"u8": torch.uint8, "bool": torch.bool},
    **{"f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# A subclass may have no memory of its own, or may want to see every op.
PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))

is_alias: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
# What `functional.linear` is until a user replaces it. A trace has already applied such a patch.
plain_linear = torch._C._nn.linear
has_storage = torch._C._has_storage
assert_on_device = torch._assert_async
# How many references C++ holds to a tensor, such as autograd's if it is saved.
use_count: Callable[[torch.Tensor], int] = torch.Tensor._use_count  # type: ignore[attr-defined]


def groups(tensors: list[torch.Tensor]) -> list[list[int]]:
    """Returns the indices of the tensors that share a device and a dtype."""
    grouped = torch._C._group_tensors_by_device_and_dtype([tensors], True)  # type: ignore[list-item]
    return [indices for _, indices in grouped.values()]


def version(tensor: torch.Tensor) -> int:
    """Returns the count of in-place changes to the tensor. An inference tensor has none."""
    return tensor._version


class VersionProbe:
    """Notices in-place changes to a tensor or its views, without keeping its memory alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._twin, self._first = tensor.detach(), tensor._version
        self._twin.data = tensor.new_empty(0)  # The twin keeps the shared version counter.

    def has_changed(self) -> bool:
        return self._twin._version != self._first


def zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """Returns zeros that have the memory of one element."""
    return tensor.new_zeros(()).expand(tensor.shape)


def shadow_of(tensor: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
    """Returns `zeros_like(tensor)`, through which gradients reach the tensor as it is now."""
    # To autograd such a chunk is no view, and it has a version of its own.
    shadow = tensor.unsafe_chunk(1)[0] if tensor.dim() else tensor.clone()
    shadow.data = zeros_like(tensor) if zeros is None else zeros
    return shadow
