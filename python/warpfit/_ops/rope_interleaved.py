"""Implements the rotary embedding that turns neighbouring pairs, as in GLM, Cohere and ERNIE."""

from typing import Any

import torch
from torch import Tensor

from warpfit._ops.layout import Layout, in_memory_order, promoted, rows_like
from warpfit._ops.patterns import Pattern, call, tensors
from warpfit._ops.spec import Gradients, Kernels, Needs, op

_x, _cos, _sin = tensors("x cos sin")


def _turned(x: Pattern) -> Pattern:
    return x * _cos + call("stack", [-x.slice(), x.slice()]).reshape() * _sin


def _has_tables_for(x: Any, cos: Any, sin: Any) -> bool:
    leading = zip(x.shape[:-1], cos.shape[:-1], strict=False)
    is_usual = len(x.shape) == len(cos.shape) == 4 and cos == sin and type(x.shape[-1]) is int
    return is_usual and all(given in (1, size) for size, given in leading)


def _forward(kernels: Kernels, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    y = rows_like(x, promoted(x.dtype, cos.dtype))
    kernels("rope_interleaved")(*in_memory_order(x, cos, sin, y))
    return y


def _backward(kernels: Kernels, _: Needs, dy: Tensor, x: Layout, *tables: Tensor) -> Gradients:
    dx = x.empty(dy)
    kernels("rope_interleaved")(*in_memory_order(dy, *tables, dx), True)
    return (dx,)


@op(
    _forward,
    _backward,
    unsaved={"x": 0},
    constants=("cos", "sin"),
    spelling=_turned(_x) | call("cat", [_turned(_x.columns()), _x.columns()]),
    accepts=_has_tables_for,
)
def rotary_interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns elements 2i and 2i + 1 of each head, as far as the tables reach. All have four axes."""
    width = cos.shape[-1]
    head = x[..., :width]
    turned = head * cos + torch.stack((-head[..., 1::2], head[..., ::2]), -1).flatten(-2) * sin
    return torch.cat((turned, x[..., width:]), -1)
