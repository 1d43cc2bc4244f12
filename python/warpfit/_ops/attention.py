"""Runs causal attention, with grouped heads and any window, on the kernel that suits the call."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat import cards, checkpoints
from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._core import ledger
from warpfit._core.errors import ArgumentError, Error
from warpfit._core.fallback import attempt
from warpfit._ops import attention_plans, attention_sinks, contests, hopper_attention
from warpfit._ops.blocked_attention import blocked_attention
from warpfit._ops.boundaries import Boundaries, reach
from warpfit._ops.hopper_attention import Pattern
from warpfit._ops.linear import as_autocast
from warpfit._ops.plain_attention import band, masked_attention, plain_attention
from warpfit._ops.routing import RECORDED, REFERENCE, Op, route, vjp

SUBJECT = "attention"
# PyTorch has no fast kernel for wider heads.
WIDEST_FUSED_HEAD = 256

# The samples' offsets among the queries and among the keys, and the most of each in one sample.
_Spans = tuple[Tensor | None, Tensor | None, int, int]
_Result = TypeVar("_Result")


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends from [batch, heads, tokens, width] to dense [batch, tokens, heads, width].

    A token sees itself and the `window - 1` tokens before it, or all of them if `window` is None.
    `sinks` are float32 [heads]: one more score in each of a head's softmaxes, with no value.
    """
    query, key, value = as_autocast(query, key, value)
    if not _are_ordinary(query, key, value):
        return _pytorch(query, key, value, scale, window, sinks)  # PyTorch words any error.

    if flash_supports(query, key, value):
        pattern = Pattern(scale, window, None, True, sinks)
        if (output := _on_wgmma(query, key, value, pattern)) is not None:
            return output
        if window is None and sinks is None and attention_plans.deserves_plan(query):
            return _pytorch(query, key, value, scale, window)
        by = "flash attention" if window is None else "flash attention with a window"
        ledger.replaced(SUBJECT, by).calls += 1
        return _flash(query, key, value, *pattern)
    if window is not None or sinks is not None or query.shape[-1] > WIDEST_FUSED_HEAD:
        arguments = query, key, value, scale, window, sinks
        output = attempt(SUBJECT, "blocked attention", query.device, blocked_attention, *arguments)
        if output is not None:
            return output
    return _pytorch(query, key, value, scale, window, sinks)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    boundaries: Boundaries,
    sinks: Tensor | None = None,
) -> Tensor:
    """Runs `causal_attention` within each sample."""
    query, key, value = as_autocast(query, key, value)
    if suit_flash(query, key, value):
        return _in_samples(query, key, value, Pattern(scale, window, boundaries, True, sinks))

    def attend(*sample: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in sample)
        return causal_attention(q, k, v, scale, reach(window, q.shape[2]), sinks)

    ledger.replaced(SUBJECT, "one call for each sample").calls += 1
    return boundaries.apart(attend, *(x.transpose(1, 2) for x in (query, key, value)))


def bidirectional_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, boundaries: Boundaries
) -> Tensor:
    """Lets each token see all of its sample, such as an image. The tensors must suit flash."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return _in_samples(query, key, value, Pattern(scale, None, boundaries, False))


def _in_samples(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    if (output := _on_wgmma(query, key, value, pattern)) is not None:
        return output
    ledger.replaced(SUBJECT, "variable-length flash attention").calls += 1
    return _flash(query, key, value, *pattern)


def _on_wgmma(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor | None:
    attend = partial(hopper_attention.attend, query, key, value, pattern, fastest_library)
    trains = route(query, key, value, pattern.sinks) == RECORDED
    return try_wgmma(attend, query, key, pattern, trains)


def try_wgmma(
    run: Callable[[], _Result], query: Tensor, key: Tensor, pattern: Pattern, trains: bool
) -> _Result | None:
    """Returns `run()`, which launches Hopper's template, if that serves a call like this one.

    The two routes save other tensors, so a recomputation takes that of its forward pass.
    """
    journal = checkpoints.journal()
    if journal is not None and journal.is_replay:
        result = run() if journal.recall(try_wgmma) else None
    else:
        result = _if_won(run, query, key, pattern, trains)
        if journal is not None:
            journal.note(try_wgmma, result is not None)
    if result is not None:
        ledger.replaced(SUBJECT, hopper_attention.NAME).calls += 1
    return result


def _if_won(
    run: Callable[[], _Result], query: Tensor, key: Tensor, pattern: Pattern, trains: bool
) -> _Result | None:
    if (kind := hopper_attention.won(query, key, pattern, fastest_library, trains)) is None:
        return None
    try:
        return run()
    except ArgumentError:
        ledger.decline(hopper_attention.NAME, "its rows are not aligned to 16 bytes")
    except Error as error:
        contests.concede(kind, error)
    return None


def fastest_library(query: Tensor, key: Tensor, value: Tensor, *fields: Any) -> Tensor:
    """Runs a call with a Pattern's fields on cuDNN, or else on PyTorch's flash kernel."""
    scale, window, boundaries, _, sinks = fields
    if window is None and boundaries is None and sinks is None:
        return _pytorch(query, key, value, scale, None)
    return _flash(query, key, value, *fields)


def suit_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Tells whether the flash kernel takes these tensors, and may be called directly."""
    return _are_ordinary(query, key, value) and flash_supports(query, key, value)


def _are_ordinary(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        route(query, key, value) != REFERENCE
        and query.dtype in KERNEL_DTYPES
        and query.dtype == key.dtype == value.dtype
        and (query.is_cuda or query.is_cpu)
        and query.numel() > 0
    )


def _pytorch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    if sinks is not None:
        return plain_attention(query, key, value, scale, window, sinks).contiguous()
    heads_per_key = query.shape[1] // key.shape[1]
    mask = None if window is None else band([query.shape[2]] * 2, window, query.device)
    # The kernels that take a mask, or unusual widths, do not take groups.
    is_usual = mask is None and key.shape[-1] == value.shape[-1] <= WIDEST_FUSED_HEAD
    takes_groups = cards.of(query.device).always_groups_heads or flash_supports(query, key, value)
    is_grouped = bool(heads_per_key > 1 and is_usual and takes_groups)
    if heads_per_key > 1 and not is_grouped:
        key, value = (x.repeat_interleave(heads_per_key, 1) for x in (key, value))
    output = functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=is_grouped
    )
    output = output.transpose(1, 2).contiguous()
    if heads_per_key > 1 and is_usual and not is_grouped and route(query, key, value) == RECORDED:
        return _TwiceDifferentiable.record(output, query, key, value, scale)  # type: ignore[no-any-return]
    return output


class _TwiceDifferentiable(Op):
    """Keeps the second derivative of the quadratic kernel, to which stock's grouped heads fall."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *arguments: Any) -> Tensor:
        *tensors, ctx.scale = arguments
        ctx.save_for_backward(*tensors)
        return output.detach()

    @staticmethod
    def gradients(_: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy, None, None, None, None

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needs = (*ctx.saved_tensors, ctx.scale, None), (*ctx.needs_input_grad[1:], False)
        return None, *vjp(plain_attention, inputs, needs, dy)[:4]


def flash_supports(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Tells whether PyTorch's flash kernel takes these tensors, forward and backward."""
    width = query.shape[-1]
    return (
        cards.of(query.device).has_flash
        and query.dtype in (torch.float16, torch.bfloat16)
        and width == value.shape[-1]
        and width % 8 == 0
        # The widths in between have no backward kernel on some cards.
        and (width <= 192 or width == WIDEST_FUSED_HEAD)
        and query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
        and torch.backends.cuda.flash_sdp_enabled()
    )


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    boundaries: Boundaries | None = None,
    is_causal: bool = True,
    sinks: Tensor | None = None,
) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if boundaries is None:
        whole = None, None, q.shape[1], q.shape[1]
        return flash_output(q, k, v, sinks, whole, scale, window, is_causal)
    tokens = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    spans = flash_spans(boundaries, boundaries, q.device)
    return flash_output(*tokens, sinks, spans, scale, window, is_causal).view(q.shape)


def flash_output(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *options: Any
) -> Tensor:
    """Returns the output of `flash_kernel` with these options, and with any sinks."""
    if sinks is None:
        return flash_kernel(query, key, value, *options)[0]
    output: Tensor = _FlashWithSinks.record(query, key, value, sinks, options)
    return output


class _FlashWithSinks(Op):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        query, key, value, sinks, ctx.options = arguments
        output, log_sums, *ctx.unused = flash_kernel(query, key, value, *ctx.options)
        attention_sinks.absorb(output, log_sums.mT, sinks)
        output = output.detach()  # The caller may not change a view from in here.
        ctx.save_for_backward(query, key, value, sinks, output, log_sums)
        return output

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *heads, sinks, output, log_sums = ctx.saved_tensors
        found = flash_gradients(dy, (*heads, output, log_sums, *ctx.unused), *ctx.options)
        if not ctx.needs_input_grad[3]:
            return *found, None, None
        return *found, attention_sinks.gradient(output, dy, log_sums.mT, sinks), None

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (queries, keys, *_), scale, window, is_causal = ctx.options

        def whole(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
            sees = band([q.shape[1]] * 2, window, q.device) if is_causal else None
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return masked_attention(q, k, v, scale, sees, sinks)

        def apart(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
            spans = (itertools.pairwise(x.tolist()) for x in (queries, keys))
            parts = [
                whole(q[None, a:b], k[None, c:d], v[None, c:d], sinks)[0]
                for (a, b), (c, d) in zip(*spans, strict=True)
            ]
            return torch.cat(parts)

        plain = whole if queries is None else apart
        return *vjp(plain, ctx.saved_tensors[:4], ctx.needs_input_grad, dy), None


def flash_spans(queries: Boundaries, keys: Boundaries, device: torch.device) -> _Spans:
    """Describes samples of unequal lengths. The kernel skips any tokens past the last."""
    # Told of one query at most, it takes every sample to have exactly one, and no token to follow.
    longest = max(2, queries.longest), max(2, keys.longest)
    return queries.offsets.to(device), keys.offsets.to(device), *longest


def flash_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: _Spans,
    scale: float,
    window: int | None,
    is_causal: bool = True,
) -> Sequence[Tensor]:
    """Calls the flash kernel behind PyTorch's SDPA, which exposes no window and no offsets.

    It returns the output and what its backward pass needs.
    """
    output, *state, _ = torch.ops.aten._flash_attention_forward.default(
        *(query, key, value, *spans),
        0.0,  # dropout
        is_causal,
        False,  # return a debug mask
        **_flash_options(scale, window),
    )
    return output.contiguous(), *state


def flash_gradients(
    dy: Tensor,
    saved: Sequence[Tensor],
    spans: _Spans,
    scale: float,
    window: int | None,
    is_causal: bool = True,
) -> Sequence[Tensor]:
    """Returns the gradients of a call, from its operands and its results."""
    *tensors, seed, unused = saved
    gradients: Sequence[Tensor] = torch.ops.aten._flash_attention_backward.default(
        dy, *tensors, *spans, 0.0, is_causal, seed, unused, **_flash_options(scale, window)
    )
    return gradients


def _flash_options(scale: float, window: int | None) -> dict[str, float | None]:
    left, right = (None, None) if window is None else (window - 1, 0)
    return {"scale": scale, "window_size_left": left, "window_size_right": right}
