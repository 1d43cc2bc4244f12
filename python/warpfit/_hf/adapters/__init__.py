"""Gives a trace proxies for what it cannot see into. The program calls the live object instead."""

import traceback
from collections.abc import Callable
from typing import Any

from warpfit._hf import names
from warpfit._hf.adapters import attention, bitsandbytes, cache, linear_attention
from warpfit._trace.adapters import Adapters

# By name, so that Transformers need not be imported.
_ADAPTERS: dict[str, Callable[..., Any]] = {
    names.CACHE_CLASS: cache.adapt,
    names.ATTENTION_CLASS: attention.Functions,
    names.LINEAR_4BIT_CLASS: bitsandbytes.adapt,
    "warpfit._hf.linear_attention.Convolution": linear_attention.convolution,
    "warpfit._hf.linear_attention.ConvolutionStep": linear_attention.convolution,
    "warpfit._hf.linear_attention.DeltaRule": linear_attention.delta_rule,
}


def _find(cls: type) -> Callable[..., Any] | None:
    bases = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    return next((_ADAPTERS[name] for name in bases if name in _ADAPTERS), None)


def _explain(reason: str, error: Exception | None) -> str:
    """Among experts, the cause alone would name a detail deep inside them."""
    frames = traceback.walk_tb(error.__traceback__) if error else traceback.walk_stack(None)
    is_in_experts = any(
        frame.f_globals.get("__name__") == names.EXPERTS_MODULE for frame, _ in frames
    )
    return f"its experts cannot be traced ({reason})" if is_in_experts else reason


ADAPTERS = Adapters(
    _find, {names.LAYER_INDEX}, {names.QUERIES_MODULE}, {names.KERNEL_CHOICE}, _explain
)
