"""Runs the two halves of gradient clipping, each as one pass over many tensors."""

import torch
from torch import Tensor

from warpfit._compat.tensors import groups as grouped
from warpfit._core import ledger, runtime
from warpfit._core.fallback import attempt
from warpfit._ops import tensor_lists

SUBJECT = "gradient clipping"


def total_norm(tensors: list[Tensor]) -> Tensor | None:
    """Returns the 2-norm of all elements on the first one's device, or None if stock must run."""
    norms = []
    for group in _groups(tensors, are_written=False):
        norm = attempt(SUBJECT, "norm_of_all", group[0].device, _norm, group)
        if norm is None:
            return None
        norms.append(norm.to(tensors[0].device))
    if len(norms) > 1:
        norms = [torch.linalg.vector_norm(torch.stack(norms))]
    return norms[0] if norms else None


def clip(tensors: list[Tensor], max_norm: float, norm: Tensor) -> bool:
    """Scales the tensors down to `max_norm`. False, with nothing changed, if stock has to run."""
    groups = _groups(tensors, are_written=True)
    if not groups or any(runtime.unavailable(group[0].device) for group in groups):
        return False
    factor = torch.clamp(max_norm / (norm + 1e-6), max=1.0).reshape(())
    for group in groups:
        nearby = factor.to(group[0].device)
        if not attempt(SUBJECT, "scale_all", nearby.device, _scale, group, nearby):
            torch._foreach_mul_(group, nearby)
    return True


def _groups(tensors: list[Tensor], *, are_written: bool) -> list[list[Tensor]]:
    """Groups the tensors by device and dtype, or returns none unless the kernels take them all."""
    if not tensors:
        return []
    groups = [[tensors[i] for i in indices] for indices in grouped(tensors)]
    obstacles = (tensor_lists.obstacle(x, are_written=are_written) for x in groups)
    if obstacle := next(filter(None, obstacles), None):
        ledger.decline(SUBJECT, obstacle)
        return []
    return groups


def _norm(group: list[Tensor]) -> Tensor:
    norm = group[0].new_empty(())
    runtime.builtin("norm_of_all")(group, norm)
    return norm


def _scale(group: list[Tensor], factor: Tensor) -> bool:
    runtime.builtin("scale_all")(group, factor)
    torch.autograd.graph.increment_version(group)
    return True
