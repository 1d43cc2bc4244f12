"""Replays a layer's forward and backward pass as two CUDA Graphs, if the GPU waits for the host.

Nothing that the caller can hold lies in a graph's memory: inputs are copied in, and the output and
the gradients are copied out. That costs the GPU a little, so only a starved one is given graphs.
The projections' gradients are too large to copy, so their products are launched after the graph.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._compat import cuda, modes
from warpfit._compat.capture import capturing, kernel_switches
from warpfit._compat.tensors import PLAIN_TYPES, use_count
from warpfit._core import ledger
from warpfit._core.errors import Declined
from warpfit._ops.gemm import outer_sum, postpone
from warpfit._ops.quantized import Weight4Bit
from warpfit._ops.routing import suit_kernels
from warpfit._replay.core import Graph, Policy, Slot, StaticInputs
from warpfit._replay.recorder import Recorder

Body = Callable[..., Tensor]
_Call = tuple[Body, Sequence[Any], Tensor]  # The last is the hidden states.

# Tokens times parameters. Past this a layer's GEMMs outlast the launches on any host.
_MOST_WORK = 1e11
# How often in a row a call must come before it is captured. Each vain try raises that.
_FIRST_STREAK, _BACKOFF = 2, 4
_LEAST_FREE_MEMORY = 0.25
_PURE_KINDS = Tensor, Weight4Bit, nn.Module, int

# All layers are captured on one stream, and so one at a time.
_stream_owner = functools.cache(Recorder)
_stream_lock = threading.Lock()
# A backward graph leaves nothing behind that is not read at once, so they can share memory.
_backward_recorders: "weakref.WeakValueDictionary[torch.device, Recorder]" = (
    weakref.WeakValueDictionary()
)
# Each graph's own memory would keep a layer's 4-bit weights expanded for good.
_rooms: "weakref.WeakValueDictionary[tuple[torch.device, int], Tensor]" = (
    weakref.WeakValueDictionary()
)
_layers: "weakref.WeakKeyDictionary[nn.Module, _Layer]" = weakref.WeakKeyDictionary()


def run(module: nn.Module, hidden: Tensor, body: Body, *values: Any) -> Tensor:
    """Returns `body(*values)`, which has no effects and reads no tensor but these."""
    layer = _layers.get(module) or _layers.setdefault(module, _Layer(type(module).__name__))
    output: Tensor = layer.run((body, values, hidden))
    return output


class _Layer(Policy):
    """Keeps graphs for one signature at a time, once that has come often enough in a row."""

    def __init__(self, name: str) -> None:
        super().__init__(f"CUDA Graphs for {name}")
        self.slot: Slot[_Graphs] = Slot()
        self._name, self._streak_wanted = name, _FIRST_STREAK
        self._signature: list[object] = []

    def run_plainly(self, call: _Call) -> Tensor:
        return call[0](*call[1])

    def choose(self, call: _Call) -> Callable[[_Call], Tensor] | None:
        slot, (body, values, hidden) = self.slot, call
        if (signature := _signature(body, values)) != self._signature:
            if slot.graph is not None:
                self._streak_wanted *= _BACKOFF
            self._signature, slot.warm_ups, slot.graph = signature, 0, None
        if slot.graph is not None and slot.graph.parameters_moved:
            self.give_up(slot, "its parameters move between the forward and the backward pass")
        if slot.obstacle or not _is_plain_step(hidden.device):
            return None
        if slot.graph is None and slot.warm_ups >= self._streak_wanted:
            self._capture(body, values, hidden.device)
        if (graphs := slot.graph) is not None:
            return (lambda _: _replay(graphs, *values)) if use_count(graphs.lease) == 1 else None
        slot.warm_ups += 1
        return None if slot.obstacle or slot.warm_ups < self._streak_wanted else self._run_and_judge

    def _run_and_judge(self, call: _Call) -> Tensor:
        """Backs off unless the GPU has reached the layer's start when the host is at its end."""
        body, values, hidden = call
        start = torch.cuda.current_stream(hidden.device).record_event()
        output = body(*values)
        if not (start.query() and _is_suitable(values, hidden)):
            self._streak_wanted *= _BACKOFF
        return output

    def _capture(self, body: Body, values: Sequence[Any], device: torch.device) -> None:
        def make() -> _Graphs:
            free, total = torch.cuda.mem_get_info(device)
            if free < _LEAST_FREE_MEMORY * total:
                raise Declined("the GPU's memory is too full")
            graphs = _Graphs(body, values, device)
            ledger.replaced(self._name, "captured as CUDA Graphs").calls += 1
            return graphs

        if _stream_lock.acquire(blocking=False):
            try:
                self.capture(self.slot, make)
            finally:
                _stream_lock.release()


def _signature(body: Body, values: Sequence[Any]) -> list[object]:
    """Returns what a graph fixes beyond the program's own guards."""
    signature: list[object] = [body, kernel_switches()]
    for x in values:
        if (kind := type(x)) is nn.Parameter:
            signature += x.data_ptr(), x.requires_grad
        elif kind is Tensor:
            signature += x.shape, x.dtype, x.requires_grad
        elif kind is Weight4Bit:
            signature.append(x.signature())
        else:
            signature.append(x if kind is int else id(x))
    return signature


def _is_plain_step(device: torch.device) -> bool:
    """Tells whether the call is neither checkpointed, offloaded nor off the default stream."""
    return (
        modes.saved_tensors_hooks(True) is None
        and not modes.is_in_backward()
        and cuda.current_stream(device.index) == 0
    )


def _is_suitable(values: Sequence[Any], hidden: Tensor) -> bool:
    tensors = [x for x in values if isinstance(x, Tensor)]
    copied = sum(x.numel() for x in tensors if type(x) is Tensor)
    weights = sum(x.numel() for x in values if type(x) in (nn.Parameter, Weight4Bit))
    return (
        all(type(x) in PLAIN_TYPES and x.device == hidden.device for x in tensors)
        # Of the live objects that a program may call, only our own attention has no effects.
        and all(isinstance(x, _PURE_KINDS) or hasattr(x, "_warpfit") for x in values)
        and any(x.requires_grad for x in tensors)
        and copied <= 4 * hidden.numel()
        and hidden.shape[:-1].numel() * weights <= _MOST_WORK
    )


def _gradients(
    output: Tensor, values: Sequence[Any], upstream: Tensor, again: bool = False
) -> list[Tensor | None]:
    wanted = [x for x in values if isinstance(x, Tensor) and x.requires_grad]
    with torch.autocast(output.device.type, enabled=False):
        found = iter(
            torch.autograd.grad(output, wanted, upstream, create_graph=again, allow_unused=True)
        )
    return [next(found) if isinstance(x, Tensor) and x.requires_grad else None for x in values]


class _Graphs:
    """Keeps a layer's two graphs. The forward one's memory holds the activations between them."""

    def __init__(self, body: Body, values: Sequence[Any], device: torch.device) -> None:
        copied = [i for i, x in enumerate(values) if type(x) is Tensor]
        parameters = [i for i, x in enumerate(values) if type(x) is nn.Parameter]
        self.body, self.inputs = body, StaticInputs(values, copied, parameters)
        # The caller's own tensors, which a backward pass may have to differentiate through.
        self.saved = [*parameters, *(i for i in copied if values[i].requires_grad)]
        self.others = [i for i, x in enumerate(values) if not isinstance(x, Tensor)]
        self._quantized = {i: x.signature() for i, x in enumerate(values) if type(x) is Weight4Bit}
        kind = device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.parameters_moved = False
        # Autograd holds this for as long as it may still need the graph's activations.
        self.lease = torch.empty(0)

        stream = _stream_owner(device).stream
        self._recorder = _backward_recorders.setdefault(device, Recorder(device, stream))
        leaves = [  # They are cut off from the caller's autograd.
            own.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
            for own, x in zip(self.inputs.instead_of(values), values, strict=True)
        ]
        if size := max((values[i].numel() for i in self._quantized), default=0):
            room = torch.empty(size, dtype=torch.float32, device=device)
            self._room = _rooms.setdefault((device, size), room)
            for i in self._quantized:
                leaves[i] = dataclasses.replace(values[i], room=self._room)
        postponed = {i: postpone(leaves[i]) for i in parameters if leaves[i].requires_grad}
        self.forward = Graph(Recorder(device, stream), lambda: body(*leaves))
        output, self.forward.outputs = self.forward.outputs, self.forward.outputs.detach()
        self.upstream = torch.empty_like(output)
        self.backward = Graph(self._recorder, lambda: _gradients(output, leaves, self.upstream))
        # The next layer's backward graph may then use the same memory.
        self.backward.outputs = [x if x is None else cuda.unowned(x) for x in self.backward.outputs]
        self.products = [
            (index, cuda.unowned(left), cuda.unowned(right))
            for index, factors in postponed.items()
            for left, right in factors
        ]

    def are_in_place(self, values: dict[int, Any]) -> bool:
        """Tells whether the parameters and the 4-bit weights lie where the graphs read them."""
        return self.inputs.are_in_place(values) and all(
            values[index].signature() == known for index, known in self._quantized.items()
        )

    def gradients(self, upstream: Tensor) -> list[Tensor | None]:
        """Replays the backward graph, and returns the gradients in memory of their own."""
        self.upstream.copy_(upstream)
        taken = [None if each is None else each.clone() for each in self.backward.replay()]
        with modes.without_autocast():
            for index, left, right in self.products:
                taken[index] = outer_sum(left, right, taken[index])
        return taken


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, *values: Any) -> Tensor:
        graphs.inputs.load(values)
        output = graphs.forward.replay()
        ctx.save_for_backward(graphs.lease, *[values[index] for index in graphs.saved])
        ctx.graphs, ctx.others = graphs, {index: values[index] for index in graphs.others}
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        graphs: _Graphs = ctx.graphs
        (upstream,), (_, *saved) = grads, ctx.saved_tensors
        tensors = dict(zip(graphs.saved, saved, strict=True))
        # Sharded and offloaded parameters move after the forward pass.
        have_moved = not graphs.are_in_place(tensors | ctx.others)
        graphs.parameters_moved |= have_moved
        if have_moved or not _is_plain_backward(upstream):
            return None, *_recompute(ctx, tensors, upstream)
        return None, *graphs.gradients(upstream)


# `apply` without its checks for functorch, under which no program runs.
_replay: Callable[..., Tensor] = super(torch.autograd.Function, _Replay).apply


def _is_plain_backward(upstream: Tensor) -> bool:
    """Tells whether it is neither differentiated again, nor batched, watched or captured."""
    return suit_kernels([upstream]) and not (torch.is_grad_enabled() or capturing(upstream.device))


def _recompute(ctx: Any, saved: dict[int, Tensor], upstream: Tensor) -> list[Tensor | None]:
    """Runs the layer again without graphs, as its forward pass ran, and differentiates that."""
    graphs: _Graphs = ctx.graphs
    again, by_place = torch.is_grad_enabled(), dict(ctx.others)
    with (
        modes.without_dispatch_modes(),
        modes.without_transforms(),
        torch.enable_grad(),
        torch.autocast(*graphs.autocast, cache_enabled=False),
    ):
        for index, buffer in graphs.inputs.buffers.items():
            by_place[index] = buffer.clone()  # The next replay writes over the buffer.
        for index, x in saved.items():
            by_place[index] = x.view_as(x)  # Its gradient stops here, short of the caller's hooks.
        values = [by_place[index] for index in sorted(by_place)]
        output = graphs.body(*values)
    return _gradients(output, values, upstream, again)
