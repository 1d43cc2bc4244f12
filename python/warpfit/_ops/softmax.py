"""Softmax along one axis."""

from typing import Any

import torch
from torch import Tensor

from warpfit._core.runtime import builtin
from warpfit._ops import references
from warpfit._ops.foreign import on_arrays
from warpfit._ops.layout import dense_like
from warpfit._ops.routing import ARRAYS, BARE, REFERENCE, Op, route


def _forward(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    y = dense_like(x, dtype)
    builtin("softmax")(x, y)
    return y


class _Softmax(Op):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype | None) -> Tensor:
        y = _forward(x, dtype)
        ctx.save_for_backward(y)
        ctx.dtype = x.dtype
        return y

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        dx = dense_like(y, ctx.dtype)
        builtin("softmax_backward")(dy, y, dx)
        return dx, None

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        return torch.ops.aten._softmax_backward_data(dy, y, -1, y.dtype).to(ctx.dtype), None


def softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.softmax`. An axis other than the last costs two copies."""
    how = route(x)
    if how == ARRAYS:
        return on_arrays(softmax, x, dim, dtype)
    if how == REFERENCE:
        return references.softmax(x, dim, dtype)
    if dtype is None and x.is_cuda and torch.is_autocast_enabled("cuda"):
        dtype = torch.float32
    if dtype not in (None, torch.float32):
        x = x.to(dtype)
    run = _forward if how == BARE else _Softmax.record
    if dim in (-1, x.dim() - 1):
        return run(x, dtype)
    return run(x.transpose(dim, -1), dtype).transpose(dim, -1).contiguous()
