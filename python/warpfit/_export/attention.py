"""Gives attention its steps: over a call's own keys, or over a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from sympy import And, Not
from torch import Tensor

from warpfit._export.macros import Macro, by_rows
from warpfit._export.plan import ON_HOPPER, Plan, View

CAPACITY, FRESH = "capacity", "fresh"
_HOPPER_WIDTHS = (64, 128, 256)
_MOST_WINDOW = 2**31 - 1


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Traces ATen's operator of this name, which has checked its arguments at the traced sizes."""
    if dropout_p or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        return NotImplemented
    leading = (
        query.shape[:-3] if enable_gqa else torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    )

    def by_heads(x: Tensor) -> Tensor:
        x = x.expand(*leading, *x.shape[-3 if enable_gqa else -2 :])
        return by_rows(x.reshape(-1, *(1, *x.shape)[-3:]) if x.dim() != 4 else x)

    if attn_mask is not None:
        scores = *leading, *query.shape[-3 if enable_gqa else -2 : -1], key.shape[-2]
        attn_mask = by_rows(attn_mask.expand(*attn_mask.shape[:-1], key.shape[-2])).expand(scores)
        attn_mask = by_heads(attn_mask)
    job = _Attention(query.shape[-1] ** -0.5 if scale is None else float(scale), is_causal)
    (y,) = job(*map(by_heads, (query, key, value)), attn_mask)
    return y.transpose(1, 2).reshape(*leading, *query.shape[-3 if enable_gqa else -2 : -1], -1)


def _empty_result(q: Tensor, v: Tensor) -> list[Tensor]:
    return [q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])]


def _on_hopper(plan: Plan, when: Any, q: View, k: View, v: View, y: View, **settings: Any) -> Any:
    """Adds a step for attention among the same tokens, if it can. Returns where that leaves."""
    batch, tokens, heads, width = q.shape
    is_usual = all(each.suits_tensor_cores and each.shape[-1] == width for each in (q, k, v))
    # The driver's documentation allows a TMA descriptor no stride of 0.
    is_broadcast = any(0 in each.strides for each in (q, k, v))
    if not is_usual or is_broadcast or width not in _HOPPER_WIDTHS:
        return sympy.true
    when, log_sums = And(when, ON_HOPPER), plan.scratch(torch.float32, batch, heads, tokens)
    by_tokens = {"k": k.transposed(), "v": v.transposed()}
    plan.launch("_attention", when, q=q, **by_tokens, y=y, log_sums=log_sums, **settings)
    return Not(when)


@dataclass(frozen=True)
class _Attention(Macro):
    """Its operands are [batch, heads, tokens, width], and its result has tokens before heads."""

    scale: float
    is_causal: bool

    def results(self, q: Tensor, _: Tensor, v: Tensor, __: Any) -> list[Tensor]:
        return _empty_result(q, v)

    def emit(self, plan: Plan, results: Sequence[View], *operands: Any) -> None:
        (y,), (q, k, v, mask), left = results, operands, sympy.true
        q, settings = q.transposed(), {"scale": self.scale, "CAUSAL": self.is_causal}
        if mask is None and q.shape[1] == k.shape[2]:
            left = _on_hopper(plan, sympy.true, q, k, v, y, **settings)
        plan.launch("_flash_attention", left, q=q, k=k, v=v, y=y, mask=mask, **settings)


@dataclass(frozen=True)
class CachedAttention(Macro):
    """Adds its tokens to a KV cache of its own, and attends causally over that.

    Its operands are q, k and v as `_Attention` has them, `position`, `starts` and the sinks. RoPE's
    cos and sin, and the weights of the norms of q and k, may follow.
    """

    scale: float
    window: int | None
    cap: float | None
    norm: tuple[float, float] | None = None  # eps and the offset

    def results(self, q: Tensor, _: Tensor, v: Tensor, *__: Any) -> list[Tensor]:
        return _empty_result(q, v)

    def emit(self, plan: Plan, results: Sequence[View], *operands: Any) -> None:
        (y,), (q, k, v, position, starts, sinks, *entrance) = results, operands
        cos, sin, q_weight, k_weight = entrance or [None] * 4
        (batch, heads, tokens, width), groups = q.shape, k.shape[1]
        layer = sum(each["role"] == "cache" for each in plan.buffers) // 2
        keys, values = (
            plan.buffer(
                "cache",
                f"{kind}.{layer}",
                x.dtype,
                (batch, groups, plan.length(CAPACITY), x.shape[3]),
            )
            for kind, x in (("keys", k), ("values", v))
        )
        eps, offset = self.norm or (None, None)
        entering = {
            "keys": keys,
            "values": values,
            "position": position,
            "eps": eps,
            "offset": offset,
        }
        entering |= {"NORM_QK": self.norm is not None, "q_weight": q_weight, "k_weight": k_weight}
        window = min(self.window or _MOST_WINDOW, _MOST_WINDOW)
        seeing = {"starts": starts, "sinks": sinks, "scale": self.scale, "window": window}
        capping = {"CAPPED": self.cap is not None, "cap": self.cap}

        many = sympy.true
        if (
            self.cap is None
            and v.shape[3] == width <= 512
            and width % (16 if width > 256 else 8) == 0
        ):
            many = sympy.Gt(tokens, 1)
            new = {name: x.first_of(2) for name, x in (("q", q), ("k", k), ("v", v))}
            tables = {"cos": cos and cos.first_of(1), "sin": sin and sin.first_of(1)}
            plan.launch("attend", Not(many), **new, y=y.first_of(1), **tables, **entering, **seeing)
        queries = plan.scratch(q.dtype, batch, tokens, heads, width)
        plan.launch(
            "_cache_tokens", many, q=q, k=k, v=v, queries=queries, cos=cos, sin=sin, **entering
        )
        if sinks is None:
            is_alone = And(many, sympy.Eq(plan.length(FRESH), 1))
            k, v = (each.narrowed(2, 0, tokens) for each in (keys, values))
            settings = {"scale": self.scale, "window": window if self.window else 0, **capping}
            many = And(many, _on_hopper(plan, is_alone, queries, k, v, y, **settings))
        cached = {"k": keys, "v": values, "position": position, "CAUSAL": True}
        plan.launch("_flash_attention", many, q=queries, y=y, **cached, **seeing, **capping)
