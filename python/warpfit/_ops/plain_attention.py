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
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Goes from [batch, heads, tokens, width] to [batch, tokens, heads, width]."""
    sees = band([query.shape[2]] * 2, window, query.device)
    return masked_attention(query, key, value, scale, sees, sinks)


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    sees: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """Does the same with any mask. A head's sink is one more score in each softmax."""
    groups = query.shape[1] // key.shape[1]
    key, value = (widened(x).repeat_interleave(groups, 1) for x in (key, value))
    scores = widened(query) @ key.mT * scale
    if sees is not None:
        scores = scores.masked_fill(~sees, -torch.inf)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        column = sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat((scores, column), -1).softmax(-1)[..., :-1].to(value.dtype)
    return (weights @ value).transpose(1, 2).to(query.dtype)
