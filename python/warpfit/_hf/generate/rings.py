"""Gives a step its own KV cache, which borrows the caller's tokens and gives the new ones back."""

from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import cache_utils

from warpfit._core.errors import Declined
from warpfit._hf.generate import caches
from warpfit._hf.generate.caches import KeyValues, Layers, RecurrentStates
from warpfit._ops.decoding import Ring, Sight
from warpfit._ops.state_steps import Slots


class RingCache(cache_utils.Cache):  # type: ignore[misc,unused-ignore]
    """Keeps ring buffers while it has borrowed. Token i lies in slot i % their length.

    A graph has the addresses at which they were anchored, and reads how far they have moved since.
    """

    is_compileable = False

    def __init__(self, like: Layers) -> None:
        super().__init__(layers=[])
        self.length = self._borrowed = self.capacity = self.end = 0
        self.is_stepping = False
        first = next(iter(like.values()))[0]
        self.position = first.new_zeros(1, dtype=torch.int64)
        self.starts = first.new_zeros(len(first), dtype=torch.int64)
        self._windows = {i: x.window for i, x in like.items() if isinstance(x, KeyValues)}
        # Under autocast a layer's keys may be wider than its values. Its rings are alike.
        self._dtypes = {index: (x[0].dtype, x[1].dtype) for index, x in like.items()}
        self._buffers: dict[int, list[Tensor]] = {}
        self._anchors: Tensor | None = None
        self._moved = first.new_zeros(len(self._windows), 3, dtype=torch.int64)
        self.states: dict[int, list[Tensor]] = {}
        for index, held in like.items():
            if isinstance(held, RecurrentStates):
                self._add_states(index, held)

    def _add_states(self, index: int, like: RecurrentStates) -> None:
        """Adds two of each, which take turns, so that a step can be taken back."""
        self.states[index] = pairs = [x.new_empty(2, *x.shape) for x in like]
        conv, recurrent = ([Slots(pair, self.position)] for pair in pairs)
        layers: list[Any] = self.layers
        layers += [SimpleNamespace()] * (index - len(layers))
        layers.append(SimpleNamespace(conv_states=conv, recurrent_states=recurrent))

    @property
    def is_full(self) -> bool:
        return self.length >= self.end

    def borrow(self, cache: Any, layers: Layers, length: int, capacity: int) -> None:
        """Takes in the cache's tokens, and empties `layers` so that few are ever held twice."""
        self.length = self._borrowed = length
        rooms = (held.room for held in layers.values() if isinstance(held, KeyValues) and held.room)
        self.capacity, self.end = capacity, min([capacity, *rooms])
        self.position.fill_(length)
        for index in list(layers):
            if isinstance(held := layers.pop(index), RecurrentStates):
                for pair, state in zip(self.states[index], held, strict=True):
                    pair[length % 2] = state
                continue
            # One slot past the window, so that a step which is taken back has overwritten nothing.
            slots = capacity if held.window is None else min(capacity, held.window + 1)
            dtype = torch.promote_types(*self._dtypes[index])
            self._buffers[index] = [_ring_of(x.to(dtype), length, slots) for x in held[:2]]
            self._share(cache, index)
        if self._anchors is not None:
            self._moved.copy_(self._places() - self._anchors)

    def anchor(self) -> None:
        """Notes that a step is about to be given the buffers as they now lie."""
        self._anchors = self._places()
        self._moved.zero_()

    def _places(self) -> Tensor:
        places = [
            [*(ring.data_ptr() // ring.element_size() for ring in rings), rings[0].shape[2]]
            for rings in self._buffers.values()
        ]
        return torch.tensor(places, dtype=torch.int64, device="cpu").view(-1, 3)

    def _share(self, cache: Any, index: int) -> bool:
        """Has the layer hold views of the rings, if it can."""
        if can := caches.takes_views(cache, index) and len(set(self._dtypes[index])) == 1:
            layer = cache.layers[index]
            layer.keys, layer.values = (x[:, :, : self.length] for x in self._buffers[index])
        return can

    def give_back(self, cache: Any) -> None:
        """Adds the new tokens to the cache. Its sliding layers drop those that a ring has lost."""
        first, self._borrowed = self._borrowed, self.length
        if first < self.length:
            self._write_from(first, cache)
        self.release()

    def _write_from(self, first: int, cache: Any) -> None:
        places = torch.arange(first, self.length, device=self.position.device)
        for index in list(self._buffers):
            if not self._share(cache, index):
                new = [x[:, :, _slots(x, first, self.length)] for x in self._buffers.pop(index)]
                keys, values = map(Tensor.to, new, self._dtypes[index])
                caches.write(cache, index, KeyValues(keys, values, None), places)
        for index, pairs in self.states.items():
            states = RecurrentStates(*(x[self.length % 2] for x in pairs))
            caches.write(cache, index, states, places)

    def release(self) -> None:
        """Lets go of the buffers."""
        self._buffers.clear()

    def buffers(self, index: int) -> list[Tensor]:
        """Returns a layer's ring of keys and its ring of values."""
        return self._buffers[index]

    def sight(self, is_band: bool, window: int | None) -> Sight:
        """Returns what stands for a mask in the step."""
        if not is_band:
            raise Declined("its mask is not only causal or a window")
        each = zip(self._windows.items(), self._moved, strict=True)
        rings = {self.buffers(i)[0].data_ptr(): Ring(kept, moved) for (i, kept), moved in each}
        return Sight(self.position, self.starts, window, rings)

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


def _ring_of(tokens: Tensor, length: int, slots: int) -> Tensor:
    ring = tokens.new_empty(*tokens.shape[:2], slots, tokens.shape[3])
    ring[:, :, _slots(ring, length - tokens.shape[2], length)] = tokens
    return ring


def _slots(ring: Tensor, first: int, end: int) -> Tensor | slice:
    if end <= ring.shape[2]:
        return slice(first, end)
    return torch.arange(first, end, device=ring.device) % ring.shape[2]
