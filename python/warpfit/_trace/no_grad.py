"""Traces a function under `@torch.no_grad()` that only gives integers, as a router's choice does.

No gradient flows through integers, so a program may take its steps in any mode.
"""

from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from warpfit._compat import modes
from warpfit._compat.tensors import version

if TYPE_CHECKING:
    from warpfit._trace.tracer import Tracer


def looked_through(tracer: "Tracer", function: FunctionType, variable: str) -> Any:
    """Returns what traced code gets for such a decorator's wrapper, or None for any other."""
    if (inner := modes.under_no_grad(function)) is None:
        return None
    expression = f"import_module({modes.__name__!r}).under_no_grad({variable})"
    reason = f"{function.__name__} turns gradients off"
    traced: Callable[..., Any] = tracer.proxy_of(inner, expression, function.__name__)

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [each for each in (*args, *kwargs.values()) if issubclass(type(each), Tensor)]
        with tracer.blaming(reason):
            versions = [*map(version, given)]
            result = traced(*args, **kwargs)
            is_choice = issubclass(type(result), Tensor) and result.dtype is torch.int64
            if not is_choice or [*map(version, given)] != versions:
                tracer.refuse(reason)
        return result

    return call
