"""Replays a layer's calls without gradients as CUDA Graphs, one for each shape that recurs.

The graphs keep nothing between calls, so all layers and shapes share one pool.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from warpfit._compat import cuda
from warpfit._core import ledger
from warpfit._ops import contests
from warpfit._replay.core import Graph, Policy, Slot, StaticInputs
from warpfit._replay.layer_calls import Call, capture_lock, require_free_memory
from warpfit._replay.layer_memory import LayerMemory

# The calls before a layer's first capture, and before its others, each of which costs several.
_FIRST_WARM_UPS, _WARM_UPS, _BACKOFF = 2, 8, 4
_MOST_GRAPHS, _MOST_SHAPES = 32, 512


class _Forward:
    """Stands for a call's body on values like its own. They are copied in, and the result out."""

    def __init__(self, call: Call) -> None:
        values, device = call.values, call.hidden.device
        self._memory = memory = LayerMemory.of(device, trains=False)
        copied = [place for place, x in enumerate(values) if type(x) is Tensor]
        self._inputs = StaticInputs(values, copied, buffer_for=memory.buffer)
        own, kind = self._inputs.instead_of(values), device.type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        torch.clear_autocast_cache()  # A cast from outside the graph would never be renewed.
        with memory.lock, torch.autocast(*autocast, cache_enabled=False):
            with torch.inference_mode(False), torch.no_grad():  # A replay may come outside of it.
                self._graph = Graph(memory.scratch, lambda: call.body(*own))
                self._graph.outputs = cuda.unowned(self._graph.outputs)

    def __call__(self, call: Call) -> Tensor:
        with self._memory.lock:
            self._inputs.load(call.values)
            return self._graph.replay().clone()


class Inference(Policy):
    """Counts each signature's calls, in a row or not, and keeps graphs for those that recur."""

    def __init__(self, module: nn.Module) -> None:
        self._name = type(module).__name__
        super().__init__(f"CUDA Graphs for {self._name}")
        self._slots: dict[Hashable, Slot[_Forward]] = {}
        self._warm_ups, self._graphs = _FIRST_WARM_UPS, 0
        self._routes = contests.generation()

    def run_plainly(self, call: Call) -> Tensor:
        return call.run_plainly()

    def choose(self, call: Call) -> Callable[[Call], Tensor] | None:
        if not call.is_plain():
            return None
        if self._routes != contests.generation() or len(self._slots) > _MOST_SHAPES:
            self._slots, self._graphs, self._routes = {}, 0, contests.generation()
        signature = tuple(call.signature())
        slot = self._slots.get(signature) or self._slots.setdefault(signature, Slot())
        if slot.graph is not None:
            return slot.graph
        slot.warm_ups += 1
        is_due = slot.warm_ups >= self._warm_ups and self._graphs < _MOST_GRAPHS
        return (lambda _: self._run_and_capture(slot, call)) if is_due and not slot.obstacle else None

    def _run_and_capture(self, slot: Slot[_Forward], call: Call) -> Tensor:
        def make() -> _Forward:
            require_free_memory(call.hidden.device, 0)
            forward = _Forward(call)
            self._graphs, self._warm_ups = self._graphs + 1, _WARM_UPS
            ledger.replaced(self._name, "captured as CUDA Graphs").calls += 1
            return forward

        output, would_gain = call.run_and_judge()
        if not would_gain:
            slot.warm_ups = -_BACKOFF * _WARM_UPS
        elif capture_lock.acquire(blocking=False):
            try:
                self.capture(slot, make)
            finally:
                capture_lock.release()
        return output
