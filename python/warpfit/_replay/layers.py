"""Decides which calls of a layer are replayed as CUDA Graphs.

The copies into and out of a graph cost the GPU a little, so only a starved one is given graphs.

That starts at a layer's third call with the same shape. The graphs keep its activations between
steps, but checkpointed layers share one layer's memory.

A layer is not captured if free memory is under a quarter of the whole plus what the graphs keep. A
checkpointed one needs only a sixteenth, and room for itself. Nor is it captured if it has a KV
cache, or both checkpointing and dropout other than an adapter's; if its batch is sorted by padding
or packed; or off the default stream. Under reentrant checkpointing only the first pass is, as a
call without gradients.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._compat import checkpoints, cuda
from warpfit._core import ledger
from warpfit._ops import contests
from warpfit._replay.core import Policy, Slot
from warpfit._replay.inference import InferringLayer
from warpfit._replay.layer_calls import Call, Protect, capture_in_turn, require_free_memory
from warpfit._replay.layer_graphs import Body, CheckpointedGraphs, KeepingGraphs, LayerGraphs
from warpfit._replay.layer_memory import LayerMemory

# How often in a row a call must come before it is captured. Each vain try raises that.
_FIRST_STREAK, _BACKOFF = 2, 4

_layers: "weakref.WeakKeyDictionary[nn.Module, _Layer]" = weakref.WeakKeyDictionary()
_inferring: "weakref.WeakKeyDictionary[nn.Module, InferringLayer]" = weakref.WeakKeyDictionary()


def run(module: nn.Module, hidden: Tensor, body: Body, protect: Protect, *given: Any) -> Tensor:
    """Returns `body(*protect(given))`, which has no effects and reads no tensor but these."""
    if not torch.is_grad_enabled():
        policy = _inferring.get(module) or _inferring.setdefault(module, InferringLayer(module))
        result: Tensor = policy.run(Call(body, given, hidden, False, tuple))
        return result
    journal, place = checkpoints.journal(), (run, id(module))
    values: Sequence[Any] = given
    if journal is not None:  # Only here do graphs save the caller's tensors.
        values, protect = protect(values), tuple
        if journal.is_replay:
            graphs: CheckpointedGraphs | None = journal.recall(place)
            return body(*values) if graphs is None else graphs.recompute(values)
    layer = _layers.get(module) or _layers.setdefault(module, _Layer(type(module).__name__))
    output: Tensor = layer.run(call := Call(body, values, hidden, journal is not None, protect))
    if journal is not None:
        journal.note(place, call.graphs)
    return output


class _Layer(Policy):
    """Keeps graphs for one signature at a time, once that has come often enough in a row."""

    def __init__(self, name: str) -> None:
        super().__init__(f"CUDA Graphs for {name}")
        self.slot: Slot[LayerGraphs] = Slot()
        self._name, self._streak_wanted, self._was_captured = name, _FIRST_STREAK, False
        self._signature: list[object] = []
        self._routes = contests.generation()
        self._draws = False

    def run_plainly(self, call: Call) -> Tensor:
        return call.run_plainly()

    def choose(self, call: Call) -> Callable[[Call], Tensor] | None:
        slot = self.slot
        if (signature := call.signature()) != self._signature:
            self._streak_wanted *= _BACKOFF if self._was_captured else 1
            self._signature, self._was_captured = signature, False
            self._start_over(0)
        elif self._routes != contests.generation():  # New kernels must run once before a capture.
            self._start_over(min(slot.warm_ups, self._streak_wanted - 1))
        if (graphs := slot.graph) is not None and graphs.obstacle:
            self.give_up(slot, graphs.obstacle)
        if slot.obstacle or not call.is_plain():
            return None
        if slot.graph is None and slot.warm_ups >= self._streak_wanted:
            self._capture(call)
        if (graphs := slot.graph) is not None:
            return lambda _: self._replay(graphs, call)
        slot.warm_ups += 1
        return None if slot.obstacle or slot.warm_ups < self._streak_wanted else self._run_and_judge

    def _start_over(self, warm_ups: int) -> None:
        """Drops every graph in this one's pools, which only then give their memory back."""
        self.slot.warm_ups, self._routes = warm_ups, contests.generation()
        if (own := self.slot.graph) is not None:
            for layer in list(_layers.values()):
                if (graphs := layer.slot.graph) is not None and graphs.memory is own.memory:
                    layer.slot.graph = None

    def _replay(self, graphs: LayerGraphs, call: Call) -> Tensor:
        if (output := graphs.run(call.values)) is None:
            return self.run_plainly(call)
        call.graphs = graphs
        return output

    def _run_and_judge(self, call: Call) -> Tensor:
        generator = cuda.generator_of(call.hidden.device)
        state = generator.get_state()
        output, would_gain = call.run_and_judge()
        self._draws = not torch.equal(state, generator.get_state())
        # A checkpointed layer's backward graph would draw other masks.
        if not would_gain or (self._draws and call.is_checkpointed):
            self._streak_wanted *= _BACKOFF
        return output

    def _capture(self, call: Call) -> None:
        def make() -> LayerGraphs:
            device = call.hidden.device
            memory = LayerMemory.of(device, trains=True)
            shared = call.hidden if call.is_checkpointed else None
            require_free_memory(device, memory.kept_bytes, shared)
            before = torch.cuda.memory_allocated(device.index)
            kind = CheckpointedGraphs if call.is_checkpointed else KeepingGraphs
            graphs = kind(call.body, call.values, memory)
            graphs.generator = cuda.generator_of(device) if self._draws else None
            memory.kept_bytes += torch.cuda.memory_allocated(device.index) - before
            ledger.replaced(self._name, "captured as CUDA Graphs").calls += 1
            self._was_captured = True
            return graphs

        capture_in_turn(self, self.slot, make)
