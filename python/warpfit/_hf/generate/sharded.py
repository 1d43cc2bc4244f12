"""Gathers an FSDP2 model's weights once for a call, where stock gathers them for each token.

No forward pass then talks to another rank, so each may take the step or not, as it can.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed, nn

from warpfit._compat import module_hooks
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._core.errors import Declined

_SPARE_SHARE = 0.8  # Of the free memory, the weights and the KV cache may take so much.


@contextlib.contextmanager
def gathered(model: nn.Module, device: torch.device, cache_bytes: int) -> Iterator[None]:
    """Is entered by all ranks at the same token. `cache_bytes` are still to come in the call."""
    parts: list[Any] = [module for module in model.modules() if hasattr(type(module), "unshard")]
    if not parts:
        yield
        return
    needed = cache_bytes + sum(p.numel() * p.element_size() for p in model.parameters())
    fits = torch.tensor(needed <= _SPARE_SHARE * _free_bytes(device), device=device).int()
    distributed.all_reduce(fits, distributed.ReduceOp.MIN)
    if not fits:
        raise Declined("a GPU has no room for the whole of its sharded weights")
    with contextlib.ExitStack() as undo:
        for part in parts:
            undo.callback(part.reshard)
            part.unshard()
        # The hooks also cast each layer's inputs to the dtype of its weights.
        weights = [p for p in model.parameters() if p.is_floating_point()]
        if len({p.dtype for p in weights}) > 1 or not PLAIN_TYPES.issuperset(map(type, weights)):
            raise Declined("its sharded weights differ in dtype, or are split in another way too")
        for part in parts:
            undo.enter_context(module_hooks.suspended(part, module_hooks.is_fsdp2s))
        yield


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return float(torch.cuda.mem_get_info(device)[0] + cached)
