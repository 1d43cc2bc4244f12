"""Implements rotary embedding (RoPE) by halves, alone and after a norm over each head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit._core.errors import ArgumentError
from warpfit._ops.layout import dense_like, promoted
from warpfit._ops.patterns import Pattern, call, settings, tensors
from warpfit._ops.rms_norm import NORM_ARGUMENTS, ROUNDS_FIRST, Rounding, normed_dtype, rms_norm
from warpfit._ops.rotate_half import half_turned, rotate_half
from warpfit._ops.spec import Gradients, Kernels, Needs, op

_x, _q, _k, _cos, _sin, _axis = *tensors("x q k cos sin"), *settings("unsqueeze_dim")
_TABLES: dict[str, Any] = {"constants": ("cos", "sin"), "beats_generated": True}


def _turned(x: Pattern) -> Pattern:
    return x * _cos.unsqueeze(_axis) + half_turned(x) * _sin.unsqueeze(_axis)


def _has_row_a_token(x: Any, cos: Any, sin: Any, axis: int) -> bool:
    is_usual = len(x.shape) == 4 and len(cos.shape) == 3 and axis in (1, 2) and cos == sin
    return is_usual and cos.shape[0] in (1, x.shape[0]) and cos.shape[1] == x.shape[3 - axis]


def _by_token(axis: int, *heads: Tensor | None) -> Sequence[Tensor | None]:
    """Views them as the templates take them: [batch, tokens, heads, dim]."""
    for x in heads:
        if x is not None and (x.dim() != 4 or axis not in (1, 2, -2, -3)):
            raise ArgumentError(
                "rotary embedding takes [batch, heads, tokens, dim] with unsqueeze_dim=1, or "
                f"[batch, tokens, heads, dim] with 2, but got {list(x.shape)} with {axis}"
            )
    return [x if x is None else x.transpose(1, 2) for x in heads] if axis % 4 == 1 else heads


def _batched(table: Tensor) -> Tensor:
    return table[None] if table.dim() == 2 else table


def _empty_heads(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Its axes are in the order of x's, as those of PyTorch's result would be."""
    y = torch.empty_like(x) if dtype is x.dtype else torch.empty_like(x, dtype=dtype)
    return y if y.stride(-1) == 1 else dense_like(x, dtype)


def _launch(kernels: Kernels, heads: Any, results: Any, *tables: Any, back: bool = False) -> None:
    """Turns one tensor or two."""
    (cos, sin, axis), absent = tables, [None] * (2 - len(heads))
    q, k, q_out, k_out = _by_token(axis, *heads, *absent, *results, *absent)
    kernels("rope")(q, k, _batched(cos), _batched(sin), q_out, k_out, back)


def _turn(kernels: Kernels, *args: Any) -> tuple[Tensor, ...]:
    heads, tables = args[:-3], args[-3:]
    results = tuple([_empty_heads(x, promoted(x.dtype, tables[0].dtype)) for x in heads])
    _launch(kernels, heads, results, *tables)
    return results


def _turn_back(kernels: Kernels, _: Needs, grads: Any, *args: Any) -> Gradients:
    # Gradients in the inputs' layout go back through their views without a copy.
    found = [None if dy is None else x.empty(dy) for dy, x in zip(grads, args, strict=False)]
    given, made = ([x for x in each if x is not None] for each in (grads, found))
    _launch(kernels, given, made, *args[-3:], back=True)
    return tuple(found)


@op(
    lambda *args: _turn(*args)[0],
    lambda kernels, needs, dy, *args: _turn_back(kernels, needs, (dy,), *args),
    unsaved={"x": 0},
    spelling=_turned(_x) | call("cat", [_turned(_x.columns()), _x.columns()]),
    accepts=_has_row_a_token,
    **_TABLES,
)
def rotary(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    """Computes `rope` for one tensor."""
    cos, sin = (_batched(table).unsqueeze(unsqueeze_dim) for table in (cos, sin))
    width = cos.shape[-1]
    head = x[..., :width]
    turned = head * cos + rotate_half(head) * sin
    return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), dim=-1)


@op(
    _turn,
    _turn_back,
    unsaved={"q": 0, "k": 1},
    is_fused=lambda q, k, *_: q.dtype is k.dtype and q.shape[-1:] == k.shape[-1:],
    fusion=(call(rotary, _q, _cos, _sin, _axis), call(rotary, _k, _cos, _sin, _axis)),
    accepts=lambda q, k, *_: q.shape[0] == k.shape[0],
    **_TABLES,
)
def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Computes `x * cos + rotate_half(x) * sin` for q and k, with heads along `unsqueeze_dim`.

    The tables are [batch or 1, tokens, width] or [tokens, width]. If that width is less than a
    head's, the rest of the head is left as it is.
    """
    return rotary(q, cos, sin, unsqueeze_dim), rotary(k, cos, sin, unsqueeze_dim)


def _fits_one_kernel(x: Any, _: Any, cos: Any, *__: Any) -> bool:
    dim, rotated = x.shape[-1], cos.shape[-1]
    is_known = type(dim) is type(rotated) is int and 2 <= rotated <= 512
    return is_known and rotated.bit_count() == 1 and dim in range(rotated, 5 * rotated, rotated)


def _norm_and_turn(kernels: Kernels, x: Tensor, weight: Any, *args: Any) -> Tensor:
    cos, sin, eps, offset, rounding, axis = args
    y = _empty_heads(x, promoted(normed_dtype(x, weight, rounding), cos.dtype))
    (heads, out), tables = _by_token(axis, x, y), (_batched(cos), _batched(sin))
    kernels("rms_norm_rope")(heads, weight, *tables, out, eps, offset, ROUNDS_FIRST[rounding])
    return y


def _norm_and_turn_back(
    kernels: Kernels, needs: Needs, dy: Tensor, x: Tensor, weight: Any, *args: Any
) -> Gradients:
    cos, sin, eps, offset, _, axis = args
    dx, dweight = _empty_heads(x, x.dtype), dense_like(weight) if needs[1] else None
    (*heads, out), tables = _by_token(axis, dy, x, dx), (_batched(cos), _batched(sin))
    kernels("rms_norm_rope_backward")(*heads, weight, *tables, out, dweight, eps, offset)
    return dx, dweight


@op(
    _norm_and_turn,
    _norm_and_turn_back,
    is_fused=_fits_one_kernel,
    fusion=(call(rotary, call(rms_norm, _x, *NORM_ARGUMENTS), _cos, _sin, _axis),),
    **_TABLES,
)
def rms_norm_rotary(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    rounding: Rounding = "before_weight",
    unsqueeze_dim: int = 1,
) -> Tensor:
    """Computes `rotary(rms_norm(x))`, with the norm over each head."""
    normed = rms_norm(x, weight, eps, offset=offset, rounding=rounding)
    return rotary(normed, cos, sin, unsqueeze_dim)
