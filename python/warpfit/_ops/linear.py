"""Implements the Linear node: projections of one input, with a prologue and an epilogue.

All that reads a weight is here. `product`, `input_gradient` and `weight_gradient` are the three
GEMMs of training, which may leave out idle padding, and `_decode` is the decoding form.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._core.runtime import builtin
from warpfit._ops.activation import function_of, glu
from warpfit._ops.padding import Padding
from warpfit._ops.rms_norm import rms_norm
from warpfit._ops.routing import RECORDED, Op, route
from warpfit._ops.spec import spec_of

MATVEC_ROWS, MATVEC_WEIGHTS = 8, 3  # Past so many rows, the products are cuBLAS's.
Factors = tuple[Tensor, Tensor]
_POSTPONED = "_warpfit_factors"
_stock_linear = functional.linear


def linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    residual: Tensor | None = None,
    *,
    padding: Padding | None = None,
    decodes: bool = False,
    norm: Sequence[Any] | None = None,
    gate: Sequence[str] | None = None,
) -> Any:
    """Returns `residual + linear(x, weight, bias)`, or a tuple if there are several weights.

    With `padding`, x has a row for each token of a sorted padded batch. A call that `decodes` has
    no gradients, and weights that no kernel of its step writes. It may begin with
    `rms_norm(x, *norm)`, and end with the gated activation `glu(..., *gate)` of all its results.
    """
    if decodes:
        return _decode(x, weights, biases, residual, norm, gate)
    if len(weights) == 1 and padding is None:
        return _with_stock_node(x, weights[0], biases[0], residual)
    pairs = list(zip(weights, biases, strict=True))
    parameters = [each for pair in pairs for each in pair]
    if x.dim() != 2 or route(x, residual, *parameters) != RECORDED:
        results = tuple(_with_stock_node(x, *pair, residual) for pair in pairs)
    else:
        results = _Linear.record(padding, x, residual, *parameters)
        if padding is not None:
            with torch.no_grad():
                for pair, result in zip(pairs, results, strict=True):
                    product(x, *pair, residual, padding, out=result.detach())
    return results if len(results) > 1 else results[0]


def as_autocast(x: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """Returns the operands of a GEMM in the dtype that autocast would give them."""
    device = "cuda" if x.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return x, *others
    dtype = torch.get_autocast_dtype(device)
    return tuple(None if each is None else each.to(dtype) for each in (x, *others))


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    padding: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes `residual + linear(x, weight, bias)` of matrices that share a dtype."""
    skips = padding is not None and padding.is_idle and padding.skips_recomputation
    if out is None and not skips:
        if residual is not None and bias is None:
            return residual.addmm(x, weight.t())
        y = _stock_linear(x, weight, bias)
        return y if residual is None else y.add_(residual)
    live = out = x.new_empty(x.shape[0], weight.shape[0]) if out is None else out
    if skips:
        x, residual, (live, idle) = padding.live(x), padding.live(residual), padding.split(out)
    if (addend := residual if bias is None else bias) is None:
        torch.mm(x, weight.t(), out=live)
    else:
        torch.addmm(addend, x, weight.t(), out=live)
    if bias is not None and residual is not None:
        live += residual
    if skips:  # Zeros have no norm, and a NaN would outlive a gradient of zero.
        idle.copy_(live[0])
    return out


def input_gradient(
    dy: Tensor, weight: Tensor, padding: Any, total: Tensor | None = None, in_place: bool = True
) -> Tensor:
    """Computes `dy @ weight`, plus `total` if there is one."""
    if padding is None or not padding.is_idle:
        if total is None:
            return dy.mm(weight)
        return total.addmm_(dy, weight) if in_place else total.addmm(dy, weight)
    if total is not None:
        total = total if in_place else total.clone()
        padding.live(total).addmm_(padding.live(dy), weight)
        return total
    dx = dy.new_empty(dy.shape[0], weight.shape[1])
    live, idle = padding.split(dx)
    torch.mm(padding.live(dy), weight, out=live)
    idle.zero_()
    return dx


def weight_gradient(weight: Any, dy: Any, rows: Tensor, padding: Any = None) -> Tensor | None:
    """Computes `dy.T @ rows`, unless it is postponed. The weight may be None if it was not kept."""
    if dy is None:
        return None
    if padding is not None:
        dy, rows = padding.live(dy), padding.live(rows)
    if not hasattr(weight, _POSTPONED):
        return dy.t().mm(rows)  # type: ignore[no-any-return]
    getattr(weight, _POSTPONED).append((dy.t(), rows.detach()))
    return None


def postpone(weight: Tensor) -> list[Factors]:
    """Returns a list for backward passes to fill, whose products this leaf's gradient then lacks.

    A CUDA Graph could only write a product into its own memory, from where it must be copied.
    """
    postponed: list[Factors] = []
    setattr(weight, _POSTPONED, postponed)
    return postponed


def _with_stock_node(x: Tensor, weight: Tensor, bias: Any, residual: Tensor | None) -> Tensor:
    """PyTorch's node saves before it computes, and a recomputation ends at its last save."""
    if residual is None or bias is not None or x.dim() != 2:
        y = _stock_linear(x, weight, bias)
        return y if residual is None else residual + y
    if not (hasattr(weight, _POSTPONED) and x.requires_grad):
        return residual.addmm(x, weight.t())
    total = residual.addmm(x, weight.detach().t())
    total.register_hook(partial(weight_gradient, weight, rows=x))
    return total


class _Linear(Op):
    """Sums the gradients for x inside the GEMMs that make them."""

    @staticmethod
    def forward(ctx: Any, padding: Any, x: Tensor, _: Any, *parameters: Any) -> Any:
        weights, biases = parameters[::2], parameters[1::2]
        # Frozen weights need no gradient, so x need not be kept.
        ctx.save_for_backward(x if any(ctx.needs_input_grad[3::2]) else None, *weights)
        ctx.set_materialize_grads(False)
        ctx.padding = padding
        if padding is not None:  # The caller fills them, which a recomputation may be spared.
            return tuple(x.new_empty(x.shape[0], weight.shape[0]) for weight in weights)
        return tuple(map(partial(product, x), weights, biases))

    @staticmethod
    def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *weights), needs, dx = ctx.saved_tensors, ctx.needs_input_grad, None
        found: list[Tensor | None] = []
        for dy, weight, *wanted in zip(grads, weights, needs[3::2], needs[4::2], strict=True):
            if dy is not None and needs[1]:
                dx = input_gradient(dy, weight, ctx.padding, dx)
            found.append(weight_gradient(weight, dy, x, ctx.padding) if wanted[0] else None)
            found.append(dy.sum(0) if dy is not None and wanted[1] else None)
        return None, dx, grads[0] if needs[2] else None, *found

    plain_gradients = gradients  # Padding is never idle in a pass that needs these.


def _decode(x: Tensor, weights: Any, biases: Any, residual: Any, norm: Any, gate: Any) -> Any:
    if x.shape[:-1].numel() > MATVEC_ROWS:
        x = x if norm is None else spec_of(rms_norm)(x, *norm)
        y, *others = map(partial(_stock_linear, x), weights, biases)
        if gate is not None:
            y = glu(builtin, y, others.pop() if others else None, *gate)
        return (y, *others) if others else y if residual is None else y.add_(residual)
    widths, is_gated = [weight.shape[0] for weight in weights], gate is not None
    y = x.new_empty(*x.shape[:-1], sum(widths) // (1 + is_gated))
    builtin("matvec")(
        *(x, *weights, *[None] * (MATVEC_WEIGHTS - len(weights))),
        *(int(is_gated), function_of(*gate or ()), y, residual),
        *(int(norm is not None), *(norm or (None, 0.0, 0.0))[:3], *biases),
    )
    return y if is_gated or len(widths) == 1 else y.split_with_sizes(widths, -1)
