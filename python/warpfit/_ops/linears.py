"""Projections whose neighbouring adds are done inside cuBLAS's GEMMs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._ops.routing import RECORDED, Op, route
from warpfit._ops.weight_gradients import is_postponed, weight_gradient


def as_autocast(x: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """The operands of a GEMM, in the dtype that autocast would give them."""
    device = "cuda" if x.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return x, *others
    dtype = torch.get_autocast_dtype(device)
    return tuple(None if each is None else each.to(dtype) for each in (x, *others))


class _Linears(Op):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        # Frozen weights need no gradient, so x need not be kept.
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        ctx.set_materialize_grads(False)
        ctx.shape = x.shape
        return tuple(map(functional.linear, [x] * len(weights), weights, biases))

    @staticmethod
    def gradients(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        rows = None if x is None else x.reshape(-1, x.shape[-1])
        wanted = ctx.needs_input_grad
        dx = None
        dparameters: list[Tensor | None] = [None] * len(wanted[1:])
        for i, (dy, weight) in enumerate(zip(dys, weights, strict=True)):
            if dy is None:
                continue
            dy = dy.reshape(-1, dy.shape[-1])
            if wanted[0]:
                dx = dy.mm(weight) if dx is None else dx.addmm_(dy, weight)
            if wanted[1 + 2 * i] and rows is not None:
                dparameters[2 * i] = weight_gradient(weight, dy, rows)
            if wanted[2 + 2 * i]:
                dparameters[2 * i + 1] = dy.sum(0)
        return None if dx is None else dx.view(ctx.shape), *dparameters

    plain_gradients = gradients


def linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """Several projections of x. Their gradients for x are summed by the GEMMs that make them."""
    parameters = [each for pair in zip(weights, biases, strict=True) for each in pair]
    if route(x, *parameters) != RECORDED:
        return tuple(map(functional.linear, [x] * len(weights), weights, biases))
    outputs: tuple[Tensor, ...] = _Linears.record(*as_autocast(x, *parameters))
    return outputs


def linear_add(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
    """`residual + linear(x, weight, bias)`."""
    foldable = (
        bias is None
        and residual.shape == (*x.shape[:-1], len(weight))
        and residual.dtype is x.dtype is weight.dtype
        and not torch.is_autocast_enabled(x.device.type)
    )
    if not foldable:
        return residual + functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    return add_projection(residual.reshape(-1, len(weight)), rows, weight).view(residual.shape)


def add_projection(residual: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """`linear_add` of matrices, in one GEMM."""
    if is_postponed(weight):
        rows, weight = as_autocast(rows, weight)  # If that is a copy, it is not postponed.
    if not (is_postponed(weight) and rows.requires_grad):
        return residual.addmm(rows, weight.t())
    total = residual.addmm(rows, weight.detach().t())
    total.register_hook(partial(weight_gradient, weight, rows=rows))
    return total
