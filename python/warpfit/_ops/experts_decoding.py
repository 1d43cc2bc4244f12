"""Implements the experts for one token a sequence, with their router and its norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit._compat import cards
from warpfit._compat.tensors import plain_linear
from warpfit._core.runtime import builtin
from warpfit._ops.experts import experts
from warpfit._ops.gate import Gate
from warpfit._ops.matvec import MOST_ROWS, matvec
from warpfit._ops.rms_norm import rms_norm
from warpfit._ops.spec import spec_of

_MOST_CHOICES, _MOST_EXPERTS = 16, 1024
# Only a GPU's topk has a rule for ties, and on a CPU the kernels would need emulation.
DEVICE_TYPES = ("cuda",)


def has_kernels(
    x: Any, choices: Any, first: Any, last: Any, gate: Any, is_transposed: bool
) -> bool:
    """Tells whether the kernels for a few tokens take such arguments of `experts`, at any batch."""
    is_on_ampere = x.device.type in DEVICE_TYPES and cards.of(x.device).multiplies_bf16
    return is_on_ampere and suits_kernels(x, choices, first, last, gate, is_transposed)


def suits_kernels(
    x: Any, choices: Any, first: Any, last: Any, gate: Any, is_transposed: bool
) -> bool:
    """Tells the same, for any card that has those kernels."""
    return (
        x.dtype in (torch.bfloat16, torch.float16)
        and choices.shape[1] <= _MOST_CHOICES
        and first[0].shape[0] <= _MOST_EXPERTS
        and Gate(*gate).is_interleaved == is_transposed
        and all(size % 32 == 0 for size in last[0].shape[1:])
        and all(each is None for each in (*first[2:], *last[2:]))
    )


def decode_experts(
    x: Tensor, choices: Tensor, scores: Tensor, residual: Tensor | None, *experts_own: Any
) -> Tensor:
    """Is `experts` for a decoding step, in which no kernel writes the weights."""
    if len(x) > MOST_ROWS:
        return experts(x, choices, scores, residual, *experts_own)
    routing = choices.shape[1], choices.contiguous(), scores.contiguous(), None, 0
    return _launch(x.contiguous(), routing, residual, *experts_own)


def decode_mixture(
    x: Tensor,
    router: Sequence[Any],
    norm: Sequence[Any] | None,
    residual: Tensor | None,
    *experts_own: Any,
) -> Tensor:
    """Is `decode_experts` of `rms_norm(x, *norm)`, with a router that takes a softmax.

    `router` is its weight and bias, how many experts a token takes, whether their scores are
    renormalised, and the dtype of those.
    """
    weight, bias, count, renormalises, dtype = router
    if len(x) > MOST_ROWS:
        x = x if norm is None else spec_of(rms_norm)(x, *norm)
        scores, choices = plain_linear(x, weight, bias).softmax(-1, torch.float32).topk(count)
        scores = scores / scores.sum(-1, keepdim=True) if renormalises else scores
        return experts(x, choices, scores.to(dtype), residual, *experts_own)
    x = x.contiguous()
    normed = None if norm is None else torch.empty_like(x)
    logits = matvec(x, [weight], [bias], None, (), norm, None, normed)
    routing = count, None, None, logits, int(renormalises)
    return _launch(x if normed is None else normed, routing, residual, *experts_own)


def _launch(
    x: Tensor, routing: Any, residual: Any, first: Any, last: Any, gate: Any, is_transposed: bool
) -> Tensor:
    inner = last[0].shape[1 if is_transposed else 2]
    h, y = x.new_empty(len(x) * routing[0], len(x), inner), torch.empty_like(x)
    form = int(is_transposed), routing[0]
    builtin("_experts_up")(*form, x, h, *first[:2], *routing[1:], *gate[:-1])
    builtin("_experts_down")(*form, y, h, *last[:2], residual, *routing[1:])
    return y
