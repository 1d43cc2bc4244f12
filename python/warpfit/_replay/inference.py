"""Replays calls without gradients as CUDA Graphs, one for each shape that recurs.

The graphs keep nothing between calls, so all layers, models and shapes share one pool.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from warpfit._compat import cuda
from warpfit._compat.pytree import tree_map_only
from warpfit._core import ledger
from warpfit._ops import contests
from warpfit._replay.core import Graph, Policy, Slot, StaticInputs
from warpfit._replay.layer_calls import Call, capture_in_turn, require_free_memory
from warpfit._replay.layer_memory import LayerMemory

# The calls before a first capture, and before the others, each of which costs several.
_FIRST_WARM_UPS, _WARM_UPS, _BACKOFF = 2, 8, 4
_MOST_GRAPHS, _MOST_SHAPES = 32, 512

# Whether the call is a part of one that may yet get a graph, and so needs none of its own.
is_within_candidate = ContextVar("warpfit_within_candidate", default=False)


class Forward:
    """Stands for `body` on values like these. Tensors are copied in, and the results out."""

    def __init__(
        self, body: Callable[..., Any], values: Sequence[Any], device: torch.device
    ) -> None:
        require_free_memory(device, 0)
        self._memory = memory = LayerMemory.of(device, trains=False)
        copied = [place for place, x in enumerate(values) if type(x) is Tensor]
        self._inputs = StaticInputs(values, copied, buffer_for=memory.buffer)
        own, kind = self._inputs.instead_of(values), device.type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        torch.clear_autocast_cache()  # A cast from outside the graph would never be renewed.
        with (
            memory.lock,
            torch.autocast(*autocast, cache_enabled=False),
            torch.inference_mode(False),  # A replay may come outside of it.
            torch.no_grad(),
        ):
            self._graph = Graph(memory.scratch, lambda: body(*own))
            self._graph.outputs = tree_map_only(Tensor, cuda.unowned, self._graph.outputs)

    def __call__(self, values: Sequence[Any]) -> Any:
        with self._memory.lock:
            self._inputs.load(values)
            results = self._graph.replay()
            is_one = type(results) is Tensor
            return results.clone() if is_one else tree_map_only(Tensor, Tensor.clone, results)


class Recurring(Policy):
    """Counts each signature's calls, in a row or not, and keeps graphs for those that recur.

    A call has the `values` that its graph takes.
    """

    def __init__(self, owner: object) -> None:
        self._name = type(owner).__name__
        super().__init__(f"CUDA Graphs for {self._name}")
        self._warm_ups = _FIRST_WARM_UPS
        self.forget()

    @abstractmethod
    def judge(self, call: Any) -> tuple[Any, bool | None]:
        """Runs the call. Also tells whether to capture it, or that the next one will show."""

    @abstractmethod
    def forward_of(self, call: Any) -> Forward:
        """Captures the call."""

    def forget(self) -> None:
        """Drops all graphs."""
        self._slots: dict[Hashable, Slot[Forward]] = {}
        self._graphs, self._routes = 0, contests.generation()

    def slot_of(self, signature: Hashable) -> Slot[Forward]:
        """Returns what is known of such calls."""
        if self._routes != contests.generation() or len(self._slots) > _MOST_SHAPES:
            self.forget()
        return self._slots.get(signature) or self._slots.setdefault(signature, Slot())

    def way_for(self, slot: Slot[Forward]) -> Callable[[Any], Any] | None:
        """Is `choose`, once the call's slot has been found."""
        if (graph := slot.graph) is not None:
            return lambda call: graph(call.values)
        slot.warm_ups += 1
        if slot.obstacle or slot.warm_ups < self._warm_ups or self._graphs == _MOST_GRAPHS:
            return None
        return lambda call: self._run_and_capture(slot, call)

    def _run_and_capture(self, slot: Slot[Forward], call: Any) -> Any:
        output, would_gain = self.judge(call)
        if would_gain is False:
            slot.warm_ups = -_BACKOFF * _WARM_UPS
        elif would_gain:
            capture_in_turn(self, slot, lambda: self.forward_of(call))
        if slot.graph is not None:
            self._graphs, self._warm_ups = self._graphs + 1, _WARM_UPS
            ledger.replaced(self._name, "captured as CUDA Graphs").calls += 1
        return output


class InferringLayer(Recurring):
    """Replays a layer's program."""

    def run_plainly(self, call: Call) -> Tensor:
        return call.run_plainly()

    def choose(self, call: Call) -> Callable[[Call], Tensor] | None:
        if is_within_candidate.get() or not call.is_plain():
            return None
        return self.way_for(self.slot_of(tuple(call.signature())))

    def judge(self, call: Call) -> tuple[Tensor, bool]:
        return call.run_and_judge()

    def forward_of(self, call: Call) -> Forward:
        return Forward(call.body, call.values, call.hidden.device)
