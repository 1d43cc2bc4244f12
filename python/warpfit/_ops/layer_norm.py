"""LayerNorm along the last axis."""

from typing import Any

from torch import Tensor

from warpfit._core.runtime import builtin
from warpfit._ops import references
from warpfit._ops.foreign import on_arrays
from warpfit._ops.layout import dense_like
from warpfit._ops.routing import ARRAYS, BARE, REFERENCE, Op, route, vjp


def _forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    y = dense_like(x)
    builtin("layer_norm")(x, weight, bias, y, eps)
    return y


class _LayerNorm(Op):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.eps = eps
        return _forward(x, weight, bias, eps)

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        dx = dense_like(x)
        dweight = dense_like(weight) if ctx.needs_input_grad[1] else None
        dbias = dense_like(bias) if ctx.needs_input_grad[2] else None
        builtin("layer_norm_backward")(dy, x, weight, dx, dweight, dbias, ctx.eps)
        return dx, dweight, dbias, None

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return vjp(references.layer_norm, (*ctx.saved_tensors, ctx.eps), ctx.needs_input_grad, dy)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalises the last axis in f32, and returns x's dtype."""
    how = route(x, weight, bias)
    if how == ARRAYS:
        return on_arrays(layer_norm, x, weight, bias, eps)
    if how == REFERENCE:
        return references.layer_norm(x, weight, bias, eps)
    if weight is not None and bias is not None and weight.dtype is not bias.dtype:
        weight, bias = weight.float(), bias.float()
    return (_forward if how == BARE else _LayerNorm.record)(x, weight, bias, eps)
