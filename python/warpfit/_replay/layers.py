"""Replays a layer's forward and backward pass as two CUDA Graphs, if the GPU waits for the host.

Nothing that the caller can hold lies in a graph's memory: inputs are copied in, and the output and
the gradients are copied out. That costs the GPU a little, so only a starved one is given graphs.
The projections' gradients are too large to copy, so their products are launched after the graph.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._compat import modes
from warpfit._compat.capture import capturing, kernel_switches
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._core import ledger, runtime
from warpfit._core.errors import FrozenError
from warpfit._ops.routing import suit_kernels
from warpfit._ops.weight_gradients import postpone
from warpfit._replay.recorder import Recorder

Body = Callable[..., Tensor]

# Tokens times parameters. Past this a layer's GEMMs outlast the launches on any host.
_MOST_WORK = 1e11
# How often in a row a call must come before it is captured. Each vain try raises that.
_FIRST_STREAK, _BACKOFF = 2, 4
_LEAST_FREE_MEMORY = 0.25

# All layers are captured on one stream, and so one at a time.
_stream_owner = functools.cache(Recorder)
_stream_lock = threading.Lock()
# A backward graph leaves nothing behind that is not read at once, so they can share memory.
_backward_recorders: "weakref.WeakValueDictionary[torch.device, Recorder]" = (
    weakref.WeakValueDictionary()
)


def _unowned(tensor: Tensor) -> Tensor:
    """The same memory, which the pool is then free to give to the next graph too."""
    storage = tensor.untyped_storage()
    view = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(view, tensor.storage_offset(), tensor.shape, tensor.stride())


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
    def __init__(self, body: Body, values: Sequence[Any], device: torch.device) -> None:
        self.body = body
        self.inputs = {i: x.detach().clone() for i, x in enumerate(values) if type(x) is Tensor}
        self.addresses = {i: x.data_ptr() for i, x in enumerate(values) if type(x) is nn.Parameter}
        # The caller's own tensors, which a backward pass may have to differentiate through.
        self.saved = [*self.addresses, *(i for i in self.inputs if values[i].requires_grad)]
        kind = device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.parameters_moved = False
        # Autograd holds this for as long as it may still need the graph's activations.
        self.lease = torch.empty(0)

        stream = _stream_owner(device).stream
        self._recorder = _backward_recorders.setdefault(device, Recorder(device, stream))
        leaves = self.leaves(values)
        postponed = {i: postpone(leaves[i]) for i in self.addresses if leaves[i].requires_grad}
        self.forward, output = Recorder(device, stream).record(lambda: body(*leaves))
        self.output, self.upstream = output.detach(), torch.empty_like(output)
        self.backward, gradients = self._recorder.record(
            lambda: _gradients(output, leaves, self.upstream)
        )
        self.gradients = [None if each is None else _unowned(each) for each in gradients]
        self.products = [
            (index, _unowned(left), _unowned(right))
            for index, factors in postponed.items()
            for left, right in factors
        ]

    def take_gradients(self) -> list[Tensor | None]:
        """Of the backward graph's last replay, in memory of their own."""
        taken = [None if each is None else each.clone() for each in self.gradients]
        with modes.without_autocast():
            for index, left, right in self.products:
                rest = taken[index]
                taken[index] = left.mm(right) if rest is None else rest.addmm_(left, right)
        return taken

    def leaves(self, values: Sequence[Any]) -> list[Any]:
        """The values as the graphs see them, cut off from the caller's autograd."""
        return [
            self.inputs.get(i, x).detach().requires_grad_(x.requires_grad)
            if isinstance(x, Tensor)
            else x
            for i, x in enumerate(values)
        ]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, *values: Any) -> Tensor:
        for index, buffer in graphs.inputs.items():
            buffer.copy_(values[index])
        graphs.forward()
        runtime.count_graph_replay()
        ctx.save_for_backward(graphs.lease, *(values[index] for index in graphs.saved))
        ctx.graphs, ctx.others = graphs, [None if isinstance(x, Tensor) else x for x in values]
        return graphs.output.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        graphs: _Graphs = ctx.graphs
        (upstream,), (_, *saved) = grads, ctx.saved_tensors
        addresses = [each.data_ptr() for each in saved[: len(graphs.addresses)]]
        # Sharded and offloaded parameters move after the forward pass.
        have_moved = addresses != list(graphs.addresses.values())
        graphs.parameters_moved |= have_moved
        if have_moved or not _is_plain_backward(upstream):
            return None, *_recompute(ctx, saved, upstream)
        graphs.upstream.copy_(upstream)
        graphs.backward()
        runtime.count_graph_replay()
        return None, *graphs.take_gradients()


# `apply` without its checks for functorch, under which no program runs.
_replay: Callable[..., Tensor] = super(torch.autograd.Function, _Replay).apply


def _is_plain_backward(upstream: Tensor) -> bool:
    """Whether it is neither recorded for another derivative, nor batched, watched or captured."""
    return suit_kernels([upstream]) and not (torch.is_grad_enabled() or capturing(upstream.device))


def _recompute(ctx: Any, saved: list[Tensor], upstream: Tensor) -> list[Tensor | None]:
    """Runs the layer again without graphs, as its forward pass ran, and differentiates that."""
    graphs: _Graphs = ctx.graphs
    again, values = torch.is_grad_enabled(), list(ctx.others)
    with (
        modes.without_dispatch_modes(),
        modes.without_transforms(),
        torch.enable_grad(),
        torch.autocast(*graphs.autocast, cache_enabled=False),
    ):
        for index, buffer in graphs.inputs.items():
            values[index] = buffer.clone()  # The next replay writes over the buffer.
        for index, x in zip(graphs.saved, saved, strict=True):
            values[index] = x.view_as(x)  # Its gradient stops here, short of the caller's hooks.
        output = graphs.body(*values)
    return _gradients(output, values, upstream, again)


@dataclass
class _Layer:
    signature: list[object] | None = None
    streak: int = 0
    streak_wanted: float = _FIRST_STREAK
    graphs: _Graphs | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


_layers: "weakref.WeakKeyDictionary[nn.Module, _Layer]" = weakref.WeakKeyDictionary()


def _signature(body: Body, values: Sequence[Any]) -> list[object]:
    """What a graph fixes beyond the program's own guards."""
    signature: list[object] = [body, kernel_switches()]
    for x in values:
        if type(x) is nn.Parameter:
            signature += x.data_ptr(), x.requires_grad
        elif type(x) is Tensor:
            signature += x.shape, x.dtype, x.requires_grad
        else:
            signature.append(x if type(x) is int else id(x))
    return signature


def _is_plain_step(device: torch.device) -> bool:
    """Not checkpointed, offloaded, captured or on a stream of the caller's."""
    return (
        modes.saved_tensors_hooks(True) is None
        and not modes.is_in_backward()
        and torch._C._cuda_getCurrentRawStream(device.index) == 0
    )


def _is_suitable(values: Sequence[Any], hidden: Tensor) -> bool:
    tensors = [x for x in values if isinstance(x, Tensor)]
    copied = sum(x.numel() for x in tensors if type(x) is Tensor)
    weights = sum(x.numel() for x in tensors if type(x) is nn.Parameter)
    return (
        all(type(x) in PLAIN_TYPES and x.device == hidden.device for x in tensors)
        # Of the live objects that a program may call, only our own attention has no effects.
        and all(isinstance(x, Tensor | nn.Module | int) or hasattr(x, "_warpfit") for x in values)
        and any(x.requires_grad for x in tensors)
        and copied <= 4 * hidden.numel()
        and hidden.shape[:-1].numel() * weights <= _MOST_WORK
    )


def _capture(
    module: nn.Module, layer: _Layer, body: Body, values: Sequence[Any], device: torch.device
) -> None:
    if not _stream_lock.acquire(blocking=False):
        return
    try:
        free, total = torch.cuda.mem_get_info(device)
        if free < _LEAST_FREE_MEMORY * total:
            raise MemoryError("the GPU's memory is too full")
        layer.graphs = _Graphs(body, values, device)
        ledger.replaced(type(module).__name__, "captured as CUDA Graphs").calls += 1
    except FrozenError:
        raise
    except Exception as error:  # The layer ran without graphs before, and can go on so.
        ledger.decline(f"CUDA Graphs for {type(module).__name__}", str(error))
        layer.streak_wanted = float("inf")
    finally:
        _stream_lock.release()


def run(module: nn.Module, hidden: Tensor, body: Body, *values: Any) -> Tensor:
    """`body(*values)`, which has no effects and reads no tensor but these."""
    layer = _layers.get(module) or _layers.setdefault(module, _Layer())
    if not layer.lock.acquire(blocking=False):  # Another thread is in this layer.
        return body(*values)
    try:
        return _run(module, layer, hidden, body, values)
    finally:
        layer.lock.release()


def _run(
    module: nn.Module, layer: _Layer, hidden: Tensor, body: Body, values: Sequence[Any]
) -> Tensor:
    if (signature := _signature(body, values)) != layer.signature:
        if layer.graphs is not None:
            layer.streak_wanted *= _BACKOFF
        layer.signature, layer.streak, layer.graphs = signature, 0, None
    if layer.graphs is not None and layer.graphs.parameters_moved:
        layer.graphs, layer.streak_wanted = None, float("inf")
    if not _is_plain_step(hidden.device):
        return body(*values)

    if layer.graphs is None and layer.streak >= layer.streak_wanted:
        _capture(module, layer, body, values, hidden.device)
    if layer.graphs is not None:
        is_free = layer.graphs.lease._use_count() == 1  # type: ignore[attr-defined]
        return _replay(layer.graphs, *values) if is_free else body(*values)

    layer.streak += 1
    if layer.streak < layer.streak_wanted:
        return body(*values)
    return _run_and_judge(layer, body, values, hidden)


def _run_and_judge(layer: _Layer, body: Body, values: Sequence[Any], hidden: Tensor) -> Tensor:
    """The GPU is starved if it has caught up with the layer's start when the host is at its end."""
    start = torch.cuda.current_stream(hidden.device).record_event()
    output = body(*values)
    if not (start.query() and _is_suitable(values, hidden)):
        layer.streak_wanted *= _BACKOFF
    return output
