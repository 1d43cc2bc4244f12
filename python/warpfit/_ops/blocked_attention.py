"""Runs causal attention as batched GEMMs around a softmax, one block of queries at a time.

It takes any head width. No scores are kept for the backward, which computes them again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat import cards
from warpfit._core import runtime
from warpfit._ops import attention_sinks
from warpfit._ops.plain_attention import plain_attention
from warpfit._ops.routing import Op, vjp

# A larger block computes more scores that the band hides; a smaller one leaves processors idle.
MOST_QUERIES = 1024
MOST_SCORES = 1 << 25
_FEWEST_QUERIES = 64
# cuBLAS has its fast kernels only for rows that are a multiple of 16 bytes.
_ALIGNMENT = 8


def blocked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attends from [batch, heads, tokens, width] to [batch, tokens, heads, width]."""
    output: Tensor = _BlockedAttention.record(query, key, value, scale, window, sinks)
    return output


class _Block(NamedTuple):
    rows: slice  # of the folded queries
    keys: slice
    log_sums: Tensor
    band: tuple[int, int, int, int]  # the softmax templates' last arguments


def _blocks(log_sums: Tensor, heads_per_key: int, window: int | None) -> Iterator[_Block]:
    """Cuts the queries into blocks, each with only the keys that it can see."""
    batch, heads, length = log_sums.shape
    reach = length if window is None else min(window, length)
    affordable = MOST_SCORES // (batch * heads * reach) // _FEWEST_QUERIES * _FEWEST_QUERIES
    step = max(_FEWEST_QUERIES, min(MOST_QUERIES, affordable, _aligned(reach)))
    parts = log_sums.view(-1).split(batch * heads * step)
    for start, part in zip(range(0, length, step), parts, strict=True):
        end = min(start + step, length)
        first_key = max(0, start + 1 - reach) // _ALIGNMENT * _ALIGNMENT
        rows = slice(start * heads_per_key, end * heads_per_key)
        band = (start - first_key, end - start, reach, heads_per_key)
        yield _Block(rows, slice(first_key, end), part, band)


def _aligned(length: int) -> int:
    return (length + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _fold(x: Tensor, key_heads: int) -> Tensor:
    """Folds to [batch * key heads, tokens * heads per key, width], so a group shares a GEMM.

    Tokens of zeros fill it to the alignment. They come last, so no real token sees them.
    """
    batch, _, length, width = x.shape
    if length % _ALIGNMENT:
        x = functional.pad(x, (0, 0, 0, -length % _ALIGNMENT))
    by_token: Tensor = x.unflatten(1, (key_heads, -1)).transpose(2, 3)
    return by_token.reshape(batch * key_heads, -1, width).contiguous()


def _unfold(folded: Tensor, like: Tensor) -> Tensor:
    """Undoes `_fold(like)`, into dense [batch, tokens, heads, width] of its dtype."""
    batch, heads, length, _ = like.shape
    width = folded.shape[-1]
    grouped = folded.view(batch, folded.shape[0] // batch, _aligned(length), -1, width)
    by_token = grouped[:, :, :length].transpose(1, 2)
    dense = like.new_empty((batch, length, heads, width))
    dense.view(by_token.shape).copy_(by_token)
    return dense


def _by_head(block: _Block, sinks: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Views the block's sums as [batch, key heads, tokens, heads per key], and the sinks to fit."""
    batch, key_heads = key.shape[:2]
    sinks = sinks.view(key_heads, 1, -1)
    return block.log_sums.view(batch, key_heads, -1, sinks.shape[-1]), sinks


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype != torch.float32 and cards.of(left.device).widens_products:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


class _BlockedAttention(Op):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
        scale, window, sinks = settings
        softmax = runtime.builtin("_band_softmax")
        batch, heads, length, _ = query.shape
        key_heads = key.shape[1]
        q, k, v = (_fold(x, key_heads) for x in (query, key, value))
        output = q.new_empty((*q.shape[:2], v.shape[-1]))
        log_sums = q.new_empty((batch, heads, _aligned(length)), dtype=torch.float32)
        with torch.autocast(query.device.type, enabled=False):
            for block in _blocks(log_sums, heads // key_heads, window):
                scores = _wide_product(q[:, block.rows], k[:, block.keys].mT)
                weights = torch.empty_like(scores, dtype=q.dtype)
                softmax(scores, weights, block.log_sums, scale, *block.band)
                del scores  # The next block reuses their memory.
                torch.bmm(weights, v[:, block.keys], out=output[:, block.rows])
                if sinks is not None:
                    sums, own = _by_head(block, sinks, key)
                    attention_sinks.absorb(output[:, block.rows].view(*sums.shape, -1), sums, own)
        ctx.save_for_backward(query, key, value, sinks, log_sums)
        ctx.scale, ctx.window = scale, window
        return _unfold(output, query)

    @staticmethod
    def gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        softmax_backward = runtime.builtin("_band_softmax_backward")
        query, key, value, sinks, log_sums = ctx.saved_tensors
        key_heads = key.shape[1]
        q, k, v, dy = (
            _fold(x, key_heads) for x in (query, key, value, grad_output.transpose(1, 2))
        )
        dq = q.new_empty(q.shape)
        dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
        dsinks = torch.zeros_like(sinks) if ctx.needs_input_grad[5] else None
        for block in _blocks(log_sums, query.shape[1] // key_heads, ctx.window):
            q_rows, dy_rows, keys = q[:, block.rows], dy[:, block.rows], k[:, block.keys]
            scores = _wide_product(q_rows, keys.mT)
            dweights = _wide_product(dy_rows, v[:, block.keys].mT)
            weights, dscores = (torch.empty_like(scores, dtype=q.dtype) for _ in range(2))
            softmax_backward(
                scores, dweights, block.log_sums, weights, dscores, ctx.scale, *block.band
            )
            if dsinks is not None:
                part = attention_sinks.gradient(weights, dweights, *_by_head(block, sinks, key))
                dsinks += part.view(-1)
            del scores, dweights
            torch.bmm(dscores, keys, out=dq[:, block.rows])
            dk[:, block.keys].add_(_wide_product(dscores.mT, q_rows))
            dv[:, block.keys].add_(_wide_product(weights.mT, dy_rows))
        pairs = ((dq, query), (dk, key), (dv, value))
        found = (_unfold(folded, like).transpose(1, 2) for folded, like in pairs)
        return *found, None, None, dsinks

    @staticmethod
    def plain_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = *ctx.saved_tensors[:3], ctx.scale, ctx.window, ctx.saved_tensors[3]
        return vjp(plain_attention, inputs, ctx.needs_input_grad, grad_output)
