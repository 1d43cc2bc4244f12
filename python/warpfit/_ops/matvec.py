"""Launches the products of a few rows, with their adapters, that a decoding step is made of."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit._core.runtime import builtin
from warpfit._ops.activation import function_of
from warpfit._ops.lora import Adapter
from warpfit._ops.quantized import Weight4Bit

MOST_ROWS, MOST_WEIGHTS = 8, 3  # Past so many rows, the products are those of training.
_BLOCK = 64
_NO_WEIGHT = (None,) * 5


def serves(x: Tensor, weights: Sequence[Any], adapters: Sequence[Any]) -> bool:
    """Tells whether one launch can read all these weights, and one all these adapters."""
    packed = [each for each in weights if type(each) is Weight4Bit]
    if packed and not (
        len(packed) == len(weights)
        and len({(each.kind, bool(each.nested)) for each in packed}) == 1
        and all(each.block == _BLOCK and each.shape[1] % 2 == 0 for each in packed)
    ):
        return False
    dtypes = {factor.dtype for each in filter(None, adapters) for factor in each[:2]}
    return x.shape[:-1].numel() <= MOST_ROWS and len(dtypes) <= 1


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
    prologue = int(norm is not None), *(norm or (None, 0.0, 0.0))[:3]
    others = int(is_gated), function_of(*gate or ()), y, residual, *prologue, *_padded(biases)
    members = _padded([each and Adapter(*each) for each in adapters])
    term = _low_rank_term(x, members, prologue) if any(members) else ()
    if type(weights[0]) is Weight4Bit:
        stored = (_stored(each) if each else _NO_WEIGHT for each in _padded(weights))
        parts = (part for each in stored for part in each)
        builtin("_matvec_4bit")(x, weights[0].table, *parts, *others, *term)
    else:
        builtin("matvec")(x, *_padded(weights), *others, normed, *term)
    return y if is_gated or len(widths) == 1 else y.split_with_sizes(widths, -1)


def _low_rank_term(x: Tensor, adapters: list[Any], prologue: Any) -> tuple[Any, ...]:
    """Returns each B, and the S of all."""
    ranks = sum(len(each.a) for each in adapters if each)
    s = x.new_empty(*x.shape[:-1], ranks, dtype=torch.float32)
    scales = (each.scale if each else 1.0 for each in adapters)
    builtin("_matvec_down")(x, *(each and each.a for each in adapters), *scales, s, *prologue)
    return *(each and each.b for each in adapters), s


def _stored(weight: Weight4Bit) -> tuple[Tensor | None, ...]:
    codes = weight.codes.view(weight.shape[0], -1)
    return codes, weight.absmax, *(weight.nested or (None,) * 3)


def _padded(items: Sequence[Any]) -> list[Any]:
    return [*items, *[None] * (MOST_WEIGHTS - len(items))]
