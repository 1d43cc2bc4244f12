"""Decides whether a batch's logits are made at once, and if not what memory they may take.

- Logits above 256 MiB and a quarter of the free memory are made in chunks of about an eighth of it.
- A frozen head's are made in chunks of about 160 MiB, if they pass 256 MiB and the tokens outnumber
  half the hidden size by 256. That ends when code first reads them, and does not apply in f16 or
  under DataParallel.
- Deferred logits hold a copy of the head's weight and input, so that a read after an optimizer's
  step is right. A frozen weight's copy lies on the host if it would take over 4% of the memory in
  use.
- They are never deferred if the head has hooks, an adapter or a sharded weight, or if the model
  does other arithmetic on them than a scale or a soft cap.

A model or a trainer that has a loss function of its own, as TRL 1.20 does, runs that as it is.
"""

import functools
import os
import weakref

import torch
from torch import Tensor, nn

from warpfit._compat import capture, checkpoints, modules
from warpfit._core.fallback import attempt
from warpfit._ops.mirror import Mirror

# Logits below this size are stored without a look at the free memory.
SMALL_BYTES = 256 << 20
_ROWS_MULTIPLE = 256
# A weight's copy is cheaper on the GPU, until it takes this share of the memory in use.
_LEAST_MIRRORED_SHARE = 0.04

# The heads whose deferred logits someone has asked for, which then costs a second product.
read_heads: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
# None stands for a head whose weight has changed, and so may go on changing.
_mirrors: "weakref.WeakKeyDictionary[nn.Module, Mirror | None]" = weakref.WeakKeyDictionary()


def chunk_rows(rows: int, weight: Tensor, head: nn.Module) -> int | None:
    """Returns how many rows of logits to make at a time, or None for all."""
    row_bytes = len(weight) * weight.element_size()
    all_bytes = rows * row_bytes
    if all_bytes <= SMALL_BYTES:
        return None
    if all_bytes > (free := free_bytes(weight.device)) // 4:
        chunk_bytes = free // 8
    elif _are_chunks_free(rows, weight, head):
        chunk_bytes = SMALL_BYTES * 5 // 8
    else:
        return None
    return max(1, chunk_bytes // row_bytes // _ROWS_MULTIPLE) * _ROWS_MULTIPLE


def _are_chunks_free(rows: int, weight: Tensor, head: nn.Module) -> bool:
    """Tells whether chunks save more than the weight's copy takes, and add to no gradient."""
    return (
        2 * rows > weight.shape[1] + 2 * _ROWS_MULTIPLE  # Whole logits have a gradient beside them.
        and torch.is_grad_enabled()
        and not weight.requires_grad
        and weight.dtype is not torch.float16  # Its gradient makes the logits a second time.
        and head not in read_heads
        and not modules.is_replica(head)  # DataParallel's gather reads the logits.
        and checkpoints.journal() is None  # A read must not change what a recomputation saves.
    )


def mirror_of(weight: Tensor, head: nn.Module) -> Mirror | None:
    """Returns a frozen weight's copy on the host, where that is worth a wait for the GPU."""
    device = weight.device
    if (
        weight.requires_grad
        or weight.dtype is torch.float16  # Its backward pass would read the weight again.
        or modules.is_replica(head)
        or capture.capturing(device)
        or capture.is_step_graphed()
        or not (Mirror.takes(weight) and _weighs_much(weight))
    ):
        return None
    if head not in _mirrors:
        _mirrors[head] = attempt("a frozen head's copy", "one on the host", device, Mirror, weight)
    elif (mirror := _mirrors[head]) is not None and not mirror.matches(weight):
        _mirrors[head] = None
    return _mirrors[head]


def _weighs_much(x: Tensor) -> bool:
    return x.is_cuda and x.nbytes > _LEAST_MIRRORED_SHARE * _allocated_bytes(x.device)


def free_bytes(device: torch.device) -> int:
    """Returns how much more memory could be allocated on the device."""
    if device.type != "cuda":
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _capacity(device) - _allocated_bytes(device)


def _allocated_bytes(device: torch.device) -> int:
    return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"])


@functools.cache
def _capacity(device: torch.device) -> int:
    """Returns what PyTorch's allocator could hold. The driver is too slow to ask each step."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed)
