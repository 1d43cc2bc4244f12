"""Gathers an FSDP2 model's weights once for a call, where stock gathers them for each token.

No forward pass then talks to another rank, so each may take the step or not, as it can. FSDP2
gathers into new memory every time, so the call reads copies, which lie where the last call's did.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn

from warpfit._compat import module_hooks, modules
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._core.errors import Declined
from warpfit._replay.fixed_memory import FixedMemory

_SPARE_SHARE = 0.8  # Of the free memory, the weights and the KV cache may take so much.
_ALIGNMENT = 256  # in elements


@contextlib.contextmanager
def gathered(
    model: nn.Module, memory: FixedMemory, device: torch.device, cache_bytes: int
) -> Iterator[None]:
    """Is entered by all ranks at the same token. `cache_bytes` are still to come in the call."""
    parts: list[Any] = [module for module in model.modules() if hasattr(type(module), "unshard")]
    # In a call within a call, the weights are whole and the hooks are away.
    if not any(module_hooks.is_fsdp2s(hook) for part in parts for hook in module_hooks.of(part)):
        yield
        return
    needed = cache_bytes + sum(p.numel() * p.element_size() for p in model.parameters())
    fits = torch.tensor(needed <= _SPARE_SHARE * _free_bytes(device), device=device).int()
    distributed.all_reduce(fits, distributed.ReduceOp.MIN)
    if not fits:
        raise Declined("a GPU has no room for the whole of its sharded weights")
    with contextlib.ExitStack() as undo:
        copies = _Copies(model, memory)
        undo.callback(copies.free)
        copies.add(model)  # An outer module may have gathered some.
        for part in parts:
            try:
                part.unshard()
                copies.add(part)
            finally:
                part.reshard()
        for (module, name), copy in copies.by_place.items():
            table = modules.parameters(module)
            undo.callback(table.__setitem__, name, table[name])
            table[name] = copy
        # The hooks also cast each layer's inputs to the dtype of its weights.
        weights = [p for p in model.parameters() if p.is_floating_point()]
        if len({p.dtype for p in weights}) > 1 or not PLAIN_TYPES.issuperset(map(type, weights)):
            raise Declined("its sharded weights differ in dtype, or are split in another way too")
        for part in parts:
            undo.enter_context(module_hooks.suspended(part, module_hooks.is_fsdp2s))
        yield


class _Copies:
    """Lays whole weights one after another in fixed memory, and any that it cannot elsewhere."""

    def __init__(self, model: nn.Module, memory: FixedMemory) -> None:
        self.by_place: dict[tuple[nn.Module, str], nn.Parameter] = {}
        self._by_weight: dict[Tensor, nn.Parameter] = {}  # Some are tied.
        self._memory, self._elements = memory, sum(map(_span, {*_weights(model).values()}))
        self._rest: Tensor | None = None

    def add(self, root: nn.Module) -> None:
        """Copies those of its weights that are whole by now."""
        for place, weight in _weights(root).items():
            if type(weight) in PLAIN_TYPES:
                if weight not in self._by_weight:
                    with torch.inference_mode(False), torch.no_grad():
                        copy = self._room_for(weight).copy_(weight)
                        self._by_weight[weight] = nn.Parameter(copy, weight.requires_grad)
                self.by_place[place] = self._by_weight[weight]

    def free(self) -> None:
        """Empties the copies, as FSDP2 does its own, since they may outlive the call."""
        self._rest = None
        with torch.inference_mode(False):
            for copy in self._by_weight.values():
                copy.data = copy.new_empty(0)

    def _room_for(self, weight: Tensor) -> Tensor:
        if not self._by_weight:  # Only a gathered weight shows the dtype of mixed precision.
            block = self._memory.lend(self._elements * weight.itemsize, weight.device)
            self._rest = None if block is None else block.view(weight.dtype)
        rest = self._rest
        if rest is None or rest.dtype != weight.dtype or len(rest) < weight.numel():
            return torch.empty_like(weight)
        self._rest = rest[_span(weight) :]
        return rest[: weight.numel()].view(weight.shape)


def _weights(root: nn.Module) -> dict[tuple[nn.Module, str], nn.Parameter]:
    return {
        (module, name): weight
        for module in filter(modules.is_sharded, root.modules())
        for name, weight in modules.parameters(module).items()
        if weight is not None
    }


def _span(weight: Tensor) -> int:
    return weight.numel() + -weight.numel() % _ALIGNMENT


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return float(torch.cuda.mem_get_info(device)[0] + cached)
