"""Checks what the kernels that take lists of tensors ask of them."""

import operator
from collections.abc import Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from warpfit._compat.tensors import KERNEL_DTYPES, PLAIN_TYPES
from warpfit._ops.routing import REFERENCE, route

# Prewarming sets it: its parameters stand in for a model's, and all lie in one block of zeros.
may_overlap = ContextVar("warpfit_may_overlap", default=False)

_nbytes = operator.attrgetter("nbytes")


def obstacle(
    tensors: Sequence[Tensor], *others: Sequence[Tensor], are_written: bool = True
) -> str | None:
    """Says why no kernel takes these lists of one group. No loop here runs in Python."""
    first = tensors[0]
    if first.dtype not in KERNEL_DTYPES or not (first.is_cuda or first.is_cpu):
        return f"no kernel takes {first.dtype} on {first.device.type}"
    for each in (tensors, *others):
        if subclasses := set(map(type, each)) - PLAIN_TYPES:
            return f"a tensor is a {subclasses.pop().__qualname__}"
        if not _are_dense(each):
            return "a tensor is not contiguous"
    if route(first) == REFERENCE:
        return "PyTorch is tracing or transforming it"
    if not are_written:
        return None
    if not torch.is_inference_mode_enabled() and any(map(Tensor.is_inference, tensors)):
        return "a tensor was made in inference mode"
    if not may_overlap.get() and _overlap(tensors):
        return "two tensors share memory"
    return None


def _overlap(dense: Sequence[Tensor]) -> bool:
    """Whether two share an element, which stock would update twice and a kernel in a race."""
    starts = list(map(Tensor.data_ptr, dense))
    # Pairs would be so many objects that Python's collector would run.
    ends = sorted(map(operator.add, starts, map(_nbytes, dense)))
    return any(map(operator.gt, ends, sorted(starts)[1:]))


def _are_dense(tensors: Sequence[Tensor]) -> bool:
    try:
        return all(map(Tensor.is_contiguous, tensors))
    except RuntimeError:  # Some sparse layouts refuse the question.
        return False
