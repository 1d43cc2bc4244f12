"""Implements RMSNorm times the SiLU of a second tensor."""

from torch import Tensor
from torch.nn import functional

from warpfit._ops.layout import dense_like, widened
from warpfit._ops.patterns import ANY, settings, tensors
from warpfit._ops.rms_norm import NORMALISED, has_row_weights, rms_norm
from warpfit._ops.spec import Gradients, Kernels, Needs, op

_x, _gate, _weight, _eps = *tensors("x gate weight"), *settings("eps")


def _forward(kernels: Kernels, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = dense_like(x)
    kernels("gated_rms_norm")(x, gate, weight, y, eps)
    return y


def _backward(
    kernels: Kernels, needs: Needs, dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> Gradients:
    dx, dgate, dweight = dense_like(x), dense_like(gate), dense_like(weight) if needs[2] else None
    kernels("gated_rms_norm_backward")(dy, x, gate, weight, dx, dgate, dweight, eps)
    return dx, dgate, dweight


@op(
    _forward,
    _backward,
    spelling=(NORMALISED * _weight | _x.rms_norm(ANY, _weight, _eps)) * _gate.silu(),
    accepts=lambda x, gate, weight, _: x.shape == gate.shape and has_row_weights(x, weight),
)
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """Computes `rms_norm(x, weight) * silu(gate)`, in x's dtype."""
    return (rms_norm(x, weight, eps) * functional.silu(widened(gate))).to(x.dtype)
