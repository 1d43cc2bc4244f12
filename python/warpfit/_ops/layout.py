"""Allocates and views tensors whose axes lie in memory in another order, as transposed heads do."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Describes a tensor well enough to allocate its gradient."""

    dtype: torch.dtype
    order: tuple[int, ...] | None  # of its axes, with the last one last; None if it is contiguous

    @staticmethod
    def of(x: Tensor) -> "Layout":
        if x.is_contiguous():
            return Layout(x.dtype, None)
        last = x.dim() - 1
        return Layout(x.dtype, (*sorted(range(last), key=x.stride, reverse=True), last))

    def empty(self, like: Tensor) -> Tensor:
        """Allocates a tensor with this layout, and with the other's shape and device."""
        if self.order is None:
            return dense_like(like, self.dtype)
        return torch.empty_permuted(like.shape, self.order, dtype=self.dtype, device=like.device)


def dense_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Allocates a contiguous tensor of x's shape."""
    # Keywords double the time that PyTorch takes to parse the call.
    if x.is_contiguous() and (dtype is None or dtype is x.dtype):
        return torch.empty_like(x)
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def rows_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Allocates a tensor whose rows are dense and in the order of x's, as PyTorch would."""
    if x.is_contiguous():
        return dense_like(x, dtype)
    return Layout(dtype or x.dtype, Layout.of(x).order).empty(x)


def in_memory_order(*tensors: Tensor) -> Sequence[Tensor]:
    """Views them with their axes sorted so that the last of them, a new result, is contiguous."""
    if tensors[-1].is_contiguous():
        return tensors
    order = stride_order(tensors[-1])
    return [each.permute(order) for each in tensors]


def widened(x: Tensor) -> Tensor:
    """Returns x in float32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def promoted(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """Promotes two of the kernels' dtypes, faster than PyTorch does."""
    return a if a is b else torch.float32


def stride_order(x: Tensor) -> tuple[int, ...]:
    """Returns the axes from the outermost in memory to the innermost."""
    return tuple(sorted(range(x.dim()), key=x.stride, reverse=True))


def laid_out(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """Returns x, or a copy of it, with its axes dense in that order."""
    if (ordered := x.permute(order)).is_contiguous():
        return x
    return ordered.contiguous().permute([order.index(axis) for axis in range(x.dim())])
