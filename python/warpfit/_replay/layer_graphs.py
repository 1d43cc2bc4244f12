"""Captures a layer's forward and backward pass as two CUDA Graphs, under one autograd node.

Nothing that the caller can hold lies in a graph's memory: inputs are copied in, and the output and
the gradients are copied out.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from warpfit._compat import cuda, modes
from warpfit._compat.capture import capturing
from warpfit._compat.fast_paths import multiply_each
from warpfit._compat.pytree import tree_map_only
from warpfit._compat.tensors import PLAIN_TYPES, shadow_of, zeros_like
from warpfit._ops.gemm import Postponed, postpone
from warpfit._ops.quantized import Weight4Bit
from warpfit._ops.routing import suit_kernels
from warpfit._replay.core import Graph, StaticInputs
from warpfit._replay.layer_memory import LayerMemory
from warpfit._replay.recorder import Recorder

Body = Callable[..., Tensor]
Values = dict[int, Any]  # by their places among the body's arguments

# Gradients of up to so many elements are copied out in one launch, which is slow for large ones.
_SMALL = 1 << 20


class LayerGraphs(ABC):
    """Stands for `body` on values like those that it was captured with."""

    def __init__(self, body: Body, values: Sequence[Any], memory: LayerMemory) -> None:
        self.body, self.memory = body, memory
        self.obstacle = ""  # why the layer had better go on without graphs
        self.copied = [i for i, x in enumerate(values) if type(x) is Tensor]
        self.parameters = [i for i, x in enumerate(values) if type(x) is nn.Parameter]
        self.others = [i for i, x in enumerate(values) if type(x) not in PLAIN_TYPES]
        self._quantized = {i: x.signature() for i, x in enumerate(values) if type(x) is Weight4Bit}
        kind = values[self.copied[0]].device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.products: list[tuple[int, Postponed]] = []
        self.generator: torch.Generator | None = None  # if the forward pass draws from one

    @abstractmethod
    def saves(self, values: Sequence[Any]) -> list[Tensor]:
        """Returns what the autograd node keeps of a call."""

    @abstractmethod
    def restored(self, saved: Sequence[Tensor]) -> Values:
        """Returns those tensors by their places."""

    @abstractmethod
    def differentiable(self, values: Values) -> Values:
        """Returns all the call's tensors, with their values and their history, from those."""

    def run(self, values: Sequence[Any]) -> Tensor | None:
        """Replays the forward pass, unless the graphs' memory is needed by an earlier call."""
        saved = self.saves(values)
        with self.memory.lock:
            return _record((self, saved, True), *values) if self._is_free() else None

    def _is_free(self) -> bool:
        return True

    def are_in_place(self, values: Values) -> bool:
        """Tells whether the parameters and the 4-bit weights lie where the graphs read them."""
        return self.inputs.are_in_place(values) and all(
            values[index].signature() == known for index, known in self._quantized.items()
        )

    def gradients(self, _: Values, upstream: Tensor) -> list[Tensor | None]:
        """Replays the backward graph, and returns the gradients in memory of their own."""
        with self.memory.lock, modes.without_autocast():
            self._upstream.copy_(upstream)
            taken = _copies(self.backward.replay())
            for index, product in self.products:
                taken[index] = product.added_to(taken[index])
        return taken

    def _leaves(self, inputs: StaticInputs, values: Sequence[Any]) -> list[Any]:
        """Returns the values as the graphs read them, cut off from the caller's autograd."""
        self.inputs = inputs
        return [
            own.detach().requires_grad_(x.requires_grad) if type(x) in PLAIN_TYPES else x
            for own, x in zip(inputs.instead_of(values), values, strict=True)
        ]

    def _capture(self, body: Body, leaves: list[Any], recorder: Recorder, retains: bool) -> Any:
        """Returns the history of the output. The next capture may use the outputs' memory."""
        with torch.autocast(*self.autocast, cache_enabled=False):
            self.forward = Graph(recorder, lambda: body(*leaves))
        output, self.forward.outputs = self.forward.outputs, cuda.unowned(self.forward.outputs.data)
        self._upstream = self.memory.buffer("upstream", output)
        work = functools.partial(_gradients, output, leaves, self._upstream, retain_graph=retains)
        # On autograd's own thread, cuBLAS would keep a second workspace for this stream.
        with torch.autograd.set_multithreading_enabled(False):
            self.backward = Graph(self.memory.scratch, work)
        self.backward.outputs = [x if x is None else cuda.unowned(x) for x in self.backward.outputs]
        # A Python function's `grad_fn` does not keep the nodes before it alive, and a view's does.
        return output.view_as(output).grad_fn


class KeepingGraphs(LayerGraphs):
    """Keeps the layer's activations between its two passes, and so serves one call at a time.

    The projections' gradients are too large to copy, so their products run after the graph.
    """

    def __init__(self, body: Body, values: Sequence[Any], memory: LayerMemory) -> None:
        super().__init__(body, values, memory)
        self._zeros = {i: zeros_like(values[i]) for i in self.copied if values[i].requires_grad}
        self._place, self._lease = memory.new_lease()
        leaves = self._leaves(StaticInputs(values, self.copied, self.parameters), values)
        postponed = {i: postpone(leaves[i]) for i in self.parameters if leaves[i].requires_grad}
        self._activations = self._capture(body, leaves, memory.activations, retains=True)
        for index, products in postponed.items():
            self.products += ((index, tree_map_only(Tensor, cuda.unowned, x)) for x in products)
            products.clear()

    def _is_free(self) -> bool:
        return self.memory.is_free_from(self._place)

    def saves(self, values: Sequence[Any]) -> list[Tensor]:
        # The buffers have the inputs' values, so a second derivative needs only their history.
        shadows = [shadow_of(values[i], zeros) for i, zeros in self._zeros.items()]
        return [*(values[i] for i in self.parameters), *shadows, self._lease]

    def restored(self, saved: Sequence[Tensor]) -> Values:
        return dict(zip((*self.parameters, *self._zeros), saved, strict=False))

    def differentiable(self, values: Values) -> Values:
        # These are copies, since the next replay writes over the buffers.
        buffers = self.inputs.buffers.items()
        return values | {i: x + values[i] if i in values else x.clone() for i, x in buffers}


class CheckpointedGraphs(LayerGraphs):
    """Keeps nothing between the passes: the backward graph begins with the recomputation."""

    def __init__(self, body: Body, values: Sequence[Any], memory: LayerMemory) -> None:
        super().__init__(body, values, memory)
        self._saved = [*self.parameters, *self.copied]
        inputs = StaticInputs(values, self.copied, self.parameters, buffer_for=memory.buffer)
        own = functools.partial(checkpoint, body, use_reentrant=False, preserve_rng_state=False)
        with _unhooked():
            self._capture(own, self._leaves(inputs, values), memory.scratch, retains=False)

    def recompute(self, values: Sequence[Any]) -> Tensor:
        """Stands for the layer in the caller's recomputation, which ends at its last save."""
        output = _record((self, self.saves(values), False), *values)
        # With graphs the layer would now be computed three times in each step.
        self.obstacle = "its checkpoint recomputes more than the layer"
        with torch.no_grad(), _unhooked():
            output.data.copy_(self.body(*values))
        return output

    def saves(self, values: Sequence[Any]) -> list[Tensor]:
        return [values[i] for i in self._saved]

    def restored(self, saved: Sequence[Tensor]) -> Values:
        return dict(zip(self._saved, saved, strict=True))

    def differentiable(self, values: Values) -> Values:
        return values

    def gradients(self, values: Values, upstream: Tensor) -> list[Tensor | None]:
        with self.memory.lock:
            self.inputs.load(values)
            return super().gradients(values, upstream)


class _Replay(torch.autograd.Function):
    """Is the node of a replayed call. A recomputation saves as it does, but replays nothing."""

    @staticmethod
    def forward(ctx: Any, state: tuple[LayerGraphs, list[Tensor], bool], *values: Any) -> Tensor:
        graphs, saved, replays = state
        ctx.save_for_backward(*saved)
        ctx.graphs, ctx.others = graphs, {index: values[index] for index in graphs.others}
        ctx.random_state = None if graphs.generator is None else graphs.generator.get_state()
        if not replays:
            return torch.empty_like(graphs.forward.outputs)
        graphs.inputs.load(values)
        return graphs.forward.replay().clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (upstream,), saved, graphs = grads, ctx.saved_tensors, ctx.graphs
        values = graphs.restored(saved) | ctx.others
        if not modes.is_graph_retained():  # A loss that is kept must not keep the pools.
            ctx.graphs = None
        if not graphs.are_in_place(values):  # as sharded and offloaded parameters do
            graphs.obstacle = "its parameters move between the forward and the backward pass"
        elif _is_plain_backward(upstream):
            return None, *graphs.gradients(values, upstream)
        with _drawing_again(graphs.generator, ctx.random_state):
            return None, *_without_graphs(graphs, values, upstream)


# `apply` without its checks for functorch, under which no program runs.
_record: Callable[..., Tensor] = super(torch.autograd.Function, _Replay).apply


def _is_plain_backward(upstream: Tensor) -> bool:
    """Tells whether it is neither differentiated again, nor batched, watched or captured."""
    return suit_kernels([upstream]) and not (torch.is_grad_enabled() or capturing(upstream.device))


def _without_graphs(graphs: LayerGraphs, saved: Values, upstream: Tensor) -> list[Tensor | None]:
    """Runs the layer again as its forward pass ran, and differentiates that."""
    again = torch.is_grad_enabled()
    with (
        modes.without_dispatch_modes(),
        modes.without_transforms(),
        torch.enable_grad(),
        torch.autocast(*graphs.autocast, cache_enabled=False),
    ):
        # A view's gradient stops short of the caller's hooks.
        found = sorted(graphs.differentiable(saved).items())
        values = [x.view_as(x) if type(x) in PLAIN_TYPES else x for _, x in found]
        output = graphs.body(*values)
    return _gradients(output, values, upstream, create_graph=again)


def _gradients(
    output: Tensor, values: Sequence[Any], upstream: Tensor, **options: Any
) -> list[Tensor | None]:
    wanted = [x for x in values if isinstance(x, Tensor) and x.requires_grad]
    with torch.autocast(output.device.type, enabled=False):
        found = iter(torch.autograd.grad(output, wanted, upstream, allow_unused=True, **options))
    return [next(found) if isinstance(x, Tensor) and x.requires_grad else None for x in values]


def _copies(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    small = [x for x in tensors if x is not None and x.numel() <= _SMALL]
    copies = iter(multiply_each(small, 1) if small else ())
    return [x if x is None else next(copies) if x.numel() <= _SMALL else x.clone() for x in tensors]


@contextlib.contextmanager
def _drawing_again(generator: torch.Generator | None, state: Any) -> Iterator[None]:
    if generator is None:
        yield
        return
    now = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(now)


@contextlib.contextmanager
def _unhooked() -> Iterator[None]:
    """Hides the caller's checkpoint, which must see the same saves and choices in both passes."""
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield
