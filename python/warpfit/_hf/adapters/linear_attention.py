"""Stands for the functions by which a linear-attention layer mixes tokens, and for its states."""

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


def held_state(cache: Any, layer: int, kind: str, index: int) -> Any:
    """Reads one of a layer's states, in a program."""
    return getattr(cache.layers[layer], kind)[index]


class States:
    """Holds what a cache's proxy has for these layers. A layer may only pass its states on."""

    def __init__(self, tracer: "Tracer", cache: Any, source: "Source") -> None:
        self._tracer, self._cache, self._source = tracer, cache, source
        self._reason = f"it does more with {source.label} than update it"
        self._has_updated = False
        self.proxy: Any = None
        tracer.holding(self)

    def attributes(self) -> dict[str, Any]:
        if not callable(getattr(type(self._cache), "has_previous_state", None)):
            return {}
        methods = self.has_previous_state, self.update_conv_state, self.update_recurrent_state
        return {method.__name__: method for method in methods} | {"layers": self._each(self._layer)}

    def has_previous_state(self, layer_idx: Any = None, state_idx: Any = None) -> bool:
        if self._has_updated:  # A guard would give the answer from before the layer.
            self._tracer.refuse(self._reason)
        (layer, layer_text), (state, state_text) = map(self._tracer.peek, (layer_idx, state_idx))
        condition = f"{self._source.variable}.has_previous_state({layer_text}, {state_text})"
        return self._tracer.guards.outcome(condition, self._cache.has_previous_state(layer, state))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: Any, state_idx: Any = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """It returns the new tokens after the old ones, or after zeros that fill up the state."""
        if self._records_past(layer_idx):
            self._tracer.refuse("its cache keeps every past input")
        (*leading, length), dtype, device = self._tracer.describe(inputs)
        if self.has_previous_state(layer_idx, state_idx):
            length += conv_kernel_size
        elif length < conv_kernel_size:
            length = conv_kernel_size
        self._has_updated = True
        arguments = calls.UPDATE_CONV_STATE, self.proxy, inputs, layer_idx, state_idx
        step = self._tracer.call(*arguments, conv_kernel_size=conv_kernel_size)
        return self._tracer.result(step, None, (*leading, length), dtype, device)

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        step = self._tracer.call(calls.UPDATE_STATE, self.proxy, *args, **kwargs)
        return self._tracer.passable(self._tracer.opaque(self._reason), step)

    def _records_past(self, layer_idx: Any) -> bool:
        layer, text = self._tracer.peek(layer_idx)
        records = bool(getattr(self._cache.layers[layer], "record_past", False))
        condition = f"getattr({self._source.variable}.layers[{text}], 'record_past', False)"
        return self._tracer.guards.outcome(condition, records)

    def _layer(self, layer_idx: Any) -> Any:
        tracer = self._tracer

        def states(kind: str) -> Any:
            def state(index: Any) -> Any:
                step = tracer.call(calls.READ_STATE, held_state, self.proxy, layer_idx, kind, index)
                return tracer.passable(tracer.opaque(self._reason), step)

            return self._each(state)

        return tracer.opaque(
            self._reason,
            record_past=self._records_past(layer_idx),
            conv_states=states("conv_states"),
            recurrent_states=states("recurrent_states"),
        )

    def _each(self, item: Callable[[Any], Any]) -> Any:
        return self._tracer.opaque(self._reason, __getitem__=item)
