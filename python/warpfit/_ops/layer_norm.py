"""Implements LayerNorm along the last axis."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from warpfit._ops.layout import dense_like, widened
from warpfit._ops.patterns import ANY, settings, tensors
from warpfit._ops.rms_norm import has_row_weights
from warpfit._ops.spec import Gradients, Kernels, Needs, op

_x, _weight, _bias, _eps = *tensors("x weight bias"), *settings("eps")


def _in_one_dtype(weight: Any, bias: Any) -> tuple[Any, Any]:
    is_mixed = weight is not None and bias is not None and weight.dtype is not bias.dtype
    return (weight.float(), bias.float()) if is_mixed else (weight, bias)


def _forward(kernels: Kernels, x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    y = dense_like(x)
    kernels("layer_norm")(x, *_in_one_dtype(weight, bias), y, eps)
    return y


def _backward(
    kernels: Kernels, needs: Needs, dy: Tensor, x: Tensor, weight: Any, bias: Any, eps: float
) -> Gradients:
    dx, (weight, bias) = dense_like(x), _in_one_dtype(weight, bias)
    dweight = dense_like(weight) if needs[1] else None
    dbias = dense_like(bias) if needs[2] else None
    kernels("layer_norm_backward")(dy, x, weight, dx, dweight, dbias, eps)
    return dx, dweight, dbias


@op(
    _forward,
    _backward,
    spelling=_x.layer_norm([ANY], _weight | None, _bias | None, _eps),
    accepts=lambda x, weight, bias, _: has_row_weights(x, weight, bias),
    is_one_stock_kernel=True,
)
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalises the last axis in f32, and returns x's dtype."""
    wide = widened(x)
    scale, shift = (None if each is None else each.to(wide.dtype) for each in (weight, bias))
    return functional.layer_norm(wide, x.shape[-1:], scale, shift, eps).to(x.dtype)
