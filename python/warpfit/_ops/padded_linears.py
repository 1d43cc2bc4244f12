"""Projections of a sorted padded batch, which leave out the padding while it is idle."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._ops.linears import as_autocast
from warpfit._ops.padding import Padding
from warpfit._ops.routing import RECORDED, Op, route


def live_linear(
    padding: Padding,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`residual + linear(x, weight, bias)` of matrices that share a dtype, outside autograd."""
    skips = padding.is_idle and padding.skips_recomputation
    if out is None and residual is None and not skips:
        return functional.linear(x, weight, bias)
    live = out = x.new_empty(x.shape[0], weight.shape[0]) if out is None else out
    if skips:
        x, residual, (live, idle) = padding.live(x), padding.live(residual), padding.split(out)
    if (addend := bias if residual is None else residual) is None:
        torch.mm(x, weight.t(), out=live)
    else:
        torch.addmm(addend, x, weight.t(), out=live)
    if bias is not None and residual is not None:
        live += bias
    if skips:  # Zeros have no norm, and a NaN would outlive a gradient of zero.
        idle.copy_(live[0])
    return out


def live_input_gradient(
    padding: Padding, dy: Tensor, weight: Tensor, total: Tensor | None = None
) -> Tensor:
    """`dy @ weight`, which is added in place to `total` if there is one."""
    if total is not None:
        padding.live(total).addmm_(padding.live(dy), weight)
        return total
    if not padding.is_idle:
        return dy.mm(weight)
    dx = dy.new_empty(dy.shape[0], weight.shape[1])
    live, idle = padding.split(dx)
    torch.mm(padding.live(dy), weight, out=live)
    idle.zero_()
    return dx


class _Projection(Op):
    """Leaves its result for the caller to fill.

    A recomputation ends where it saves its last tensor, and so is spared a layer's last GEMM.
    """

    @staticmethod
    def forward(ctx: Any, padding: Padding, x: Tensor, weight: Tensor, *_: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        ctx.padding = padding
        return x.new_empty(x.shape[0], weight.shape[0])

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), padding, needs = ctx.saved_tensors, ctx.padding, ctx.needs_input_grad
        return (
            None,
            live_input_gradient(padding, dy, weight) if needs[1] else None,
            padding.live(dy).t().mm(padding.live(x)) if needs[2] else None,
            dy.sum(0) if needs[3] else None,
            dy if needs[4] else None,
        )

    plain_gradients = gradients  # Padding is never idle in a pass that needs these.


def padded_linear(
    padding: Padding, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
) -> Tensor:
    """`live_linear` as a step of its own."""
    if route(x, weight, bias, residual) != RECORDED:
        y = functional.linear(x, weight, bias)
        return y if residual is None else residual + y
    x, weight, bias = as_autocast(x, weight, bias)
    result: Tensor = _Projection.record(padding, x, weight, bias, residual)
    with torch.no_grad():
        live_linear(padding, x, weight, bias, residual, out=result.detach())
    return result
