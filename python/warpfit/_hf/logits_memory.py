"""Decides whether a batch's logits are made at once, and if not how many rows of them are."""

import functools
import os
import weakref

import torch
from torch import Tensor, nn

from warpfit._compat import checkpoints

# Logits below this size are stored without a look at the free memory.
SMALL_BYTES = 256 << 20
_ROWS_MULTIPLE = 256

# The heads whose deferred logits someone has asked for, which then costs a second product.
read_heads: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def chunk_rows(rows: int, weight: Tensor, head: nn.Module) -> int | None:
    """Returns how many rows of logits to make at a time, or None for all."""
    row_bytes = len(weight) * weight.element_size()
    all_bytes = rows * row_bytes
    if all_bytes <= SMALL_BYTES:
        return None
    if all_bytes > (free := free_bytes(weight.device)) // 4:
        chunk_bytes = free // 8
    elif _are_chunks_free(rows, weight, head):
        chunk_bytes = SMALL_BYTES
    else:
        return None
    return max(1, chunk_bytes // row_bytes // _ROWS_MULTIPLE) * _ROWS_MULTIPLE


def _are_chunks_free(rows: int, weight: Tensor, head: nn.Module) -> bool:
    """Tells whether chunks save more than the weight's copy takes, and add to no gradient."""
    return (
        rows > weight.shape[1]
        and torch.is_grad_enabled()
        and not weight.requires_grad
        and weight.dtype is not torch.float16  # Its gradient makes the logits a second time.
        and head not in read_heads
        and checkpoints.journal() is None  # A read must not change what a recomputation saves.
    )


def free_bytes(device: torch.device) -> int:
    """Returns how much more memory could be allocated on the device."""
    if device.type != "cuda":
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]
    return _capacity(device) - int(allocated)


@functools.cache
def _capacity(device: torch.device) -> int:
    """Returns what PyTorch's allocator could hold. The driver is too slow to ask each step."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed)
