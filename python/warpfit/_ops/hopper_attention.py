"""Runs flash attention on Hopper's templates, where they have beaten cuDNN or PyTorch's kernel.

The backward pass adds dq with atomics, so under `torch.use_deterministic_algorithms` every call
stays with the libraries. For packed rows, windows and sinks the library is PyTorch's flash kernel:
in PyTorch 2.11, cuDNN's variable-length path plans at every call and gives infinite gradients.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit._core import runtime
from warpfit._core.runtime import builtin
from warpfit._ops import contests
from warpfit._ops.boundaries import Boundaries
from warpfit._ops.routing import Op, vjp
from warpfit._ops.spec import Kernels

NAME = "flash attention on wgmma"
WIDTHS = 64, 128, 256
# Blocks of 128 keys that keep every multiprocessor busy to the end. Samples of unequal lengths need
# twice as many.
_ENOUGH_BLOCKS = 250


class Pattern(NamedTuple):
    """Says which keys a query sees, and how its scores are scaled."""

    scale: float
    window: int | None
    boundaries: Boundaries | None
    is_causal: bool
    sinks: Tensor | None = None  # float32 [heads]


# It takes [batch, heads, tokens, width] three times and then a Pattern's fields, like `attend`.
Library = Callable[..., Tensor]


def won(query: Tensor, key: Tensor, pattern: Pattern, library: Library, trains: bool) -> Any:
    """Returns the call's kind if the templates serve it. The tensors must suit PyTorch's flash."""
    if not (contests.are_open(query) and query.shape[3] in WIDTHS and pattern.scale > 0):
        return None
    (batch, heads, length, width), (_, window, samples, is_causal, sinks) = query.shape, pattern
    tokens, count = (
        (batch * length, batch) if samples is None else (samples.total, len(samples.lengths))
    )
    mean = tokens // count
    flops = (7 if trains else 2) * heads * tokens * min(mean, window or mean) * width
    if flops < contests.FEWEST_FLOPS:
        return None
    lengths = contests.bucket(tokens), contests.bucket(mean), samples is None
    sizes = heads, key.shape[1], width, window, is_causal, *lengths, sinks is not None
    kind = contests.Kind("_attention", query.device, query.dtype, sizes, waits_for_step=trains)
    bare = pattern._replace(boundaries=None, sinks=None)
    stage = partial(_match, kind, tokens, count, bare, library)
    fills_gpu = heads * tokens >= 128 * _ENOUGH_BLOCKS
    return kind if contests.is_won(kind, flops, stage, fills_gpu=fills_gpu) else None


def attend(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, library: Library) -> Tensor:
    """Attends from [batch, heads, tokens, width] to dense [batch, tokens, heads, width]."""
    output: Tensor = _Attention.record(query, key, value, pattern.sinks, pattern, library)
    return output


def forward(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> tuple[Tensor, Tensor]:
    """Returns the output and the logarithms of the sums, from [batch, tokens, heads, width]."""
    rows = [_as_rows(x, pattern) for x in (q, k, v)]
    y, (batch, tokens, heads, _) = q.new_empty(q.shape), rows[0].shape
    log_sums = q.new_empty(batch, heads, tokens, dtype=torch.float32)
    builtin("_attention")(*rows, _as_rows(y, pattern), log_sums, *_settings(pattern, q.device))
    return y, log_sums


def gradients(
    dy: Tensor, saved: Sequence[Tensor], pattern: Pattern, kernels: Kernels = builtin
) -> list[Tensor]:
    """Returns those of q, k, v and any sinks, from the first three and the results of `forward`."""
    *tensors, log_sums = saved
    q, k, v, y = (_as_rows(x, pattern) for x in tensors)
    (batch, tokens, groups, width), per_group = k.shape, q.shape[2] // k.shape[2]
    wanted = (
        _ENOUGH_BLOCKS * (1 if pattern.boundaries is None else 2) * 128 / (batch * tokens * groups)
    )
    shares = next(
        n for n in range(1, per_group + 1) if per_group % n == 0 and n >= min(wanted, per_group)
    )
    dq, (dk, dv) = (
        q.new_empty(q.shape),
        (k.new_empty(batch, tokens, groups * shares, width) for _ in "kv"),
    )
    dsinks = None if pattern.sinks is None else torch.empty_like(log_sums)
    kernels("_attention_backward")(
        *(_as_rows(dy.contiguous(), pattern), q, k, v, y, log_sums, dq, dk, dv, dsinks),
        *_settings(pattern, q.device),
    )
    if shares > 1:
        dk, dv = (x.unflatten(2, (groups, shares)).sum(3) for x in (dk, dv))
    found = [each.view(x.shape) for each, x in zip((dq, dk, dv), tensors, strict=False)]
    return found if dsinks is None else [*found, dsinks.sum((0, 2))]


def _as_rows(x: Tensor, pattern: Pattern) -> Tensor:
    return x if pattern.boundaries is None or len(x) == 1 else x.flatten(0, 1)[None]


def _settings(pattern: Pattern, device: torch.device) -> tuple[Any, ...]:
    scale, window, samples, is_causal, sinks = pattern
    offsets = None if samples is None else samples.offsets.to(device)
    return offsets, sinks, scale, min(window or 0, 1 << 30), int(is_causal)


class _Attention(Op):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, pattern, ctx.library = arguments
        q, k, v = (x.transpose(1, 2) for x in tensors[:3])
        y, log_sums = forward(q, k, v, pattern)
        ctx.pattern = pattern._replace(sinks=None)  # They are saved, so that hooks see them.
        ctx.save_for_backward(*tensors, y, log_sums)
        return y

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *heads, sinks, y, log_sums = ctx.saved_tensors
        saved = *(x.transpose(1, 2) for x in heads), y, log_sums
        found = gradients(dy, saved, ctx.pattern._replace(sinks=sinks))
        dsinks = None if sinks is None else found.pop()
        return *(x.transpose(1, 2) for x in found), dsinks, None, None

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        def by_library(*tensors: Tensor) -> Any:
            return ctx.library(*tensors[:3], *ctx.pattern._replace(sinks=tensors[3]))

        return *vjp(by_library, ctx.saved_tensors[:4], ctx.needs_input_grad, dy), None, None


def _match(
    kind: Any, tokens: int, count: int, pattern: Pattern, library: Library, device: torch.device
) -> contests.Match:
    (heads, groups, width, *_, is_dense, has_sinks), trains = kind.sizes, kind.waits_for_step
    if has_sinks:
        pattern = pattern._replace(sinks=torch.zeros(heads, dtype=torch.float32, device=device))
    if not is_dense:  # They are the offsets that the contest invents.
        lengths = [tokens * (i + 1) // count - tokens * i // count for i in range(count)]
        pattern = pattern._replace(boundaries=Boundaries(lengths, device))
    rows = (count, tokens // count) if is_dense else (1, tokens)
    scratch = partial(torch.empty, dtype=kind.dtype, device=device)
    q, y, k, v = (scratch(*rows, each, width) for each in (heads, heads, groups, groups))
    log_sums = scratch(rows[0], heads, rows[1], dtype=torch.float32)
    values = q, k, v, y, log_sums, *_settings(pattern, device)
    leaves = [x.transpose(1, 2).requires_grad_(trains) for x in (q, k, v)]

    def both_passes(route: Callable[..., Tensor], *settings: Any) -> None:
        with torch.set_grad_enabled(trains), runtime.untuned():
            output = route(*leaves, *settings)
            if trains:
                torch.autograd.grad(output, leaves, q)

    def check_library() -> None:
        builtin("_attention")(*values)  # PyTorch's attention keeps its sums to itself.
        y.copy_(library(*leaves, *pattern))
        if trains:  # The contest searches the forward pass alone.
            with runtime.tuned_at_once():
                gradients(q, values[:5], pattern)

    def rehearse(kernels: Kernels) -> None:
        kernels("_attention")(*values)
        if trains:
            gradients(q, values[:5], pattern, kernels)

    return contests.Match(
        values,
        partial(both_passes, attend, pattern, library),
        partial(both_passes, library, *pattern),
        check_library,
        rehearse,
    )
