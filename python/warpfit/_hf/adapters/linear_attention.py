"""Stands for the functions by which a linear-attention layer mixes tokens."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from warpfit._hf import names
from warpfit._ir import calls

if TYPE_CHECKING:
    from warpfit._trace.guards import Source
    from warpfit._trace.tracer import Tracer


def convolution(tracer: "Tracer", live: Any, _: "Source") -> Callable[..., Tensor]:
    """Returns its proxy. The transposes are traced, so that they cancel the model's own."""
    is_step = hasattr(live, "advance")
    kind = calls.CONVOLUTION_STEP if is_step else calls.CONVOLUTION
    parameters = (names.CONVOLUTION_STEP if is_step else names.CONVOLUTION)[1:]

    def convolve(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = hidden_states.transpose(1, 2)
        args += tuple(kwargs.pop(name, None) for name in parameters[len(args) :])
        step = tracer.call(kind, convolve, x, *args, **kwargs)
        step.meta["activated"] = names.ACTIVATED.get(args[-1])
        return tracer.result(step, None, *tracer.describe(x)).transpose(1, 2)

    return convolve


def delta_rule(tracer: "Tracer", *_: Any) -> Callable[..., Any]:
    """Returns the proxy of the recurrence."""

    def mix(
        query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        step = tracer.call(calls.DELTA_RULE, mix, query, key, value, g, beta, **kwargs)
        keeps_state, normalises = (
            bool(kwargs.get(x)) for x in (names.KEEPS_STATE, names.NORMALISES)
        )
        step.meta |= {
            "initial": names.INITIAL_STATE,
            "keeps_state": keeps_state,
            "normalises": normalises,
        }
        output = tracer.result(step, 0, value.shape, query.dtype, query.device)
        if not keeps_state:
            return output, None
        shape = value.shape[0], value.shape[2], key.shape[3], value.shape[3]
        reason = "it reads its recurrent state itself"
        return output, tracer.result(step, 1, shape, torch.float32, query.device, sealed=reason)

    return mix
