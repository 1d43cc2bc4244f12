"""Implements softmax along one axis."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._ops.layout import Layout, dense_like
from warpfit._ops.patterns import Either, settings, tensors
from warpfit._ops.spec import Gradients, Kernels, Needs, op

_x, _dim = *tensors("x"), *settings("dim")
_UNCAST = (None, torch.float32)  # For these results the kernel reads x as it is.


def _along(dim: int, kernel: Any, dtype: torch.dtype | None, *inputs: Tensor) -> Tensor:
    is_last = dim in (-1, inputs[0].dim() - 1)
    rows = inputs if is_last else [x.transpose(dim, -1) for x in inputs]
    result = dense_like(rows[0], dtype)
    kernel(*rows, result)
    return result if is_last else dense_like(inputs[0], dtype).copy_(result.transpose(dim, -1))


def _forward(kernels: Kernels, x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    if dtype is None and x.is_cuda and torch.is_autocast_enabled("cuda"):
        dtype = torch.float32
    return _along(dim, kernels("softmax"), dtype, x if dtype in _UNCAST else x.to(dtype))


def _backward(
    kernels: Kernels, _: Needs, dy: Tensor, x: Layout, dim: int, dtype: Any, y: Tensor
) -> Gradients:
    given = x.dtype if dtype in _UNCAST else dtype
    return (_along(dim, kernels("softmax_backward"), given, dy, y).to(x.dtype),)


def _plain_backward(_: Needs, dy: Tensor, x: Layout, dim: int, __: Any, y: Tensor) -> Gradients:
    return (torch.ops.aten._softmax_backward_data(dy, y, dim, y.dtype).to(x.dtype),)


@op(
    _forward,
    _backward,
    unsaved={"x": 0},
    saved_result=0,
    plain_backward=_plain_backward,
    spelling=Either([_x.softmax(_dim).given(dtype=dtype) for dtype in KERNEL_DTYPES]),
    accepts=lambda x, dim, _: dim in (-1, len(x.shape) - 1),
    is_one_stock_kernel=True,
)
def softmax(x: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """Computes `torch.softmax`. An axis other than the last costs two copies."""
    return functional.softmax(x, dim, dtype=dtype)
