"""Implements RMSNorm, alone and with the residual add on either side."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from warpfit._ops.layout import Layout, dense_like, in_memory_order, promoted, rows_like, widened
from warpfit._ops.patterns import ANY, call, settings, tensors
from warpfit._ops.routing import Choices
from warpfit._ops.spec import Gradients, Kernels, Needs, op, spec_of

Rounding = Literal["before_weight", "after_weight"]
ROUNDS_FIRST = Choices("rounding", before_weight=True, after_weight=False)

_x, _weight, _residual = tensors("x weight residual")
_eps, _offset, _rounding = settings("eps offset rounding")
_variance = (_x.pow(2) | _x * _x | _x.square()).mean() + _eps
_root = _variance.sqrt() | _variance.pow(0.5)
_inverse = _variance.rsqrt() | _variance.pow(-0.5) | _root.reciprocal() | _root.reciprocal() * 1
NORMALISED = _x * _inverse | _x / _root
_weighted = NORMALISED * (_weight + _offset | _weight)
_WHOLE = _x.rms_norm(ANY, _weight | None, _eps)
_SPELLING = _weighted | (_weighted | _WHOLE).given(rounding="after_weight") | NORMALISED
# The rest of a call, for the patterns of ops that begin or end with this one.
NORM_ARGUMENTS = _weight | None, _eps, _offset, _rounding


def normed_dtype(x: Tensor, weight: Tensor | None, rounding: Rounding) -> torch.dtype:
    """Returns the dtype of the norm's result."""
    is_promoted = ROUNDS_FIRST[rounding] and weight is not None
    return promoted(x.dtype, weight.dtype) if is_promoted else x.dtype  # type: ignore[union-attr]


def has_row_weights(x: Any, *weights: Any) -> bool:
    """Tells whether each weight that there is has one element for each column of x."""
    return all(each is None or each.shape == x.shape[-1:] for each in weights)


def _forward(
    kernels: Kernels, x: Tensor, weight: Tensor | None, eps: float, offset: float, rounding: Any
) -> Tensor:
    if x.is_contiguous() and (weight is None or weight.dtype is x.dtype):  # The host's time counts.
        rows, y = x, torch.empty_like(x)
        out = y
    else:
        rows, out = in_memory_order(x, y := rows_like(x, normed_dtype(x, weight, rounding)))
    kernels("rms_norm")(rows, weight, out, eps, offset, ROUNDS_FIRST[rounding])
    return y


def _backward(
    kernels: Kernels,
    needs: Needs,
    dy: Tensor,
    x: Tensor,
    weight: Any,
    *norm: Any,
    bypass: Tensor | None = None,
) -> Gradients:
    """`bypass` is a gradient that reaches x by another way, and that the kernel adds."""
    dx, dweight = rows_like(x), dense_like(weight) if needs[1] else None
    *extra, dy, x, out = in_memory_order(*(() if bypass is None else (bypass,)), dy, x, dx)
    kernels("rms_norm_backward")(dy, x, weight, out, dweight, *norm[:2], *extra)
    return dx, dweight


@op(
    _forward,
    _backward,
    spelling=_SPELLING,
    accepts=lambda x, weight, *_: has_row_weights(x, weight),
    rows=1,
    beats_generated=True,
)
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
) -> Tensor:
    """Computes `x / sqrt(mean(x ** 2) + eps) * (weight + offset)` along the last axis.

    The result is rounded to x's dtype "before_weight" as in Llama, or "after_weight" as in Gemma.
    """
    wide, rounds_first = widened(x), ROUNDS_FIRST[rounding]
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(x.dtype)
    if rounds_first:
        return (weight + offset if offset else weight) * normed.to(x.dtype)
    return (normed * (widened(weight) + offset)).to(x.dtype)


def _passing_backward(kernels: Kernels, needs: Needs, dy: Any, *args: Any) -> Gradients:
    dnormed, bypass = dy
    if dnormed is None:
        return bypass, None
    return _backward(kernels, needs, dnormed, *args, bypass=bypass)


@op(
    lambda kernels, x, *norm: (_forward(kernels, x, *norm), x),
    _passing_backward,
    rows=1,
    beats_generated=True,
)
def rms_norm_passing(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(x)` and x. A residual that uses the second saves the backward an add."""
    return rms_norm(x, weight, eps, offset=offset, rounding=rounding), x


def _of_sum(kernels: Kernels, x: Tensor, addend: Tensor, weight: Any, *norm: Any) -> Any:
    eps, offset, rounding = norm
    total = dense_like(x, promoted(x.dtype, addend.dtype))
    y = dense_like(total, normed_dtype(total, weight, rounding))
    kernels("rms_norm")(x, weight, y, eps, offset, ROUNDS_FIRST[rounding], addend, total)
    return y, total


def _of_sum_gradients(passing: Any, needs: Needs, dy: Any, *saved: Any) -> Gradients:
    """`passing` gives the gradients of `rms_norm_passing`, whose input is the sum."""
    _, _, *norm, total = saved
    dtotal, dweight, *_ = passing((True, needs[2]), dy, total, *norm)
    return dtotal, dtotal if needs[1] else None, dweight


_WITH_RESIDUAL: dict[str, Any] = {
    "is_fused": lambda x, residual, *_: x.shape == residual.shape,
    "accepts": lambda x, residual, *_: x == residual,
    "rows": 2,
    "beats_generated": True,
}


@op(
    _of_sum,
    lambda kernels, *args: _of_sum_gradients(partial(_passing_backward, kernels), *args),
    unsaved={"x": 1, "residual": 1},
    saved_result=1,
    plain_backward=partial(_of_sum_gradients, spec_of(rms_norm_passing).plain_gradients),
    fusion=(call(rms_norm, _residual + _x, *NORM_ARGUMENTS), _residual + _x),
    **_WITH_RESIDUAL,
)
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(x + residual)` and that sum."""
    total = x + residual
    return rms_norm(total, weight, eps, offset=offset, rounding=rounding), total


def _then_add(kernels: Kernels, x: Tensor, residual: Tensor, weight: Any, *norm: Any) -> Tensor:
    eps, offset, rounding = norm
    y = dense_like(x, promoted(normed_dtype(x, weight, rounding), residual.dtype))
    kernels("rms_norm")(x, weight, y, eps, offset, ROUNDS_FIRST[rounding], None, None, residual)
    return y


def _then_add_backward(
    kernels: Kernels, needs: Needs, dy: Tensor, x: Tensor, _: Layout, *norm: Any
) -> Gradients:
    dx, dweight = _backward(kernels, needs[::2], dy, x, *norm)
    return dx, dy if needs[1] else None, dweight


@op(
    _then_add,
    _then_add_backward,
    unsaved={"residual": 0},
    fusion=(call(rms_norm, _x, *NORM_ARGUMENTS) + _residual,),
    **_WITH_RESIDUAL,
)
def rms_norm_add(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
) -> Tensor:
    """Computes `residual + rms_norm(x)`."""
    return residual + rms_norm(x, weight, eps, offset=offset, rounding=rounding)
