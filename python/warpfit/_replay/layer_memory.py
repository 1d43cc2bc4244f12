"""Holds the memory that the CUDA Graphs of all layers on one device share."""

import functools
import threading
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from warpfit._compat.tensors import use_count
from warpfit._replay.recorder import Recorder

# All layers are captured on one stream, and so one at a time.
_stream_owner = functools.cache(Recorder)
_in_use: "weakref.WeakValueDictionary[Hashable, LayerMemory]" = weakref.WeakValueDictionary()


class LayerMemory:
    """Has two pools, which live as long as any graph in them. Replays take turns under `lock`.

    A graph in `scratch` leaves nothing behind that is not read at once. One in `activations` keeps
    what its backward pass reads, and later captures are given the rest of its memory.
    """

    def __init__(self, device: torch.device) -> None:
        stream = _stream_owner(device).stream
        self.scratch, self.activations = Recorder(device, stream), Recorder(device, stream)
        self.lock = threading.RLock()
        self.kept_bytes = 0
        # One for each graph in `activations`, in the order of their captures.
        self._leases: list[Tensor] = []
        self._buffers = weakref.WeakValueDictionary[Hashable, Tensor]()

    @staticmethod
    def of(device: torch.device, *, trains: bool) -> "LayerMemory":
        """Returns the memory for the device's next capture. Training's is freed on its own."""
        key = device, trains
        return _in_use.get(key) or _in_use.setdefault(key, LayerMemory(device))

    def buffer(self, name: Hashable, like: Tensor) -> Tensor:
        """Returns the one tensor of this name and layout, which serves only under `lock`."""
        key = name, like.shape, like.stride(), like.dtype
        if (found := self._buffers.get(key)) is None:
            found = self._buffers[key] = like.detach().clone()
        return found

    def new_lease(self) -> tuple[int, Tensor]:
        """Returns a graph's place, and what autograd saves while it needs the activations."""
        self._leases.append(torch.empty(0))
        return len(self._leases) - 1, self._leases[-1]

    def is_free_from(self, place: int) -> bool:
        """Tells whether the graph at this place would write over no activations in use."""
        return max(map(use_count, self._leases[place:])) == 1
