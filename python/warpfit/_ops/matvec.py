"""Launches the products of a few rows, with their adapters, that a decoding step is made of."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit._core.runtime import builtin
from warpfit._ops.activation import function_of
from warpfit._ops.contests import has_wgmma
from warpfit._ops.lora import Adapter
from warpfit._ops.quantized import Weight4Bit

MOST_ROWS, MOST_WEIGHTS = 8, 3
# Hopper's kernel for more rows has these sizes. Past them cuBLAS is as fast, even with no fusion.
SAMPLES = (32, 64, 128)
_BLOCK = 64
_NO_WEIGHT = (None,) * 5


def serves(x: Tensor, weights: Sequence[Any], adapters: Sequence[Any], is_gated: bool) -> bool:
    """Tells whether one launch can read all these weights, and one all these adapters."""
    if len({factor.dtype for each in filter(None, adapters) for factor in each[:2]}) > 1:
        return False
    packed = [each for each in weights if type(each) is Weight4Bit]
    if x.shape[:-1].numel() > MOST_ROWS:
        return not packed and _suits_hopper(x, weights, is_gated)
    return not packed or (
        len(packed) == len(weights)
        and len({(each.kind, bool(each.nested)) for each in packed}) == 1
        and all(each.block == _BLOCK and each.shape[1] % 2 == 0 for each in packed)
    )


def _suits_hopper(x: Tensor, weights: Sequence[Tensor], is_gated: bool) -> bool:
    heights = [len(each) for each in weights]
    return (
        has_wgmma(x)
        and x.shape[:-1].numel() <= SAMPLES[-1]
        and all(size % 8 == 0 for size in (x.shape[-1], *heights))
        and all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in (x, *weights))
        and (not is_gated or heights[1:] in ([], heights[:1]))
    )


def matvec(
    x: Tensor,
    weights: Any,
    biases: Any,
    residual: Any,
    adapters: Any,
    norm: Any,
    gate: Any,
    normed: Tensor | None = None,
) -> Any:
    """Computes what `linear` does when it decodes. With dense weights, `normed` gets the norm's."""
    widths, is_gated = [weight.shape[0] for weight in weights], gate is not None
    y = x.new_empty(*x.shape[:-1], sum(widths) // (1 + is_gated))
    activation = int(is_gated), function_of(*gate or ())
    norming = int(norm is not None), *(norm or (None, 0.0, 0.0))[:3]
    if (rows := x.shape[:-1].numel()) > MOST_ROWS:
        x = x.view(rows, -1)
        normed = None if norm is None else torch.empty_like(x)
        term = _prologue(x, norming, normed, adapters)
        builtin("_skinny_gemm")(
            *(next(size for size in SAMPLES if size >= rows), x if normed is None else normed),
            *(*_padded(weights), *activation, y.view(rows, -1)),
            *(None if residual is None else residual.reshape(rows, -1), *_padded(biases), *term),
        )
    else:
        others = *activation, y, residual, *norming, *_padded(biases)
        others += _prologue(x, norming, None, adapters)
        if type(weights[0]) is Weight4Bit:
            stored = (_stored(each) if each else _NO_WEIGHT for each in _padded(weights))
            parts = (part for each in stored for part in each)
            builtin("_matvec_4bit")(x, weights[0].table, *parts, *others)
        else:
            builtin("matvec")(x, *_padded(weights), *others, normed)
    return y if is_gated or len(widths) == 1 else y.split_with_sizes(widths, -1)


def _prologue(x: Tensor, norming: Any, normed: Tensor | None, fields: Any) -> tuple[Any, ...]:
    """Fills `normed`. Returns each adapter's B, and the S of all."""
    adapters = _padded([each and Adapter(*each) for each in fields])
    ranks = sum(len(each.a) for each in adapters if each)
    s = x.new_empty(*x.shape[:-1], ranks, dtype=torch.float32) if ranks else None
    if ranks or normed is not None:
        factors = [each and each.a for each in adapters]
        scales = [each.scale if each else 1.0 for each in adapters]
        builtin("_prologue")(x, *norming, normed, *factors, *scales, s)
    return *(each and each.b for each in adapters), s


def _stored(weight: Weight4Bit) -> tuple[Tensor | None, ...]:
    codes = weight.codes.view(weight.shape[0], -1)
    return codes, weight.absmax, *(weight.nested or (None,) * 3)


def _padded(items: Sequence[Any]) -> list[Any]:
    return [*items, *[None] * (MOST_WEIGHTS - len(items))]
