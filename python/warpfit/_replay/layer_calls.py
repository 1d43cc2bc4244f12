"""Describes a call of a layer for the policies that may replay it as a CUDA Graph."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._compat import cuda, modes
from warpfit._compat.capture import kernel_switches
from warpfit._compat.lazy_tensor import LazyTensor
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._core.errors import Declined
from warpfit._ops.quantized import Weight4Bit
from warpfit._replay.core import Policy, Slot
from warpfit._replay.layer_graphs import Body, LayerGraphs

# Tokens times weights. Past this a layer's GEMMs outlast the launches on any host. Frozen weights
# count for less: they have fewer GEMMs, and their adapters have many more launches.
_MOST_WORK, _FROZEN_SHARE = 1e11, 0.1
_EXPERTS_SHARE = 1 / 8  # A token meets about so much of a stack of weights.
_LEAST_FREE_MEMORY, _LEAST_SPARE_MEMORY = 0.25, 1 / 16
_INPUTS_IN_A_LAYER = 64  # Both passes of a layer, even one with experts, take about so much memory.
_PURE_KINDS = Tensor, Weight4Bit, nn.Module, int

# Returns the values, with copies of those that the caller may go on to change in place.
Protect = Callable[[Sequence[Any]], Sequence[Any]]

_capturing = threading.Lock()


@dataclasses.dataclass
class Call:
    """Is `body(*protect(values))`, which has no effects and reads no tensor but these."""

    body: Body
    values: Sequence[Any]
    hidden: Tensor
    is_checkpointed: bool
    protect: Protect
    graphs: LayerGraphs | None = None  # that have served it

    def run_plainly(self) -> Tensor:
        """Returns its result, without a graph."""
        return self.body(*self.protect(self.values))

    def run_and_judge(self) -> tuple[Tensor, bool]:
        """Also tells whether a graph would help: the GPU must be at its start when it returns."""
        start = torch.cuda.current_stream(self.hidden.device).record_event()
        output = self.run_plainly()
        return output, start.query() and _is_suitable(self.values, self.hidden)

    def signature(self) -> list[object]:
        """Returns what a graph fixes beyond the program's own guards."""
        signature: list[object] = [self.body, self.is_checkpointed, kernel_switches()]
        for x in self.values:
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

    def is_plain(self) -> bool:
        """Tells whether it is neither offloaded, recomputed nor off the default stream."""
        return (
            (self.is_checkpointed or modes.saved_tensors_hooks(True) is None)
            and not modes.is_in_backward()
            and cuda.current_stream(self.hidden.device.index) == 0
        )


def capture_in_turn(policy: Policy, slot: Slot[Any], make: Callable[[], Any]) -> None:
    """Captures, unless another thread is doing so on the stream that all these graphs share."""
    if _capturing.acquire(blocking=False):
        try:
            policy.capture(slot, make)
        finally:
            _capturing.release()


def require_free_memory(
    device: torch.device, kept_bytes: int, shared: Tensor | None = None
) -> None:
    """Declines a capture on a full GPU, since stock would have its memory for other work.

    If all layers share one layer's memory, `shared` is that layer's input, and less is needed.
    """
    free, total = torch.cuda.mem_get_info(device)
    wanted = _LEAST_FREE_MEMORY * total
    if shared is not None:
        wanted = min(wanted, _LEAST_SPARE_MEMORY * total + _INPUTS_IN_A_LAYER * shared.nbytes)
    if free < wanted + kept_bytes:
        raise Declined("the GPU's memory is too full")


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
        and (any(x.requires_grad for x in tensors) or not torch.is_grad_enabled())
        and copied <= 4 * hidden.numel()
        and hidden.shape[:-1].numel() * weights <= _MOST_WORK
    )
