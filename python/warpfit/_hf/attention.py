"""Sends Transformers' SDPA attention to the kernel that suits its mask and its head width.

A causal, windowed, packed or padded mask stays a description, unless other code reads it. The first
of these that applies runs:

- Hopper's templates, for a large call with 16-bit heads of 64, 128 or 256.
- PyTorch's flash attention, for a window, packed samples or padding with gradients on. It takes
  16-bit heads up to 192 wide, or 256, from sm_80 on. Other packed rows get a call for each sample.
- Batched GEMMs around a softmax, for any other window and for heads wider than 256.
- cuDNN for a plain causal shape that stays, and flash attention for short or changing ones.

Stock runs for a filled KV cache, dropout or a position bias, and for padding under `no_grad`,
inside a sample or in a graph.

eager_attention.py serves attention with sinks.
"""

import functools
import pkgutil
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._compat.eager import is_on
from warpfit._core import ledger
from warpfit._hf import masks, names, patching, user_code
from warpfit._ops.attention import (
    SUBJECT,
    bidirectional_attention,
    causal_attention,
    packed_attention,
    suit_flash,
)
from warpfit._ops.boundaries import Boundaries
from warpfit._ops.linear import as_autocast
from warpfit._ops.padded_attention import padded_attention
from warpfit._ops.padding import Padding
from warpfit._ops.plain_attention import band, plain_attention


@functools.cache
def install() -> bool:
    """Patches Transformers' attention and masks. Returns False if a probe finds either changed."""
    if not (patching.passes(SUBJECT, _probe) and masks.install()):
        return False
    functions = pkgutil.resolve_name(names.ATTENTION_FUNCTIONS)
    functions.register("sdpa", _routed(functions()["sdpa"]))
    return True


def _probe(sample: patching.Sample) -> tuple[Any, Any]:
    stock, module = pkgutil.resolve_name(names.ATTENTION_FUNCTIONS)()["sdpa"], nn.Module()
    vars(module).update(is_causal=True, num_key_value_groups=2)
    tensors = sample(1, 4, 5, 8), sample(1, 2, 5, 8), sample(1, 2, 5, 8)
    given = {None: None, 2: band((1, 1, 5, 5), 2, tensors[0].device)}
    return (
        [stock(module, *tensors, mask, 0.0, 0.7, None) for mask in given.values()],
        [(plain_attention(*tensors, 0.7, window), None) for window in given],
    )


def _routed(stock: patching.Function) -> patching.Function:
    # Stock ignores most keywords. Those that it names, such as a position bias, change the result.
    named, callees = patching.keywords_read_by(stock), user_code.callees_of(stock)

    @patching.wraps(stock, "pure", SUBJECT)
    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def obstacle() -> str | None:
            if args or patching.any_is_set(named, kwargs):
                return "it has an argument that only stock knows"
            if patches := callees.patches():
                return f"{min(patches)} has been replaced"
            if dropout:
                return "it has dropout"
            if query.shape[2] != key.shape[2]:
                return "it has more keys than queries"
            return None if is_grouped(query, key, value) else "no kernel takes these shapes"

        mask = attention_mask
        if type(mask) is masks.DryRunMask:
            return mask.attend(query, value, _is_causal(module, is_causal), obstacle()), None
        if is_on() and (mask is not None or _is_causal(module, is_causal)):
            is_band = mask is None or (isinstance(mask, masks.BandMask) and mask.is_intact)
            reason = obstacle() if is_band else "its mask has padding or another pattern"
            if reason is None:
                scale = query.shape[-1] ** -0.5 if scaling is None else scaling
                return within_band(query, key, value, scale, mask), None
            ledger.decline(SUBJECT, reason)
        return stock(module, query, key, value, mask, dropout, scaling, is_causal, *args, **kwargs)

    return attend


def attend_in_pieces(
    attend: patching.Function,
    is_plain: bool,
    lengths: Tensor,
    module: nn.Module,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Attends within each piece of the tokens. `is_plain` says that a token sees all of it."""
    sizes, (query, key, value), others = lengths.tolist(), args[:3], args[3:]
    if is_plain and hasattr(attend, "_warpfit") and is_grouped(query, key, value):
        q, k, v = as_autocast(query, key, value)
        is_one_row = len(q) == 1 and q.shape[2] == k.shape[2] == sum(sizes)
        if is_one_row and len(sizes) > 1 and min(sizes) > 0 and suit_flash(q, k, v):
            pieces = Boundaries(sizes, q.device)
            return bidirectional_attention(q, k, v, kwargs.get(names.SCALE), pieces)
    each_piece = zip(*(x.split(sizes, 2) for x in (query, key, value)), strict=True)
    return torch.cat([attend(module, *piece, *others, **kwargs)[0] for piece in each_piece], 1)


def within_band(
    query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Any, sinks: Tensor | None = None
) -> Tensor:
    """Attends as a BandMask says, or causally if there is none."""
    window, samples = (None, None) if mask is None else (mask.window, mask.samples)
    if samples is None:
        return causal_attention(query, key, value, scale, window, sinks)
    if isinstance(samples, Padding):
        return padded_attention(query, key, value, scale, window, samples, sinks)
    return packed_attention(query, key, value, scale, window, samples, sinks)


def _is_causal(module: nn.Module, is_causal: bool | None) -> bool:
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def is_grouped(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Tells whether they are heads of one batch, with a whole number of queries' to a key's."""
    return (
        query.dim() == key.dim() == value.dim() == 4
        and key.shape[:3] == value.shape[:3]
        and query.shape[0] == key.shape[0]
        and query.shape[1] % key.shape[1] == 0
    )
