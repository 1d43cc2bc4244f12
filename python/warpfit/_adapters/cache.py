"""Transformers' KV caches, of every class and however full."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from warpfit._adapters.linear_attention import States

if TYPE_CHECKING:
    from warpfit._pipeline.guards import Source
    from warpfit._pipeline.trace import Tracer


def update_cache(cache: Any, *args: Any, **kwargs: Any) -> Any:
    return cache.update(*args, **kwargs)


def adapt(tracer: "Tracer", cache: Any, source: "Source") -> Any:
    def update(keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        step = tracer.call(store, "__call__", stand_in, keys, values, *args, **kwargs)
        # The results' length is unknown, which only an attention function can live with.
        return tuple(
            tracer.result(
                step, index, *tracer.describe(new), sealed="it reads cached tensors itself"
            )
            for index, new in enumerate((keys, values))
        )

    def store() -> None:
        """Stands for the program's `update_cache`."""

    tracer.passable(store, "update_cache")
    reason = f"it does more with {source.label} than update it"
    states = States(tracer, cache, source)
    attributes = {"update": update, "__class__": type(cache), **states.attributes()}
    stand_in = states.stand_in = tracer.opaque(reason, **attributes)
    return stand_in
