"""Implements the Linear node: projections of one input, with a prologue and an epilogue.

All that multiplies by a weight is here. `product`, `input_gradient` and `weight_gradient` are the
three GEMMs of training, which may leave out idle padding, and `_decode` is the decoding form.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._core.runtime import builtin
from warpfit._ops import lora
from warpfit._ops.activation import function_of, glu
from warpfit._ops.padding import Padding
from warpfit._ops.quantized import Weight4Bit
from warpfit._ops.rms_norm import rms_norm
from warpfit._ops.routing import RECORDED, Op, route, suit_kernels
from warpfit._ops.spec import spec_of

MATVEC_ROWS, MATVEC_WEIGHTS = 8, 3  # Past so many rows, the products are cuBLAS's.
Factors = tuple[Tensor, Tensor]
_POSTPONED = "_warpfit_factors"
_NO_ADAPTER = (None,) * 4
_stock_linear = functional.linear


def linear(
    x: Tensor,
    weights: Sequence[Any],
    biases: Sequence[Tensor | None],
    residual: Tensor | None = None,
    *,
    adapters: Sequence[Any] = (),
    padding: Padding | None = None,
    decodes: bool = False,
    norm: Sequence[Any] | None = None,
    gate: Sequence[str] | None = None,
) -> Any:
    """Returns `residual + linear(x, weight, bias)`, or a tuple if there are several weights.

    A weight is a tensor or a `Weight4Bit`. `adapters` has for each the fields of a `lora.Adapter`,
    or None. With `padding`, x has a row for each token of a sorted padded batch. A call that
    `decodes` has no gradients, and weights that no kernel of its step writes. It may begin with
    `rms_norm(x, *norm)`, and end with the gated activation `glu(..., *gate)` of all its results.
    """
    if decodes:
        return _decode(x, weights, biases, residual, norm, gate)
    if adapters or Weight4Bit in map(type, weights):
        given = [each and lora.Adapter(*each) for each in adapters or [None] * len(weights)]
        rows = x if x.dim() == 2 else x.flatten(0, -2)
        results = _run(rows, weights, biases, given, None, padding)
        results = results if rows is x else tuple(y.unflatten(0, x.shape[:-1]) for y in results)
    elif (
        (len(weights) == 1 and padding is None)
        or x.dim() != 2
        or route(x, residual, *weights, *biases) != RECORDED
    ):
        results = tuple(map(partial(_with_stock_node, x, residual=residual), weights, biases))
    else:
        results = _run(x, weights, biases, [None] * len(weights), residual, padding)
    return results if len(results) > 1 else results[0]


def _run(
    x: Tensor, weights: Any, biases: Any, adapters: lora.Adapters, residual: Any, padding: Any
) -> tuple[Tensor, ...]:
    """Fills the results after their node has saved its tensors, where a recomputation may end."""
    with torch.no_grad():
        adapters = lora.project(x, adapters)
    operands = [
        each
        for weight, bias, adapter in zip(weights, biases, adapters, strict=True)
        for each in (weight, bias, *(adapter or _NO_ADAPTER)[:4])
    ]
    settings = [each and each[4:] for each in adapters]
    trains_only_b = any(each and each.b.requires_grad > each.a.requires_grad for each in adapters)
    shadow = _Shadow.apply(x) if trains_only_b and x.requires_grad else None
    state = padding, settings, shadow
    results: tuple[Tensor, ...] = _Linear.record(state, x, residual, *operands)
    with torch.no_grad():
        for y, weight, bias, adapter in zip(results, weights, biases, adapters, strict=True):
            out, addend = y.detach(), residual
            if adapter is not None:
                lora.write_update(out, adapter, bias)
                bias, addend = None, out
            product(x, _dense(weight, x.dtype), bias, addend, padding, out)
    return results


def _dense(weight: Any, dtype: torch.dtype) -> Tensor:
    return weight.expanded(dtype) if type(weight) is Weight4Bit else weight


def as_autocast(x: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """Returns the operands of a GEMM in the dtype that autocast would give them, if any."""
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = x.dtype in KERNEL_DTYPES and (x.is_cuda or x.is_cpu)
    if not (is_cast and torch.is_autocast_enabled(device)):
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


class _Shadow(torch.autograd.Function):
    """Gives zeros with x's history and no memory, through which a second derivative reaches x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand_as(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


class _Linear(Op):
    """Sums the gradients for x inside the GEMMs that make them. The caller fills its results.

    Each projection has six operands: its weight and bias, and its adapter's A, B, seed and S.
    """

    @staticmethod
    def forward(ctx: Any, state: Any, x: Tensor, _: Any, *operands: Any) -> Any:
        (_, needs_x, needs_residual, *needs), weights = ctx.needs_input_grad, operands[::6]
        # Only the gradients of a weight and of an A read x.
        keeps_x = any(needs[::6]) or any(needs[2::6])
        tensors = (None if type(each) is Weight4Bit else each for each in operands)
        ctx.save_for_backward(
            x if keeps_x else None, *(y for i, y in enumerate(tensors) if i % 6 != 1)
        )
        ctx.set_materialize_grads(False)
        ctx.quantized = [each if type(each) is Weight4Bit else None for each in weights]
        (ctx.padding, ctx.settings, ctx.shadow), ctx.shape = state, x.shape
        results = tuple(x.new_empty(x.shape[0], weight.shape[0]) for weight in weights)
        if not (needs_x or needs_residual):
            frozen = (y for i, y in enumerate(results) if not any(needs[6 * i : 6 * i + 6]))
            ctx.mark_non_differentiable(*frozen)
        return results

    @staticmethod
    def gradients(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (x, *saved), padding = ctx.saved_tensors, ctx.padding
        _, needs_x, needs_residual, *needs = ctx.needs_input_grad
        in_place = suit_kernels(grads)  # vmap has no rule for a product that adds in place.
        dx, of_adapters = _adapters_gradients(ctx, grads)
        found: list[Tensor | None] = []
        for place, dy in enumerate(grads):
            weight, wanted = ctx.quantized[place] or saved[5 * place], needs[6 * place :]
            if dy is not None and needs_x:
                dx = input_gradient(dy, _dense(weight, dy.dtype), padding, dx, in_place)
            found.append(weight_gradient(weight, dy, x, padding) if wanted[0] else None)
            found.append(dy.sum(0) if dy is not None and wanted[1] else None)
            found += *of_adapters[place], None, None
        return None, dx, grads[0] if needs_residual else None, *found

    plain_gradients = gradients  # Padding is never idle in a pass that needs these.


def _adapters_gradients(ctx: Any, grads: Sequence[Any]) -> tuple[Any, Sequence[Sequence[Any]]]:
    """Returns their share of x's gradient, and those of each one's A and B."""
    (x, *saved), padding, needs = ctx.saved_tensors, ctx.padding, ctx.needs_input_grad
    some = next((dy for dy in grads if dy is not None), None)
    if some is None or not any(ctx.settings):
        return None, [(None, None)] * len(grads)
    adapters = [
        settings and lora.Adapter(*saved[5 * place + 1 : 5 * place + 5], *settings)
        for place, settings in enumerate(ctx.settings)
    ]
    if torch.is_grad_enabled() and x is not None:  # The saved S has no history.
        adapters = lora.project(x, adapters)
    elif torch.is_grad_enabled() and ctx.shadow is not None:
        pairs: Any = zip(adapters, lora.project(ctx.shadow, adapters), strict=True)
        adapters = [each and each._replace(s=each.s + zero.s) for each, zero in pairs]
    if padding is not None:
        x, grads = padding.live(x), [*map(padding.live, grads)]
    wanted = list(zip(needs[5::6], needs[6::6], strict=True))
    dx = torch.empty(ctx.shape, dtype=some.dtype, device=some.device) if needs[1] else None
    if dx is None or padding is None or not padding.is_idle:
        return lora.gradients(x, adapters, grads, wanted, dx)
    live, idle = padding.split(dx)
    share, found = lora.gradients(x, adapters, grads, wanted, live)
    if share is None:
        return None, found
    live.copy_(share)  # Nothing moves if the kernels have written it there.
    idle.zero_()
    return dx, found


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
