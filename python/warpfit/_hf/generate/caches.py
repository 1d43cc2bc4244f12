"""Gives a step its own KV cache, which borrows the caller's tokens and gives the new ones back."""

import copy
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from transformers import cache_utils

from warpfit._core.errors import Declined
from warpfit._hf import names
from warpfit._ops.decoding import Sight
from warpfit._ops.state_steps import Slots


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


def _write(cache: Any, index: int, new: KeyValues | RecurrentStates, places: Tensor) -> None:
    """Adds the tokens at these places by the cache's own methods, which keep its counts."""
    if isinstance(new, RecurrentStates):
        inputs = functional.pad(new.conv, (len(places) - new.conv.shape[-1], 0))
        cache.update_conv_state(inputs, index)
        cache.update_recurrent_state(new.recurrent, index)
    else:
        cache.update(new.keys, new.values, index, {names.QUERY_PLACES: places})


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
        _write(twin, 0, new, torch.arange(length, length + 1, device=held[0].device))
        found, is_counted = _read(twin.layers[0], length + 1)[:2], True
        if isinstance(new, KeyValues):
            found = found[0][:, :, -1:], found[1][:, :, -1:]
            is_counted = int(twin.get_seq_length()) == length + 1
        is_known = is_counted and all(map(torch.equal, found, new[:2]))
    except (TypeError, AttributeError):
        is_known = False
    if not is_known:
        raise Declined(f"its cache's {type(layer).__name__} takes tokens in an unknown way")
    _probed.add(kind)


def layout(layers: Layers) -> list[Any]:
    """Returns all about the layers that the buffers depend on, other than their length."""

    def sizes(held: KeyValues | RecurrentStates) -> tuple[Any, ...]:
        if isinstance(held, RecurrentStates):
            return held.conv.shape, held.recurrent.shape
        return held.keys.shape[:2], held.keys.shape[3], held.values.shape[3], held.window

    return [(index, sizes(each), each[0].dtype, each[0].device) for index, each in layers.items()]


class RingCache(cache_utils.Cache):  # type: ignore[misc,unused-ignore]
    """Keeps ring buffers at fixed addresses. Token i lies in slot i % their length."""

    is_compileable = False

    def __init__(self, like: Layers, capacity: int) -> None:
        super().__init__(layers=[])
        self.capacity = self.end = capacity
        self._windows: dict[int, int | None] = {}
        self.length = self._borrowed = 0
        self.is_stepping = False
        first = next(iter(like.values()))[0]
        self.position = first.new_zeros(1, dtype=torch.int64)
        self._starts = first.new_zeros(len(first), dtype=torch.int64)
        self._buffers: dict[int, list[Tensor]] = {}
        self._states: dict[int, list[Tensor]] = {}
        for index, held in like.items():
            if isinstance(held, RecurrentStates):
                self._add_states(index, held)
                continue
            pair, window = held[:2], held.window
            # One slot past the window, so that a step which is taken back has overwritten nothing.
            slots = capacity if window is None else min(capacity, window + 1)
            self._buffers[index] = [x.new_empty(*x.shape[:2], slots, x.shape[3]) for x in pair]
            self._windows[self._buffers[index][0].data_ptr()] = window

    def _add_states(self, index: int, like: RecurrentStates) -> None:
        """Adds two of each, which take turns, so that a step can be taken back."""
        self._states[index] = pairs = [x.new_empty(2, *x.shape) for x in like]
        conv, recurrent = ([Slots(pair, self.position)] for pair in pairs)
        layers: list[Any] = self.layers
        layers += [SimpleNamespace()] * (index - len(layers))
        layers.append(SimpleNamespace(conv_states=conv, recurrent_states=recurrent))

    @property
    def is_full(self) -> bool:
        return self.length >= self.end

    def borrow(self, layers: Layers, length: int, starts: Tensor | int) -> None:
        """Copies in another cache's tokens. `starts` has each sequence's first real one."""
        self.length = self._borrowed = length
        rooms = (held.room for held in layers.values() if isinstance(held, KeyValues) and held.room)
        self.end = min([self.capacity, *rooms])
        self.position.fill_(length)
        self._starts[:] = starts
        for index, held in layers.items():
            if isinstance(held, RecurrentStates):
                for pair, state in zip(self._states[index], held, strict=True):
                    pair[length % 2] = state
                continue
            for ring, tokens in zip(self._buffers[index], held[:2], strict=True):
                ring[:, :, _slots(ring, length - tokens.shape[2], length)] = tokens

    def give_back(self, cache: Any) -> None:
        """Adds the new tokens to the cache. Its sliding layers drop those that a ring has lost."""
        first, self._borrowed = self._borrowed, self.length
        if first == self.length:
            return
        places = torch.arange(first, self.length, device=self.position.device)
        for index, rings in self._buffers.items():
            keys, values = (ring[:, :, _slots(ring, first, self.length)] for ring in rings)
            _write(cache, index, KeyValues(keys, values, None), places)
        for index, pairs in self._states.items():
            _write(cache, index, RecurrentStates(*(x[self.length % 2] for x in pairs)), places)

    def buffers(self, index: int) -> list[Tensor]:
        """Returns a layer's ring of keys and its ring of values."""
        return self._buffers[index]

    def sight(self, is_band: bool, window: int | None) -> Sight:
        """Returns what stands for a mask in the step."""
        if not is_band:
            raise Declined("its mask is not only causal or a window")
        return Sight(self.position, self._starts, window, self._windows)

    # What Transformers asks of a cache.

    def __bool__(self) -> bool:
        return True

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Returns a tensor within the step, since a graph would freeze a number."""
        return self.position[0] if self.is_stepping else self.length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return 1, 0

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return True

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise Declined("the model writes to its cache outside its layers")


def _slots(ring: Tensor, first: int, end: int) -> Tensor | slice:
    if end <= ring.shape[2]:
        return slice(first, end)
    return torch.arange(first, end, device=ring.device) % ring.shape[2]
