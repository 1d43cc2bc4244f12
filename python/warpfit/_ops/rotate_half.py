"""Implements the swap of halves inside RoPE, for models that do the rest themselves."""

import torch
from torch import Tensor

from warpfit._ops.layout import in_memory_order, rows_like
from warpfit._ops.patterns import Pattern, call, tensors
from warpfit._ops.spec import Kernels, op


def half_turned(x: Pattern) -> Pattern:
    """Returns the pattern of `rotate_half(x)`."""
    return call("cat", [-x.columns(), x.columns()])


def _rotate(kernels: Kernels, x: Tensor, transposed: bool = False) -> Tensor:
    y = rows_like(x)
    kernels("rotate_half")(*in_memory_order(x, y), transposed)
    return y


@op(
    _rotate,
    lambda kernels, needs, dy, _: (_rotate(kernels, dy, transposed=True),),
    unsaved={"x": 0},
    spelling=half_turned(*tensors("x")),
)
def rotate_half(x: Tensor) -> Tensor:
    """Computes `cat(-x[..., half:], x[..., :half])`, in the layout of x."""
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)
