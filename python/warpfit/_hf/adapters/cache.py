"""Stands for Transformers' caches, of every class and however full."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from warpfit._ir import calls

if TYPE_CHECKING:
    from warpfit._trace.guards import Source
    from warpfit._trace.tracer import Tracer

# By these a linear-attention layer reaches its states. Older releases have only the first three.
_STATE_METHODS = (
    *("has_previous_state", "update_conv_state", "update_recurrent_state"),
    *("get_conv_state", "get_recurrent_state", "get_recurrent_states_to_keep"),
    *("is_recording_past", "increase_count"),
)


def adapt(tracer: "Tracer", cache: Any, source: "Source") -> Any:
    """Returns the proxy of a cache, which a layer may only update."""
    return _Cache(tracer, cache, source).proxy


def held_state(cache: Any, layer: int, kind: str, index: int) -> Any:
    """Reads one of a layer's states, in a program."""
    return getattr(cache.layers[layer], kind)[index]


class _Cache:
    """Has the methods of a cache's proxy. A layer may only pass its states on."""

    def __init__(self, tracer: "Tracer", cache: Any, source: "Source") -> None:
        self._tracer, self._cache, self._source = tracer, cache, source
        self._reason = f"it does more with {source.label} than update it"
        self._has_updated = False
        tracer.holding(self)
        attributes = {"update": self.update, "__class__": type(cache)}
        if callable(getattr(type(cache), "has_previous_state", None)):
            attributes |= {x: getattr(self, x) for x in _STATE_METHODS if hasattr(type(cache), x)}
            attributes["layers"] = self._each(self._layer)
        self.proxy = tracer.opaque(self._reason, **attributes)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        tracer, reason = self._tracer, "it reads cached tensors itself"
        step = tracer.call(calls.KV_UPDATE, self.proxy, keys, values, *args, **kwargs)
        # The results' length is unknown, which only an attention function can live with.
        return tuple(
            tracer.result(step, index, *tracer.describe(new), sealed=reason)
            for index, new in enumerate((keys, values))
        )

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
        self._require_no_past(layer_idx)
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
        return self._state_from(calls.UPDATE_STATE, self.proxy, *args, **kwargs)

    def get_conv_state(self, layer_idx: Any, state_idx: Any = 0) -> Any:
        has_one = self.has_previous_state(layer_idx, state_idx)
        return self._layer(layer_idx).conv_states[state_idx] if has_one else None

    def get_recurrent_state(self, layer_idx: Any, state_idx: Any = 0) -> Any:
        has_one = self.has_previous_state(layer_idx, state_idx)
        return self._layer(layer_idx).recurrent_states[state_idx] if has_one else None

    def get_recurrent_states_to_keep(self, layer_idx: Any) -> int:
        self._require_no_past(layer_idx)
        return 0

    def is_recording_past(self, layer_idx: Any) -> bool:
        layer, text = self._tracer.peek(layer_idx)
        records = bool(getattr(self._cache.layers[layer], "record_past", False))
        condition = f"getattr({self._source.variable}.layers[{text}], 'record_past', False)"
        return self._tracer.guards.outcome(condition, records)

    def increase_count(self, layer_idx: Any, state_idx: Any) -> None:
        self._tracer.call(calls.COUNT_TOKEN, self.proxy, layer_idx, state_idx)

    def _require_no_past(self, layer_idx: Any) -> None:
        if self.is_recording_past(layer_idx):
            self._tracer.refuse("its cache keeps every past input")

    def _layer(self, layer_idx: Any) -> Any:
        def states(kind: str) -> Any:
            read = calls.READ_STATE, held_state, self.proxy, layer_idx, kind
            return self._each(lambda index: self._state_from(*read, index))

        return self._tracer.opaque(
            self._reason,
            record_past=self.is_recording_past(layer_idx),
            conv_states=states("conv_states"),
            recurrent_states=states("recurrent_states"),
        )

    def _state_from(self, *call: Any, **keywords: Any) -> Any:
        step = self._tracer.call(*call, **keywords)
        return self._tracer.passable(self._tracer.opaque(self._reason), step)

    def _each(self, item: Callable[[Any], Any]) -> Any:
        return self._tracer.opaque(self._reason, __getitem__=item)
