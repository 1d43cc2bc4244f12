"""A step's own KV cache, which borrows the tokens of the caller's and gives the new ones back."""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from transformers import cache_utils

from warpfit._core.errors import Declined
from warpfit._ops.decoding import Sight
from warpfit._ops.state_steps import Slots


class Held(NamedTuple):
    """A layer's last tokens, oldest first, and how many a token may see if that is limited."""

    keys: Tensor
    values: Tensor
    window: int | None
    room: int | None = None  # The most tokens that it can take.


class States(NamedTuple):
    """What a linear-attention layer has instead."""

    conv: Tensor
    recurrent: Tensor


def _states(layer: Any, _: int) -> States:
    held = [*layer.conv_states.values(), *layer.recurrent_states.values()]
    if len(held) != 2 or any(each is None for each in held) or held[1].dtype != torch.float32:
        raise Declined("a layer's states are not a convolution's and one in float32")
    return States(*held)


def _static(layer: Any, length: int, window: int | None = None) -> Held:
    room = layer.max_cache_len if window is None else None
    return Held(layer.keys[:, :, :length], layer.values[:, :, :length], window, room)


# An adapter for each kind of layer. A subclass is another kind, since it may store anything.
_ADAPTERS: dict[str, Callable[[Any, int], Held | States]] = {
    "DynamicLayer": lambda layer, _: Held(layer.keys, layer.values, None),
    "DynamicSlidingWindowLayer": lambda layer, _: Held(
        layer.keys, layer.values, layer.sliding_window
    ),
    "StaticLayer": _static,
    "StaticSlidingWindowLayer": lambda layer, length: _static(layer, length, layer.max_cache_len),
    "LinearAttentionLayer": _states,
}


Layers = dict[int, Held | States]

_probed: set[tuple[Any, ...]] = set()


def keyword(arguments: dict[str, Any]) -> str:
    """The name under which the cache is passed, which has changed before. Empty if none is."""
    return next((name for name, x in arguments.items() if isinstance(x, cache_utils.Cache)), "")


def contents(cache: Any) -> tuple[int, Layers]:
    """Its length, and what each layer holds. Those that read another layer's hold nothing."""
    if type(cache) not in (cache_utils.DynamicCache, cache_utils.StaticCache):
        raise Declined(f"its cache is a {type(cache).__name__}")
    if cache.offloading:
        raise Declined("its cache is offloaded")
    if any(callable(x) for each in (cache, *cache.layers) for x in _own_methods(each)):
        raise Declined("a method of its cache has been replaced")
    length, layers = int(cache.get_seq_length()), {}
    for index, layer in enumerate(cache.layers):
        kind = type(layer)
        if kind.__module__ == cache_utils.__name__ and kind.__name__ == "DummyLayer":
            continue
        if kind.__module__ != cache_utils.__name__ or kind.__name__ not in _ADAPTERS:
            raise Declined(f"its cache has a {kind.__name__}")
        if getattr(layer, "record_past", False):
            raise Declined("its cache keeps tokens past the window")
        if getattr(layer, "keys", ()) is None:
            continue
        layers[index] = held = _ADAPTERS[kind.__name__](layer, length)
        if isinstance(held, Held):
            _require_ordinary(held, length)
        _probe(cache, layer, held, length)
    if not layers:
        raise Declined("its cache stays empty, as with checkpointing before model.eval()")
    return length, layers


def _own_methods(owner: Any) -> list[Any]:
    return [each for name, each in vars(owner).items() if hasattr(type(owner), name)]


def _require_ordinary(held: Held, length: int) -> None:
    if held.window == 1:
        raise Declined("its cache has a window of one token")  # Stock then keeps them all.
    if held.room is not None and length >= held.room:
        raise Declined("its cache is full")
    if not min(length, (held.window or length + 1) - 1) <= held.keys.shape[2] <= length:
        raise Declined("the layers of its cache differ in length")


def _write(cache: Any, index: int, new: Held | States, places: Tensor) -> None:
    """Adds the tokens at these places by the cache's own methods, which keep its counts."""
    if isinstance(new, States):
        inputs = functional.pad(new.conv, (len(places) - new.conv.shape[-1], 0))
        cache.update_conv_state(inputs, index)
        cache.update_recurrent_state(new.recurrent, index)
    else:
        cache.update(new.keys, new.values, index, {"cache_position": places})


def _probe(cache: Any, layer: Any, held: Held | States, length: int) -> None:
    """Writes a token to a copy of the layer, and reads it back, once for each kind.

    Tokens that a cache would not take back at the end of a call could not be made again.
    """
    kind = type(cache), type(cache).update, type(layer), getattr(type(layer), "update", None)
    if kind in _probed:
        return
    twin = copy.copy(cache)
    twin.layers = [copy.deepcopy(layer)]
    new: Held | States
    if isinstance(held, States):
        new = States(held.conv.roll(-1, -1), torch.ones_like(held.recurrent))
    else:
        keys, values = (x[:, :, -1:] for x in (held.keys, held.values))
        new = Held(torch.ones_like(keys), torch.zeros_like(values), None)
    try:
        _write(twin, 0, new, torch.arange(length, length + 1, device=held[0].device))
        found = _ADAPTERS[type(layer).__name__](twin.layers[0], length + 1)
        if isinstance(found, Held):
            is_counted = int(twin.get_seq_length()) == length + 1
            pairs = (found.keys[:, :, -1:], new[0]), (found.values[:, :, -1:], new[1])
        else:
            is_counted, pairs = True, ((found.conv, new[0]), (found.recurrent, new[1]))
        is_known = is_counted and all(torch.equal(*pair) for pair in pairs)
    except (TypeError, AttributeError):
        is_known = False
    if not is_known:
        raise Declined(f"its cache's {type(layer).__name__} takes tokens in an unknown way")
    _probed.add(kind)


def layout(layers: Layers) -> list[Any]:
    def sizes(held: Held | States) -> tuple[Any, ...]:
        if isinstance(held, States):
            return held.conv.shape, held.recurrent.shape
        return held.keys.shape[:2], held.keys.shape[3], held.values.shape[3], held.window

    return [(index, sizes(each), each[0].dtype, each[0].device) for index, each in layers.items()]


class Rings(cache_utils.Cache):  # type: ignore[misc,unused-ignore]
    """Buffers at fixed addresses. Token i lies in slot i % their length, as the kernel wants."""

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
            if isinstance(held, States):
                self._add_states(index, held)
                continue
            pair, window = held[:2], held.window
            # One slot past the window, so that a step which is taken back has overwritten nothing.
            slots = capacity if window is None else min(capacity, window + 1)
            self._buffers[index] = [x.new_empty(*x.shape[:2], slots, x.shape[3]) for x in pair]
            self._windows[self._buffers[index][0].data_ptr()] = window

    def _add_states(self, index: int, like: States) -> None:
        """Two of each, which take turns, so that a step can be taken back."""
        self._states[index] = pairs = [x.new_empty(2, *x.shape) for x in like]
        conv, recurrent = ([Slots(pair, self.position)] for pair in pairs)
        layers: list[Any] = self.layers
        layers += [SimpleNamespace()] * (index - len(layers))
        layers.append(SimpleNamespace(conv_states=conv, recurrent_states=recurrent))

    @property
    def is_full(self) -> bool:
        return self.length >= self.end

    def borrow(self, layers: Layers, length: int, starts: Tensor | int) -> None:
        self.length = self._borrowed = length
        rooms = (held.room for held in layers.values() if isinstance(held, Held) and held.room)
        self.end = min([self.capacity, *rooms])
        self.position.fill_(length)
        self._starts[:] = starts
        for index, held in layers.items():
            if isinstance(held, States):
                for pair, state in zip(self._states[index], held, strict=True):
                    pair[length % 2] = state
                continue
            for ring, tokens in zip(self._buffers[index], held[:2], strict=True):
                ring[:, :, _slots(ring, length - tokens.shape[2], length)] = tokens

    def give_back(self, cache: Any) -> None:
        """Tokens that a ring has lost come back as others, and the sliding layer drops them."""
        first, self._borrowed = self._borrowed, self.length
        if first == self.length:
            return
        places = torch.arange(first, self.length, device=self.position.device)
        for index, rings in self._buffers.items():
            keys, values = (ring[:, :, _slots(ring, first, self.length)] for ring in rings)
            _write(cache, index, Held(keys, values, None), places)
        for index, pairs in self._states.items():
            _write(cache, index, States(*(x[self.length % 2] for x in pairs)), places)

    def buffers(self, index: int) -> list[Tensor]:
        return self._buffers[index]

    def sight(self, is_band: bool, window: int | None) -> Sight:
        if not is_band:
            raise Declined("its mask is not only causal or a window")
        return Sight(self.position, self._starts, window, self._windows)

    # What Transformers asks of a cache.

    def __bool__(self) -> bool:
        return True

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """A graph would freeze a number, so within the step it is a tensor."""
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
