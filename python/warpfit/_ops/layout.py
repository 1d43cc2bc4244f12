"""Tensors whose axes lie in memory in another order than their own, such as transposed heads."""

from collections.abc import Callable

import torch
from torch import Tensor


def dense_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    # Keywords double the time that PyTorch takes to parse the call.
    if x.is_contiguous() and (dtype is None or dtype is x.dtype):
        return torch.empty_like(x)
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def in_memory_order(op: Callable[[Tensor], Tensor], x: Tensor, *, by_rows: bool) -> Tensor:
    """Runs `op` on x's axes sorted, which saves a copy and keeps the layout, as PyTorch does.

    With `by_rows`, the last axis stays last.
    """
    movable = x.dim() - by_rows
    order = sorted(range(movable), key=x.stride, reverse=True) + [movable] * by_rows
    if order == sorted(order):
        return op(x)
    return op(x.permute(order)).permute([order.index(axis) for axis in range(x.dim())])


def stride_order(x: Tensor) -> tuple[int, ...]:
    """The axes from the outermost in memory to the innermost."""
    return tuple(sorted(range(x.dim()), key=x.stride, reverse=True))


def laid_out(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """x, or a copy of it, with its axes dense in that order."""
    if (ordered := x.permute(order)).is_contiguous():
        return x
    return ordered.contiguous().permute([order.index(axis) for axis in range(x.dim())])
