"""Reads and writes Transformers' caches, of the kinds from which a step can borrow."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import cache_utils

from warpfit._core.errors import Declined
from warpfit._hf import names


class KeyValues(NamedTuple):
    """Holds a layer's last tokens, oldest first, and how many a token may see, if not all."""

    keys: Tensor
    values: Tensor
    window: int | None
    room: int | None = None  # The most tokens that it can take.


class RecurrentStates(NamedTuple):
    """Holds what a linear-attention layer has instead."""

    conv: Tensor
    recurrent: Tensor


Layers = dict[int, KeyValues | RecurrentStates]

_probed: set[tuple[Any, ...]] = set()
_bare: set[type] = set()  # The layers of which a new token changes the keys and values alone.


def keyword(arguments: dict[str, Any]) -> str:
    """Returns the name under which a cache is passed, which varies, or an empty one."""
    return next((name for name, x in arguments.items() if isinstance(x, cache_utils.Cache)), "")


def contents(cache: Any) -> tuple[int, Layers]:
    """Returns its length, and what each layer holds. One that reads another's holds nothing."""
    if type(cache) not in (cache_utils.DynamicCache, cache_utils.StaticCache):
        raise Declined(f"its cache is a {type(cache).__name__}")
    if cache.offloading:
        raise Declined("its cache is offloaded")
    if any(callable(x) for each in (cache, *cache.layers) for x in _own_methods(each)):
        raise Declined("a method of its cache has been replaced")
    length, layers = int(cache.get_seq_length()), {}
    for index, layer in enumerate(cache.layers):
        # A subclass is another kind, since it may store anything.
        kind = type(layer).__name__ if type(layer).__module__ == cache_utils.__name__ else None
        if kind == names.EMPTY_LAYER:
            continue
        if kind != names.RECURRENT_LAYER and kind not in names.KEY_VALUE_LAYERS:
            raise Declined(f"its cache has a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise Declined("its cache keeps tokens past the window")
        if getattr(layer, "keys", ()) is None:
            continue
        layers[index] = held = _read(layer, length)
        if isinstance(held, KeyValues):
            _require_ordinary(held, length)
        _probe(cache, layer, held, length)
    if not layers:
        raise Declined("its cache stays empty, as with checkpointing before model.eval()")
    return length, layers


def bytes_in(cache: Any) -> int:
    """Returns the size of the keys and values in a cache of any kind."""
    layers = getattr(cache, "layers", ())
    held = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
    return sum(each.nbytes for each in held if isinstance(each, Tensor))


def _read(layer: Any, length: int) -> KeyValues | RecurrentStates:
    if (attributes := names.KEY_VALUE_LAYERS.get(type(layer).__name__)) is not None:
        size, window = (None if name is None else getattr(layer, name) for name in attributes)
        keys, values = (x if size is None else x[:, :, :length] for x in (layer.keys, layer.values))
        return KeyValues(keys, values, window, size if window is None else None)
    held = [*layer.conv_states.values(), *layer.recurrent_states.values()]
    if len(held) != 2 or any(each is None for each in held) or held[1].dtype != torch.float32:
        raise Declined("a layer's states are not a convolution's and one in float32")
    return RecurrentStates(*held)


def _own_methods(owner: Any) -> list[Any]:
    return [each for name, each in vars(owner).items() if hasattr(type(owner), name)]


def _require_ordinary(held: KeyValues, length: int) -> None:
    if held.window == 1:
        raise Declined("its cache has a window of one token")  # Stock then keeps them all.
    if held.room is not None and length >= held.room:
        raise Declined("its cache is full")
    if not min(length, (held.window or length + 1) - 1) <= held.keys.shape[2] <= length:
        raise Declined("the layers of its cache differ in length")


def write(cache: Any, index: int, new: KeyValues | RecurrentStates, places: Tensor) -> None:
    """Adds the tokens at these places by the cache's own methods, which keep its counts."""
    if isinstance(new, RecurrentStates):
        inputs = functional.pad(new.conv, (len(places) - new.conv.shape[-1], 0))
        cache.update_conv_state(inputs, index)
        cache.update_recurrent_state(new.recurrent, index)
    else:
        cache.update(new.keys, new.values, index, {names.QUERY_PLACES: places})


def takes_views(cache: Any, index: int) -> bool:
    """Tells whether the layer is no more than its keys and values, which may so be any tensors."""
    return type(cache.layers[index]) in _bare


def compact(cache: Any) -> None:
    """Gives each layer that holds views memory of its own, without the room for further tokens."""
    for index, layer in enumerate(cache.layers):
        if takes_views(cache, index) and layer.keys is not None:
            layer.keys = layer.keys.clone(memory_format=torch.contiguous_format)
            layer.values = layer.values.clone(memory_format=torch.contiguous_format)


def _probe(cache: Any, layer: Any, held: KeyValues | RecurrentStates, length: int) -> None:
    """Writes a token to a copy of the layer, and reads it back, once for each kind.

    Tokens that a cache would not take back at the end of a call could not be made again.
    """
    kind = type(cache), type(cache).update, type(layer), getattr(type(layer), "update", None)
    if kind in _probed:
        return
    twin = copy.copy(cache)
    twin.layers = [copy.deepcopy(layer)]
    new: KeyValues | RecurrentStates
    if isinstance(held, RecurrentStates):
        new = RecurrentStates(held.conv.roll(-1, -1), torch.ones_like(held.recurrent))
    else:
        keys, values = (x[:, :, -1:] for x in held[:2])
        new = KeyValues(torch.ones_like(keys), torch.zeros_like(values), None)
    try:
        write(twin, 0, new, torch.arange(length, length + 1, device=held[0].device))
        found, is_counted = _read(twin.layers[0], length + 1)[:2], True
        if isinstance(new, KeyValues):
            found = found[0][:, :, -1:], found[1][:, :, -1:]
            is_counted = int(twin.get_seq_length()) == length + 1
        is_known = is_counted and all(map(torch.equal, found, new[:2]))
    except (TypeError, AttributeError):
        is_known = False
    if not is_known:
        raise Declined(f"its cache's {type(layer).__name__} takes tokens in an unknown way")
    if type(layer).__name__ == names.GROWING_LAYER:
        before, after = (vars(x) | {"keys": 0, "values": 0} for x in (layer, twin.layers[0]))
        has_tensors = any(isinstance(x, Tensor) for x in after.values())
        (_bare.add if not has_tensors and before == after else _bare.discard)(type(layer))
    _probed.add(kind)


def layout(layers: Layers) -> list[Any]:
    """Returns all about the layers that the buffers depend on, other than their length."""

    def sizes(held: KeyValues | RecurrentStates) -> tuple[Any, ...]:
        if isinstance(held, RecurrentStates):
            return held.conv.shape, held.recurrent.shape
        return held.keys.shape[:2], held.keys.shape[3], held.values.shape[3], held.window

    return [(i, sizes(x), x[0].dtype, x[1].dtype, x[0].device) for i, x in layers.items()]
