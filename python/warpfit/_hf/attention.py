"""Sends Transformers' SDPA attention to the kernel that suits its mask and its head width."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from warpfit._compat.eager import is_on
from warpfit._core import ledger, verify
from warpfit._hf import masks, model_classes, probes
from warpfit._ops import attention_plans, references
from warpfit._ops.attention import SUBJECT, causal_attention, packed_attention
from warpfit._ops.padded_attention import padded_attention
from warpfit._ops.padding import Padding


def install() -> None:
    model_classes.on_model_class(_on_model_class)
    attention_plans.install()


def _on_model_class(_: type[nn.Module]) -> None:
    is_routed()


@functools.cache
def is_routed() -> bool:
    """Patches Transformers' attention and masks, unless a probe finds that either has changed."""
    from transformers import AttentionInterface

    if not (probes.passes(SUBJECT, _probe) and masks.install()):
        return False
    AttentionInterface.register("sdpa", _routed(AttentionInterface()["sdpa"]))
    return True


def _probe(sample: probes.Sample) -> tuple[Any, Any]:
    from transformers import AttentionInterface

    stock, module = AttentionInterface()["sdpa"], nn.Module()
    vars(module).update(is_causal=True, num_key_value_groups=2)
    tensors = sample(1, 4, 5, 8), sample(1, 2, 5, 8), sample(1, 2, 5, 8)
    given = {None: None, 2: references.band((1, 1, 5, 5), 2, tensors[0].device)}
    return (
        [stock(module, *tensors, mask, 0.0, 0.7, None) for mask in given.values()],
        [(references.causal_attention(*tensors, 0.7, window), None) for window in given],
    )


def _routed(stock: Callable[..., Any]) -> Callable[..., Any]:
    # Stock ignores most keywords. Those that it names, such as a position bias, change the result.
    named = probes.keywords_read_by(stock)

    @verify.part("pure", SUBJECT)
    @functools.wraps(stock)
    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | masks.Interceptor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def as_stock() -> Any:
            tensors = query, key, value, attention_mask
            return stock(module, *tensors, dropout, scaling, is_causal, *args, **kwargs)

        def obstacle() -> str | None:
            if args or any(probes.is_set(kwargs[name]) for name in named & kwargs.keys()):
                return "it has an argument that only stock knows"
            if dropout:
                return "it has dropout"
            if query.shape[2] != key.shape[2]:
                return "it has more keys than queries"
            return None if _is_grouped(query, key, value) else "no kernel takes these shapes"

        if type(attention_mask) is masks.Interceptor:
            looks_back = _is_causal(module, is_causal)
            return attention_mask.attend(query, value, looks_back, obstacle()), None
        if not is_on():
            return as_stock()
        if isinstance(attention_mask, masks.BandMask) and attention_mask.is_intact:
            window, samples = attention_mask.window, attention_mask.samples
        elif attention_mask is None and _is_causal(module, is_causal):
            window, samples = None, None
        else:
            if attention_mask is not None:
                ledger.decline(SUBJECT, "its mask has padding or another pattern")
            return as_stock()

        if (reason := obstacle()) is not None:
            ledger.decline(SUBJECT, reason)
            return as_stock()
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        if samples is None:
            return causal_attention(query, key, value, scale, window), None
        if isinstance(samples, Padding):
            return padded_attention(query, key, value, scale, window, samples), None
        return packed_attention(query, key, value, scale, window, samples), None

    attend._warpfit = True  # type: ignore[attr-defined]
    return attend


def _is_causal(module: nn.Module, is_causal: bool | None) -> bool:
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def _is_grouped(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        query.dim() == key.dim() == value.dim() == 4
        and key.shape[:3] == value.shape[:3]
        and query.shape[0] == key.shape[0]
        and query.shape[1] % key.shape[1] == 0
    )
