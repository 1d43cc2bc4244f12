"""Causal attention on a padded batch with no dense mask, and stock's results for the padding too.

A padded query sees the real keys before it in its row, and gives zeros if there are none.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._ops import attention
from warpfit._ops.linears import as_autocast
from warpfit._ops.routing import Op, vjp
from warpfit._padding import Padding


def padded_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, padding: Padding
) -> Tensor:
    """From [batch, heads, tokens, width] to dense [batch, tokens, heads, width]."""
    tokens = [x.transpose(1, 2).flatten(0, 1) for x in as_autocast(query, key, value)]
    if not padding.is_sorted:
        tokens = [padding.sort(x) for x in tokens]
    count = padding.real_tokens
    (q, padded), (k, _), (v, _) = (x.split((count, len(x) - count)) for x in tokens)
    reach = window if window is not None and window < padding.samples.longest else None
    real = attention.packed_attention(*map(_as_row, (q, k, v)), scale, reach, padding.samples)
    rest = _PaddedQueries.record(padded, k, v, scale, window, padding)
    output = torch.cat((real.squeeze(0), rest))
    output = output if padding.is_sorted else padding.unsort(output)
    return output.unflatten(0, (len(query), -1))


def _as_row(tokens: Tensor) -> Tensor:
    return tokens.unsqueeze(0).transpose(1, 2)


class _PaddedQueries(Op):
    """Keeps nothing of its own for a backward pass, which seldom needs it."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(query, key, value)
        *_, padding = ctx.settings = settings
        if padding.is_idle and padding.skips_recomputation:
            return value[:1, :1].repeat(*query.shape[:2], 1)
        with torch.autocast(query.device.type, enabled=False):
            return _attend(query, key, value, *settings)

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.settings[-1].is_idle:
            return (None,) * len(ctx.needs_input_grad)
        return vjp(_attend, (*ctx.saved_tensors, *ctx.settings), ctx.needs_input_grad, dy)

    plain_gradients = gradients


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, padding: Padding
) -> Tensor:
    """Takes the padded queries and the real keys and values, as sorted [tokens, heads, width]."""
    lengths, tails = padding.samples.lengths, padding.tails
    following = query[: sum(tails)]
    if window is not None and window >= padding.shape[1]:
        window = None
    if not len(following):
        parts = []
    elif window is None and attention.flash_serves(query, key, value):
        offsets = (x.to(query.device) for x in (padding.tail_offsets, padding.samples.offsets))
        # Told of one query at most, the kernel takes every row to have exactly one.
        longest = max(2, *tails), padding.samples.longest
        parts = [attention.flash_kernel(following, key, value, *offsets, *longest, False, scale)]
    else:
        rows = zip(following.split(tails), key.split(lengths), value.split(lengths), strict=True)
        parts = [_attend_tail(*row, scale, window) for row in rows if len(row[0])]
    blind = query.new_zeros(len(query) - len(following), query.shape[1], value.shape[2])
    return torch.cat((*parts, blind))


def _attend_tail(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> Tensor:
    count, dtype, mask = len(query), query.dtype, None
    groups = query.shape[1] // key.shape[1]
    if window == 1:
        return query.new_zeros(count, query.shape[1], value.shape[2])
    if window is not None:
        # In 16 bits cuDNN would build a plan for each of these shapes.
        query, key, value = (x.float() for x in (query[: window - 1], *_last(window, key, value)))
        seen = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device)
        mask = seen.triu(len(key) + 1 - window).repeat(groups, 1)
    # No order among the queries matters, so heads that share keys can be further queries.
    folded = query.transpose(0, 1).reshape(1, key.shape[1], groups * len(query), -1)
    output = functional.scaled_dot_product_attention(
        folded, _as_row(key), _as_row(value), mask, scale=scale
    )
    output = output.reshape(query.shape[1], len(query), -1).transpose(0, 1).to(dtype)
    return functional.pad(output, (0, 0, 0, 0, 0, count - len(query)))


def _last(window: int, *tensors: Tensor) -> list[Tensor]:
    """The tokens that lie within the window of the first padded one."""
    return [x[1 - window :] for x in tensors]
