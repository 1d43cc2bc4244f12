"""Decides which calls of a layer are replayed as CUDA Graphs.

The copies into and out of a graph cost the GPU a little, so only a starved one is given graphs.
"""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._compat import checkpoints, cuda, modes
from warpfit._compat.capture import kernel_switches
from warpfit._compat.lazy_tensor import LazyTensor
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._core import ledger
from warpfit._core.errors import Declined
from warpfit._ops import contests
from warpfit._ops.quantized import Weight4Bit
from warpfit._replay.core import Policy, Slot
from warpfit._replay.layer_graphs import Body, CheckpointedGraphs, KeepingGraphs, LayerGraphs
from warpfit._replay.layer_memory import LayerMemory

# Tokens times weights. Past this a layer's GEMMs outlast the launches on any host. Frozen weights
# count for less: they have fewer GEMMs, and their adapters have many more launches.
_MOST_WORK, _FROZEN_SHARE = 1e11, 0.1
_EXPERTS_SHARE = 1 / 8  # A token meets about so much of a stack of weights.
# How often in a row a call must come before it is captured. Each vain try raises that.
_FIRST_STREAK, _BACKOFF = 2, 4
_LEAST_FREE_MEMORY = 0.25
_PURE_KINDS = Tensor, Weight4Bit, nn.Module, int

# Returns the values, with copies of those that the caller may go on to change in place.
Protect = Callable[[Sequence[Any]], Sequence[Any]]

_capturing = threading.Lock()
_layers: "weakref.WeakKeyDictionary[nn.Module, _Layer]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Call:
    body: Body
    values: Sequence[Any]
    hidden: Tensor
    is_checkpointed: bool
    protect: Protect
    graphs: LayerGraphs | None = None  # that have served it


def run(module: nn.Module, hidden: Tensor, body: Body, protect: Protect, *given: Any) -> Tensor:
    """Returns `body(*protect(given))`, which has no effects and reads no tensor but these."""
    journal, place = checkpoints.journal(), (run, id(module))
    values: Sequence[Any] = given
    if journal is not None:  # Only here do graphs save the caller's tensors.
        values, protect = protect(values), tuple
        if journal.is_replay:
            graphs: CheckpointedGraphs | None = journal.recall(place)
            return body(*values) if graphs is None else graphs.recompute(values)
    layer = _layers.get(module) or _layers.setdefault(module, _Layer(type(module).__name__))
    output: Tensor = layer.run(call := _Call(body, values, hidden, journal is not None, protect))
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

    def run_plainly(self, call: _Call) -> Tensor:
        return call.body(*call.protect(call.values))

    def choose(self, call: _Call) -> Callable[[_Call], Tensor] | None:
        slot = self.slot
        if (signature := _signature(call)) != self._signature:
            self._streak_wanted *= _BACKOFF if self._was_captured else 1
            self._signature, self._was_captured = signature, False
            self._start_over(0)
        elif self._routes != contests.generation():  # New kernels must run once before a capture.
            self._start_over(min(slot.warm_ups, self._streak_wanted - 1))
        if (graphs := slot.graph) is not None and graphs.obstacle:
            self.give_up(slot, graphs.obstacle)
        if slot.obstacle or not _is_plain_step(call):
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

    def _replay(self, graphs: LayerGraphs, call: _Call) -> Tensor:
        if (output := graphs.run(call.values)) is None:
            return self.run_plainly(call)
        call.graphs = graphs
        return output

    def _run_and_judge(self, call: _Call) -> Tensor:
        """Backs off unless the GPU has reached the layer's start when the host is at its end."""
        start = torch.cuda.current_stream(call.hidden.device).record_event()
        output = self.run_plainly(call)
        if not (start.query() and _is_suitable(call.values, call.hidden)):
            self._streak_wanted *= _BACKOFF
        return output

    def _capture(self, call: _Call) -> None:
        def make() -> LayerGraphs:
            device = call.hidden.device
            memory, (free, total) = LayerMemory.of(device), torch.cuda.mem_get_info(device)
            # Between steps, stock would have the activations' memory for other work.
            if free < _LEAST_FREE_MEMORY * total + memory.kept_bytes:
                raise Declined("the GPU's memory is too full")
            before = torch.cuda.memory_allocated(device.index)
            kind = CheckpointedGraphs if call.is_checkpointed else KeepingGraphs
            graphs = kind(call.body, call.values, memory)
            memory.kept_bytes += torch.cuda.memory_allocated(device.index) - before
            ledger.replaced(self._name, "captured as CUDA Graphs").calls += 1
            self._was_captured = True
            return graphs

        if _capturing.acquire(blocking=False):
            try:
                self.capture(self.slot, make)
            finally:
                _capturing.release()


def _signature(call: _Call) -> list[object]:
    """Returns what a graph fixes beyond the program's own guards."""
    signature: list[object] = [call.body, call.is_checkpointed, kernel_switches()]
    for x in call.values:
        if (kind := type(x)) is nn.Parameter:
            signature += x.data_ptr(), x.requires_grad
        elif kind is Tensor:
            signature += x.shape, x.dtype, x.requires_grad
        elif kind is Weight4Bit:
            signature.append(x.signature())
        elif isinstance(x, LazyTensor):
            signature.append(x.description() or object())
        else:
            signature.append(x if kind is int else id(x))
    return signature


def _is_plain_step(call: _Call) -> bool:
    """Tells whether the call is neither offloaded, recomputed nor off the default stream."""
    return (
        (call.is_checkpointed or modes.saved_tensors_hooks(True) is None)
        and not modes.is_in_backward()
        and cuda.current_stream(call.hidden.device.index) == 0
    )


def _is_suitable(values: Sequence[Any], hidden: Tensor) -> bool:
    # A mask that only chooses kernels is no input of a graph.
    values = [x for x in values if not (isinstance(x, LazyTensor) and x.description())]
    tensors = [x for x in values if isinstance(x, Tensor)]
    copied = sum(x.numel() for x in tensors if type(x) is Tensor)
    weights = sum(
        x.numel()
        * (1 if getattr(x, "requires_grad", False) else _FROZEN_SHARE)
        * (_EXPERTS_SHARE if len(x.shape) == 3 else 1)
        for x in values
        if type(x) in (nn.Parameter, Weight4Bit)
    )
    return (
        type(hidden) is Tensor
        and all(type(x) in PLAIN_TYPES and x.device == hidden.device for x in tensors)
        # Of the live objects that a program may call, only our own attention has no effects.
        and all(isinstance(x, _PURE_KINDS) or hasattr(x, "_warpfit") for x in values)
        and any(x.requires_grad for x in tensors)
        and copied <= 4 * hidden.numel()
        and hidden.shape[:-1].numel() * weights <= _MOST_WORK
    )
