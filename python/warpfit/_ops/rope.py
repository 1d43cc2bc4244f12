"""Rotary embedding, alone and after a norm over each head."""

from typing import Any

import torch
from torch import Tensor

from warpfit._core import ledger
from warpfit._core.errors import ArgumentError
from warpfit._core.runtime import builtin
from warpfit._ops import references
from warpfit._ops.foreign import on_arrays
from warpfit._ops.layout import dense_like
from warpfit._ops.references import Rounding
from warpfit._ops.rms_norm import ROUNDS_FIRST, Norm, normed_dtype, plain_norm, promoted, rms_norm
from warpfit._ops.routing import ARRAYS, BARE, RECORDED, REFERENCE, Op, route, vjp


def _heads_first(x: Tensor, unsqueeze_dim: int) -> bool:
    if x.dim() != 4 or unsqueeze_dim not in (1, 2, -2, -3):
        raise ArgumentError(
            "rotary embedding takes [batch, heads, tokens, dim] with unsqueeze_dim=1, or "
            f"[batch, tokens, heads, dim] with 2, but got {list(x.shape)} with {unsqueeze_dim}"
        )
    return unsqueeze_dim % 4 == 1


def _by_token(x: Tensor | None, heads_first: bool) -> Tensor | None:
    """As the templates take it: [batch, tokens, heads, dim]."""
    return x.transpose(1, 2) if heads_first and x is not None else x


def _batched(table: Tensor) -> Tensor:
    return table[None] if table.dim() == 2 else table


def empty_heads(x: Tensor, dtype: torch.dtype) -> Tensor:
    """With its axes in the order of x's, as PyTorch's result would be."""
    y = torch.empty_like(x) if dtype is x.dtype else torch.empty_like(x, dtype=dtype)
    return y if y.stride(-1) == 1 else dense_like(x, dtype)


def _route(x: Tensor, other: Tensor | None, cos: Tensor, sin: Tensor) -> int:
    how = route(x, other, cos, sin)
    if how == RECORDED and (cos.requires_grad or sin.requires_grad):
        ledger.decline("rope", "its tables need a gradient")
        return REFERENCE
    return how


def _launch(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_out: Tensor,
    k_out: Tensor | None,
    heads_first: bool,
    transposed: bool,
) -> None:
    heads = [_by_token(x, heads_first) for x in (q, k, q_out, k_out)]
    builtin("rope")(*heads[:2], cos, sin, *heads[2:], transposed)


def _turn(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, heads_first: bool
) -> tuple[Tensor, Any]:
    dtype = promoted(q.dtype, cos.dtype)
    outputs = empty_heads(q, dtype), None if k is None else empty_heads(k, dtype)
    _launch(q, k, cos, sin, *outputs, heads_first, False)
    return outputs


class Rope(Op):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, heads_first: bool
    ) -> tuple[Tensor, Any]:
        q_out, k_out = _turn(q, k, cos, sin, heads_first)
        ctx.save_for_backward(cos, sin)
        # Gradients in the inputs' layout go back through their views without a copy.
        ctx.layout = q.dtype, q_out.stride(), None if k is None else k_out.stride(), heads_first
        return q_out, k_out

    @staticmethod
    def gradients(ctx: Any, dq_out: Tensor, dk_out: Tensor | None) -> tuple[Tensor | None, ...]:
        dtype, q_strides, k_strides, heads_first = ctx.layout
        cos, sin = ctx.saved_tensors
        dq = dq_out.new_empty_strided(dq_out.shape, q_strides, dtype=dtype)
        dk = (
            None
            if dk_out is None
            else dk_out.new_empty_strided(dk_out.shape, k_strides, dtype=dtype)
        )
        _launch(dq_out, dk_out, cos, sin, dq, dk, heads_first, True)
        return dq, dk, None, None, None

    @staticmethod
    def plain_gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        dtype, *_, heads_first = ctx.layout
        cos, sin = (table.unsqueeze(1 if heads_first else 2) for table in ctx.saved_tensors)

        def turned_back(dy: Tensor) -> Tensor:
            head, tail = dy.split((cos.shape[-1], dy.shape[-1] - cos.shape[-1]), -1)
            return torch.cat((head * cos - references.rotate_half(head * sin), tail), -1).to(dtype)

        return *(None if dy is None else turned_back(dy) for dy in grads), None, None, None


def _norm_and_turn(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, norm: Norm, heads_first: bool
) -> Tensor:
    y = empty_heads(x, promoted(normed_dtype(x, weight, norm), cos.dtype))
    builtin("rms_norm_rope")(
        _by_token(x, heads_first), weight, cos, sin, _by_token(y, heads_first), *norm
    )
    return y


class RmsNormRope(Op):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        norm: Norm,
        heads_first: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, cos, sin)
        ctx.settings = norm, heads_first
        return _norm_and_turn(x, weight, cos, sin, norm, heads_first)

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin = ctx.saved_tensors
        (eps, offset, _), heads_first = ctx.settings
        dx = empty_heads(x, x.dtype)
        dweight = dense_like(weight) if ctx.needs_input_grad[1] else None
        heads = [_by_token(each, heads_first) for each in (dy, x, dx)]
        builtin("rms_norm_rope_backward")(
            *heads[:2], weight, cos, sin, heads[2], dweight, eps, offset
        )
        return dx, dweight, None, None, None, None

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin = ctx.saved_tensors
        norm, heads_first = ctx.settings

        def plain(x: Tensor, weight: Tensor | None) -> Tensor:
            return references.rotary(plain_norm(x, weight, norm), cos, sin, 1 if heads_first else 2)

        return *vjp(plain, (x, weight), ctx.needs_input_grad, dy), None, None, None, None


def rotary(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    """`rope` for one tensor."""
    how = _route(x, None, cos, sin)
    if how == ARRAYS:
        return on_arrays(rotary, x, cos, sin, unsqueeze_dim)
    if how == REFERENCE:
        return references.rotary(x, cos, sin, unsqueeze_dim)
    run = _turn if how == BARE else Rope.record
    return run(x, None, _batched(cos), _batched(sin), _heads_first(x, unsqueeze_dim))[0]


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for q and k, whose heads lie along `unsqueeze_dim`.

    The tables are [batch or 1, tokens, width] or [tokens, width]. If that width is less than a
    head's, the rest of the head is left as it is.
    """
    how = _route(q, k, cos, sin)
    if how == ARRAYS:
        return on_arrays(rope, q, k, cos, sin, unsqueeze_dim)
    if how == REFERENCE:
        return references.rope(q, k, cos, sin, unsqueeze_dim)
    if q.dtype is not k.dtype or q.shape[-1:] != k.shape[-1:]:
        return rotary(q, cos, sin, unsqueeze_dim), rotary(k, cos, sin, unsqueeze_dim)
    run = _turn if how == BARE else Rope.record
    return run(
        q,
        k,
        _batched(cos),
        _batched(sin),
        _heads_first(q, unsqueeze_dim) & _heads_first(k, unsqueeze_dim),
    )


def fits_one_kernel(dim: int, rotated: int) -> bool:
    return (
        2 <= rotated <= 512
        and rotated.bit_count() == 1
        and dim in range(rotated, 5 * rotated, rotated)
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
    """`rotary(rms_norm(x))`, with the norm over each head."""
    norm = (eps, offset, ROUNDS_FIRST[rounding])
    how = _route(x, weight, cos, sin)
    if how == ARRAYS:
        return on_arrays(
            rms_norm_rotary,
            x,
            weight,
            cos,
            sin,
            eps,
            offset=offset,
            rounding=rounding,
            unsqueeze_dim=unsqueeze_dim,
        )
    if how == REFERENCE or not fits_one_kernel(x.shape[-1], cos.shape[-1]):
        return rotary(
            rms_norm(x, weight, eps, offset=offset, rounding=rounding), cos, sin, unsqueeze_dim
        )
    run = _norm_and_turn if how == BARE else RmsNormRope.record
    return run(x, weight, _batched(cos), _batched(sin), norm, _heads_first(x, unsqueeze_dim))
