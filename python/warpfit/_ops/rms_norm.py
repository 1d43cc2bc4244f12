"""RMSNorm, alone and with the residual add on either side."""

from typing import Any

import torch
from torch import Tensor

from warpfit._core.runtime import builtin
from warpfit._ops import references
from warpfit._ops.foreign import on_arrays
from warpfit._ops.layout import dense_like, in_memory_order
from warpfit._ops.references import Rounding
from warpfit._ops.routing import ARRAYS, BARE, REFERENCE, Choices, Op, route, vjp

ROUNDS_FIRST = Choices("rounding", before_weight=True, after_weight=False)

# eps, offset, and whether it rounds before the weight: the template's own order.
Norm = tuple[float, float, bool]


def normed_dtype(x: Tensor, weight: Tensor | None, norm: Norm) -> torch.dtype:
    return x.dtype if weight is None or not norm[2] else promoted(x.dtype, weight.dtype)


def promoted(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return a if a is b else torch.float32


def _forward(x: Tensor, weight: Tensor | None, residual: Tensor | None, norm: Norm) -> Tensor:
    if residual is None and (weight is None or weight.dtype is x.dtype):
        y = dense_like(x)
    else:
        dtype = normed_dtype(x, weight, norm)
        y = dense_like(x, dtype if residual is None else promoted(dtype, residual.dtype))
    builtin("rms_norm")(x, weight, y, *norm, None, None, residual)
    return y


def _forward_of_sum(
    x: Tensor, weight: Tensor | None, addend: Tensor | None, norm: Norm
) -> tuple[Tensor, Tensor]:
    if addend is None:
        return _forward(x, weight, None, norm), x
    total = dense_like(x, promoted(x.dtype, addend.dtype))
    y = dense_like(total, normed_dtype(total, weight, norm))
    builtin("rms_norm")(x, weight, y, *norm, addend, total)
    return y, total


def _backward(ctx: Any, dy: Tensor, dbypass: Tensor | None) -> tuple[Tensor, Tensor | None]:
    x, weight = ctx.saved_tensors
    eps, offset, _ = ctx.norm
    dx = dense_like(x)
    dweight = dense_like(weight) if ctx.needs_input_grad[1] else None
    builtin("rms_norm_backward")(dy, x, weight, dx, dweight, eps, offset, dbypass)
    return dx, dweight


def plain_norm(x: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
    eps, offset, rounds_first = norm
    rounding: Rounding = "before_weight" if rounds_first else "after_weight"
    return references.rms_norm(x, weight, eps, offset=offset, rounding=rounding)


class RmsNorm(Op):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, residual: Tensor | None, norm: Norm
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.norm = norm
        return _forward(x, weight, residual, norm)

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, dy, None), dy if ctx.needs_input_grad[2] else None, None

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        dx, dweight, _ = vjp(plain_norm, (*ctx.saved_tensors, ctx.norm), (*needs[:2], False), dy)
        return dx, dweight, dy if needs[2] else None, None


class RmsNormOfSum(Op):
    """Also returns the norm's input, so that both of its gradients meet inside the kernel."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, addend: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        y, total = _forward_of_sum(x, weight, addend, norm)
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        ctx.norm = norm
        return y, total

    @staticmethod
    def gradients(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
        dx, dweight = (dtotal, None) if dy is None else _backward(ctx, dy, dtotal)
        return dx, dweight, dx if ctx.needs_input_grad[2] else None, None

    @staticmethod
    def plain_gradients(
        ctx: Any, dy: Tensor | None, dtotal: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        def both(total: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
            return plain_norm(total, weight, ctx.norm), total

        needs = ctx.needs_input_grad
        dx, dweight = vjp(both, ctx.saved_tensors, (True, needs[1]), dy, dtotal)
        return dx, dweight, dx if needs[2] else None, None


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * (weight + offset)` along the last axis.

    The result is rounded to x's dtype "before_weight" as in Llama, or "after_weight" as in Gemma.
    """
    norm = (eps, offset, ROUNDS_FIRST[rounding])
    how = route(x, weight)
    if how == ARRAYS:
        return on_arrays(rms_norm, x, weight, eps, offset=offset, rounding=rounding)
    if how == REFERENCE:
        return references.rms_norm(x, weight, eps, offset=offset, rounding=rounding)
    run = _forward if how == BARE else RmsNorm.record
    if x.is_contiguous():
        return run(x, weight, None, norm)
    return in_memory_order(lambda rows: run(rows, weight, None, norm), x, by_rows=True)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and that sum."""
    norm = (eps, offset, ROUNDS_FIRST[rounding])
    how = route(x, weight, residual)
    if how == ARRAYS:
        return on_arrays(add_rms_norm, x, residual, weight, eps, offset=offset, rounding=rounding)
    if how == REFERENCE or x.shape != residual.shape:
        total = x + residual
        return rms_norm(total, weight, eps, offset=offset, rounding=rounding), total
    return (_forward_of_sum if how == BARE else RmsNormOfSum.record)(x, weight, residual, norm)


def rms_norm_add(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
) -> Tensor:
    """`residual + rms_norm(x)`."""
    norm = (eps, offset, ROUNDS_FIRST[rounding])
    how = route(x, weight, residual)
    if how == ARRAYS:
        return on_arrays(rms_norm_add, x, residual, weight, eps, offset=offset, rounding=rounding)
    if how == REFERENCE or x.shape != residual.shape:
        return residual + rms_norm(x, weight, eps, offset=offset, rounding=rounding)
    return (_forward if how == BARE else RmsNorm.record)(x, weight, residual, norm)


def rms_norm_passing(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x)` and x again. A residual that uses the second saves the backward an add."""
    norm = (eps, offset, ROUNDS_FIRST[rounding])
    how = route(x, weight)
    if how == REFERENCE:
        return references.rms_norm(x, weight, eps, offset=offset, rounding=rounding), x
    return (_forward_of_sum if how == BARE else RmsNormOfSum.record)(x, weight, None, norm)
