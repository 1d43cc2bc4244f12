"""RMSNorm times the SiLU of a second tensor."""

from typing import Any

from torch import Tensor

from warpfit._core.runtime import builtin
from warpfit._ops import references
from warpfit._ops.layout import dense_like
from warpfit._ops.routing import BARE, RECORDED, Op, route, vjp


def _forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = dense_like(x)
    builtin("gated_rms_norm")(x, gate, weight, y, eps)
    return y


class GatedRmsNorm(Op):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.eps = eps
        return _forward(x, gate, weight, eps)

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        dx, dgate = dense_like(x), dense_like(gate)
        dweight = dense_like(weight) if ctx.needs_input_grad[2] else None
        builtin("gated_rms_norm_backward")(dy, x, gate, weight, dx, dgate, dweight, ctx.eps)
        return dx, dgate, dweight, None

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        inputs = *ctx.saved_tensors, ctx.eps
        return vjp(references.gated_rms_norm, inputs, ctx.needs_input_grad, dy)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`rms_norm(x, weight) * silu(gate)`, in x's dtype."""
    how = route(x, gate, weight)
    if how not in (BARE, RECORDED):
        return references.gated_rms_norm(x, gate, weight, eps)
    return (_forward if how == BARE else GatedRmsNorm.record)(x, gate, weight, eps)
