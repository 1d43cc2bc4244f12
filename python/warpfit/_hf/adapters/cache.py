"""Stands for Transformers' KV caches, of every class and however full."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from warpfit._hf.adapters.linear_attention import States
from warpfit._ir.calls import COUNT_TOKEN, KV_UPDATE

if TYPE_CHECKING:
    from warpfit._trace.guards import Source
    from warpfit._trace.tracer import Tracer


def adapt(tracer: "Tracer", cache: Any, source: "Source") -> Any:
    """Returns the proxy of a cache, which a layer may only update."""

    def update(keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        step = tracer.call(KV_UPDATE, proxy, keys, values, *args, **kwargs)
        # The results' length is unknown, which only an attention function can live with.
        return tuple(
            tracer.result(
                step, index, *tracer.describe(new), sealed="it reads cached tensors itself"
            )
            for index, new in enumerate((keys, values))
        )

    reason = f"it does more with {source.label} than update it"
    states = States(tracer, cache, source)
    attributes = {"update": update, "__class__": type(cache), **states.attributes()}
    if "layers" in attributes:
        attributes = _accessors(tracer, states, attributes["layers"], type(cache)) | attributes
    proxy = states.proxy = tracer.opaque(reason, **attributes)
    return proxy


def _accessors(tracer: "Tracer", states: States, layers: Any, kind: type) -> dict[str, Any]:
    """Returns the methods by which a linear-attention layer reads its states in newer releases."""

    def get_conv_state(layer_idx: Any, state_idx: Any = 0) -> Any:
        has_one = states.has_previous_state(layer_idx, state_idx)
        return layers[layer_idx].conv_states[state_idx] if has_one else None

    def get_recurrent_state(layer_idx: Any, state_idx: Any = 0) -> Any:
        has_one = states.has_previous_state(layer_idx, state_idx)
        return layers[layer_idx].recurrent_states[state_idx] if has_one else None

    def is_recording_past(layer_idx: Any) -> Any:
        return layers[layer_idx].record_past

    def get_recurrent_states_to_keep(layer_idx: Any) -> int:
        if is_recording_past(layer_idx):
            tracer.refuse("its cache keeps every past input")
        return 0

    def increase_count(layer_idx: Any, state_idx: Any) -> None:
        tracer.call(COUNT_TOKEN, states.proxy, layer_idx, state_idx)

    readers = get_conv_state, get_recurrent_state, is_recording_past, get_recurrent_states_to_keep
    return {x.__name__: x for x in (*readers, increase_count) if hasattr(kind, x.__name__)}
