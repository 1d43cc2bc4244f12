"""Stand-ins for what a trace cannot see into. The program calls the live object instead."""

import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from warpfit._hf.adapters import attention, cache, linear_attention

if TYPE_CHECKING:
    from warpfit._trace.guards import Source
    from warpfit._trace.tracer import Tracer

Adapter = Callable[["Tracer", Any, "Source"], Any]

# A layer's place in the cache. While it is only passed on, all layers can share one trace.
PASSED_ATTRIBUTES = frozenset({"layer_idx"})

# Its cached functions say which packages are installed. A guard asks them again.
HOME_OF_QUESTIONS = "transformers.utils.import_utils"
# Context variables that only choose among functions which the trace then follows.
ROUTING_VARIABLES = frozenset({"_ACTIVE_KERNEL_FUNCS"})

_HOME_OF_EXPERTS = "transformers.integrations.moe"

# By name, so that Transformers need not be imported.
_ADAPTERS: dict[str, Adapter] = {
    "transformers.cache_utils.Cache": cache.adapt,
    "transformers.modeling_utils.AttentionInterface": attention.Functions,
    "warpfit._hf.linear_attention.Convolution": linear_attention.convolution,
    "warpfit._hf.linear_attention.ConvolutionStep": linear_attention.convolution,
    "warpfit._hf.linear_attention.DeltaRule": linear_attention.delta_rule,
}


def find(cls: type) -> Adapter | None:
    names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    return next((_ADAPTERS[name] for name in names if name in _ADAPTERS), None)


def is_among_experts(error: Exception | None) -> bool:
    """Whether the error arose, or else the caller runs, inside any of Transformers' experts."""
    frames = traceback.walk_tb(error.__traceback__) if error else traceback.walk_stack(None)
    return any(frame.f_globals.get("__name__") == _HOME_OF_EXPERTS for frame, _ in frames)
