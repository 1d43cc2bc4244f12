"""Runs causal attention on a padded batch without a dense mask. Padding gets stock's results.

A padded query sees the real keys before it in its row. One that sees none is fully masked, and
gets what SDPA gives it on this device: zeros, or from cuDNN attention to its whole row. With sinks
it gets zeros, since they take all of its weight.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat import modes
from warpfit._core import ledger
from warpfit._ops import attention, hopper_attention
from warpfit._ops.boundaries import Boundaries, reach
from warpfit._ops.linear import as_autocast
from warpfit._ops.padding import Padding
from warpfit._ops.plain_attention import masked_attention
from warpfit._ops.routing import Op, vjp


def padded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    padding: Padding,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends from [batch, heads, tokens, width] to dense [batch, tokens, heads, width]."""
    row = as_autocast(query, key, value)
    if not padding.is_sorted:
        row = tuple(_as_row(padding.sort(x.transpose(1, 2).flatten(0, 1))) for x in row)
    if sinks is None and attention.suit_flash(*row):
        output: Tensor = _SortedFlash.record(*row, scale, window, padding)
    else:
        q, k, v = row
        output = _in_parts(q, k, v, scale, window, padding, sinks)
    if padding.is_sorted:
        return output
    return padding.unsort(output.squeeze(0)).view(*padding.shape, *output.shape[2:])


def _in_parts(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    padding: Padding,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends in one sorted row: the real tokens as packed samples, and then the padding."""
    tokens = [_as_tokens(x) for x in (query, key, value)]
    q, k, v = (_as_row(padding.split(x)[0]) for x in tokens)
    samples = padding.samples
    within = reach(window, samples.longest)
    real = attention.packed_attention(q, k, v, scale, within, samples, sinks)
    rest = _PaddedQueries.record(*tokens, sinks, scale, window, padding)
    return torch.cat((real, rest.unsqueeze(0)), 1)


def _as_tokens(row: Tensor) -> Tensor:
    return row.squeeze(0).transpose(0, 1)


def _as_row(tokens: Tensor) -> Tensor:
    return tokens.unsqueeze(0).transpose(1, 2)


class _SortedFlash(Op):
    """Runs `_in_parts` as one node with no copy, since a checkpointed step waits for the host."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
        scale, window, padding = ctx.settings = settings
        q, k, v = _as_tokens(query), _as_tokens(key), _as_tokens(value)
        spans = attention.flash_spans(padding.samples, padding.samples, q.device)
        ctx.options = spans, scale, reach(window, padding.samples.longest)
        pattern = hopper_attention.Pattern(scale, ctx.options[2], padding.samples, True)
        on_wgmma = functools.partial(hopper_attention.forward, q[None], k[None], v[None], pattern)
        results = attention.try_wgmma(on_wgmma, query, key, pattern, any(ctx.needs_input_grad))
        if results is None:
            ctx.pattern = None
            output, log_sums, *ctx.unused = attention.flash_kernel(q, k, v, *ctx.options)
            ledger.replaced(attention.SUBJECT, "variable-length flash attention").calls += 1
        else:
            ctx.pattern, output, log_sums = pattern, results[0][0], results[1]
        real, padded = padding.split(output)
        if padding.is_idle and padding.skips_recomputation:
            padded.copy_(real[0])
        else:
            with modes.without_autocast():
                padded.copy_(_of_padding(q, k, v, None, *settings))
        output = output.unsqueeze(0).detach()  # The caller may not change a view from in here.
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *operands, output, log_sums = ctx.saved_tensors
        padding, dy = ctx.settings[-1], dy.squeeze(0)
        tokens = [_as_tokens(x) for x in operands]
        if ctx.pattern is None:
            saved = *tokens, output.squeeze(0), log_sums, *ctx.unused
            found = attention.flash_gradients(dy, saved, *ctx.options)
        else:
            saved = *(x[None] for x in tokens), output, log_sums
            found = [x[0] for x in hopper_attention.gradients(dy[None], saved, ctx.pattern)]
        for each in found:
            each[padding.real_tokens :].zero_()
        if not padding.is_idle:
            inputs = [*map(Tensor.detach, tokens), None, *ctx.settings]
            needs = [True] * 3 + [False] * 4
            rest = vjp(_of_padding, inputs, needs, dy[padding.real_tokens :])
            found = [a if b is None else a.add_(b) for a, b in zip(found, rest, strict=False)]
        return *map(_as_row, found), None, None, None

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return vjp(_in_parts, (*ctx.saved_tensors[:3], *ctx.settings), ctx.needs_input_grad, dy)


class _PaddedQueries(Op):
    """Keeps nothing of its own for a backward pass, which seldom needs it."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *settings: Any
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        *_, padding = ctx.settings = settings
        if padding.is_idle and padding.skips_recomputation:
            return value[:1, :1].repeat(len(query) - padding.real_tokens, query.shape[1], 1)
        with modes.without_autocast():
            return _of_padding(query, key, value, sinks, *settings)

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.settings[-1].is_idle:
            return (None,) * len(ctx.needs_input_grad)
        return vjp(_of_padding, (*ctx.saved_tensors, *ctx.settings), ctx.needs_input_grad, dy)

    plain_gradients = gradients


def _of_padding(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int | None,
    padding: Padding,
) -> Tensor:
    """Takes all tokens as sorted [tokens, heads, width], and returns the padding's results."""
    (_, query), (k, _), (v, _) = map(padding.split, (query, key, value))
    following = query[: padding.tails.total]
    window = reach(window, padding.longest)
    parts = _attend_rows(following, k, v, padding.tails, padding.samples, scale, window, sinks)
    leading = query.new_zeros(len(query) - len(following), query.shape[1], value.shape[2])
    output = torch.cat((*parts, leading)) if len(leading) or len(parts) > 1 else parts[0]
    masked, counts = padding.fully_masked(window)
    if sinks is not None or not counts.total or not _masked_queries_see_all(query, value):
        return output
    key, value = padding.unsort(key), padding.unsort(value)
    masked = masked.to(query.device)
    parts = _attend_rows(query[masked], key, value, counts, padding.rows, scale, None, None)
    return output.index_copy(0, masked, torch.cat(parts))


def _attend_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Boundaries,
    keys: Boundaries,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> list[Tensor]:
    """Each row's queries come after all its keys. The results are to be joined."""
    if queries.total and window is None and attention.flash_supports(query, key, value):
        spans = attention.flash_spans(queries, keys, query.device)
        return [attention.flash_output(query, key, value, sinks, spans, scale, None, False)]
    splits = query.split(queries.lengths), key.split(keys.lengths), value.split(keys.lengths)
    rows = zip(*splits, strict=True)
    return [_attend_row(*row, scale, window, sinks) for row in rows if len(row[0])]


def _attend_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    count, dtype, mask = len(query), query.dtype, None
    groups = query.shape[1] // key.shape[1]
    if window == 1:
        return query.new_zeros(count, query.shape[1], value.shape[2])
    if window is not None:
        # In 16 bits cuDNN would build a plan for each of these shapes.
        within = query[: window - 1], key[1 - window :], value[1 - window :]
        query, key, value = (x.to(torch.promote_types(dtype, torch.float32)) for x in within)
        seen = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device)
        mask = seen.triu(len(key) + 1 - window)
    key, value = _as_row(key), _as_row(value)
    if sinks is None:
        # No order among the queries matters, so heads that share keys can be further queries.
        folded = query.transpose(0, 1).reshape(1, key.shape[1], groups * len(query), -1)
        mask = None if mask is None else mask.repeat(groups, 1)
        output = functional.scaled_dot_product_attention(folded, key, value, mask, scale=scale)
        output = output.reshape(query.shape[1], len(query), -1).transpose(0, 1)
    else:
        output = masked_attention(_as_row(query), key, value, scale, mask, sinks)[0]
    return functional.pad(output.to(dtype), (0, 0, 0, 0, 0, count - len(query)))


def _masked_queries_see_all(query: Tensor, value: Tensor) -> bool:
    cuda = torch.backends.cuda
    switches = cuda.cudnn_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    choice = *switches, torch.are_deterministic_algorithms_enabled()
    return _probe(query.device, query.dtype, query.shape[2], value.shape[2], choice)


@functools.cache
def _probe(device: torch.device, dtype: torch.dtype, width: int, value_width: int, _: Any) -> bool:
    """For cuDNN, PyTorch turns a mask into a finite bias, which softmax then cancels."""
    query, key, value = (
        torch.ones(1, 2, 64, each, dtype=dtype, device=device, requires_grad=True)
        for each in (width, width, value_width)
    )
    mask = torch.zeros(1, 1, 64, 64, dtype=torch.bool, device=device)
    # A checkpoint must not count what this saves.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(id, torch.zeros):
        return bool(functional.scaled_dot_product_attention(query, key, value, mask).any())
