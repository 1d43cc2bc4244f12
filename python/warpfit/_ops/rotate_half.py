"""The swap of halves inside rotary embedding, for models that do the rest themselves."""

from typing import Any

import torch
from torch import Tensor

from warpfit._core.runtime import builtin
from warpfit._ops import references
from warpfit._ops.foreign import on_arrays
from warpfit._ops.layout import dense_like, in_memory_order
from warpfit._ops.routing import ARRAYS, BARE, REFERENCE, Op, route


def _rotate(x: Tensor, transposed: bool = False) -> Tensor:
    y = dense_like(x)
    builtin("rotate_half")(x, y, transposed)
    return y


class _RotateHalf(Op):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _rotate(x)

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> Tensor:
        return in_memory_order(lambda rows: _rotate(rows, transposed=True), dy, by_rows=True)

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> Tensor:
        negated, kept = dy.split((dy.shape[-1] - dy.shape[-1] // 2, dy.shape[-1] // 2), -1)
        return torch.cat((kept, -negated), -1)


def rotate_half(x: Tensor) -> Tensor:
    """`cat(-x[..., half:], x[..., :half])`, in the layout of x."""
    how = route(x)
    if how == ARRAYS:
        return on_arrays(rotate_half, x)
    if how == REFERENCE:
        return references.rotate_half(x)
    run = _rotate if how == BARE else _RotateHalf.record
    return run(x) if x.is_contiguous() else in_memory_order(run, x, by_rows=True)
