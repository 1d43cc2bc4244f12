"""Decides whether a batch's logits fit in memory at once, and if not how many rows of them do."""

import functools
import os

import torch
from torch import Tensor

# Logits below this size are stored without a look at the free memory.
SMALL_BYTES = 256 << 20
_ROWS_MULTIPLE = 256


def chunk_rows(rows: int, weight: Tensor) -> int | None:
    """Returns the rows that fill an eighth of the free memory, or None if all fit in a quarter."""
    row_bytes = len(weight) * weight.element_size()
    all_bytes = rows * row_bytes
    if all_bytes <= SMALL_BYTES or all_bytes <= (free := free_bytes(weight.device)) // 4:
        return None
    return max(1, free // 8 // row_bytes // _ROWS_MULTIPLE) * _ROWS_MULTIPLE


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
