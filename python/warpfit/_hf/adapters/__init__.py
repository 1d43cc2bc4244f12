"""Gives a trace proxies for what it cannot see into. The program calls the live object instead."""

from collections.abc import Callable
from typing import Any

from warpfit._hf import names
from warpfit._hf.adapters import attention, bitsandbytes, cache, experts, linear_attention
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


def _of_function(tracer: Any, function: Any, source: Any, traced: Any) -> Any:
    for adapt in attention.eager, experts.of_function:
        traced = adapt(tracer, function, source, traced)
    return traced


ADAPTERS = Adapters(
    {"transformers", "peft"},
    _find,
    {names.LAYER_INDEX},
    {names.QUERIES_MODULE},
    {names.KERNEL_CHOICE},
    _of_function,
)
