"""Computes causal attention with a dense mask, as the reference for the faster routes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warpfit._ops.layout import widened


def band(shape: Sequence[int], window: int | None, device: torch.device) -> Tensor:
    """Returns which keys each query sees, as a dense mask."""
    causal = torch.ones(shape, dtype=torch.bool, device=device).tril()
    return causal if window is None else causal.triu(1 - window)


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> Tensor:
    """Goes from [batch, heads, tokens, width] to [batch, tokens, heads, width]."""
    length, groups = query.shape[2], query.shape[1] // key.shape[1]
    key, value = (widened(x).repeat_interleave(groups, 1) for x in (key, value))
    sees = band((length, length), window, query.device)
    scores = (widened(query) @ key.mT * scale).masked_fill(~sees, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2).to(query.dtype)
