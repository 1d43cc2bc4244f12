"""Implements what DoRA adds to a low-rank adapter: the norms of its weight, and their scaling."""

import torch
from torch import Tensor

from warpfit._compat.modes import without_autocast
from warpfit._core import ledger
from warpfit._core.errors import Error
from warpfit._core.runtime import builtin
from warpfit._ops import lora
from warpfit._ops.layout import dense_like, widened
from warpfit._ops.routing import suit_kernels
from warpfit._ops.spec import Gradients, Kernels, Needs, op


def adapted_norms(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Returns the norm of each row of `weight + scale * b @ a`, in float32 and with no gradient.

    That matrix is never made: the square of a sum is two squares and a product of rank r.
    """
    with torch.no_grad(), without_autocast():
        a, b = a.float(), b.float()
        across = lora.down(weight, lora.Adapter(a, b, None, None, scale, 0.0, torch.float32))
        if (norms := _by_kernel(weight, a, b, across, scale)) is not None:
            return norms
        rest = torch.addmm(across, b, a.mm(a.t()), beta=2 * scale, alpha=scale**2).mul_(b).sum(1)
        base = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
        return rest.addcmul_(base, base).relu_().sqrt_()


def _by_kernel(weight: Tensor, a: Tensor, b: Tensor, across: Tensor, scale: float) -> Tensor | None:
    tensors = weight, a, b, across
    are_dense = all(x.is_contiguous() and x.numel() for x in tensors)
    if not (are_dense and len(a) <= lora.MOST_RANKS and suit_kernels(tensors)):
        return None
    try:
        builtin("_adapted_norms")(*tensors, norms := b.new_empty(len(b)), scale)
    except Error as error:
        ledger.decline("DoRA's norms", error)
        return None
    return norms


def _forward(kernels: Kernels, x: Tensor, factors: Tensor, bias: Tensor | None) -> Tensor:
    kernels("_scale_columns")(x, factors, bias, y := dense_like(x))
    return y


def _backward(
    kernels: Kernels, needs: Needs, dy: Tensor, x: Tensor, factors: Tensor, bias: Tensor | None
) -> Gradients:
    dx, dfactors = dense_like(x), dense_like(factors)
    kernels("_scale_columns_backward")(dy, x, factors, dx, dfactors)
    return dx, dfactors, dy.sum_to_size(bias.shape) if bias is not None and needs[2] else None


@op(_forward, _backward, rows=1)
def scale_columns(x: Tensor, factors: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `x * factors + bias` along the last axis, and rounds once, to x's dtype."""
    y = widened(x) * factors
    return (y if bias is None else y + bias).to(x.dtype)
