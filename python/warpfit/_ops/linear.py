"""Implements the Linear node: projections of one input, with a prologue and an epilogue.

In training they are the GEMMs of gemm.py, and in decoding the kernels of matvec.py.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpfit._compat.tensors import KERNEL_DTYPES, plain_linear, shadow_of
from warpfit._core.runtime import builtin
from warpfit._ops import contests, gemm, lora, matvec
from warpfit._ops.activation import glu
from warpfit._ops.padding import Padding
from warpfit._ops.quantized import Weight4Bit
from warpfit._ops.rms_norm import rms_norm
from warpfit._ops.routing import RECORDED, REFERENCE, Op, route
from warpfit._ops.spec import spec_of

_NO_ADAPTER = (None,) * 4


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
        return _decode(x, weights, biases, residual, adapters, norm, gate)
    if adapters or Weight4Bit in map(type, weights):
        rows = x if x.dim() == 2 else x.flatten(0, -2)
        addend = residual if residual is None or rows is x else residual.flatten(0, -2)
        results = Projections(rows, weights, biases, adapters, padding).run(addend)
        results = results if rows is x else tuple(y.unflatten(0, x.shape[:-1]) for y in results)
    elif x.dim() == 2 and _needs_own_node(x, weights, biases, residual, padding):
        results = Projections(x, weights, biases, (), padding).run(residual)
    else:
        results = tuple(map(partial(_with_stock_node, x, residual=residual), weights, biases))
    return results if len(results) > 1 else results[0]


def _needs_own_node(x: Tensor, weights: Any, biases: Any, residual: Any, padding: Any) -> bool:
    if contests.are_open(x) and 2 * len(x) * weights[0].numel() >= contests.FEWEST_FLOPS:
        # Without gradients, nothing has written out autocast's casts.
        operands = x, residual, *weights, *biases
        dtypes = {each.dtype for each in (*operands, *as_autocast(x)) if each is not None}
        return len(dtypes) == 1 and route(*operands) != REFERENCE
    is_bare = len(weights) == 1 and padding is None
    return not is_bare and route(x, residual, *weights, *biases) == RECORDED


class Projections:
    """Is a node's forward pass. It multiplies last, since a recomputation ends at its saves."""

    def __init__(self, x: Tensor, weights: Any, biases: Any, adapters: Any, padding: Any) -> None:
        self.x, self.weights, self.biases, self.padding = x, weights, biases, padding
        self.adapters = [each and lora.Adapter(*each) for each in adapters or [None] * len(weights)]
        if adapters:
            with torch.no_grad():
                self.adapters = lora.project(x, self.adapters)

    def operands(self) -> list[Any]:
        """Returns six for each projection: weight and bias, and its adapter's A, B, seed and S."""
        triples = zip(self.weights, self.biases, self.adapters, strict=True)
        return [x for *own, adapter in triples for x in (*own, *(adapter or _NO_ADAPTER)[:4])]

    def record(self, residual: Tensor | None) -> tuple[Tensor, ...]:
        """Returns the results, which have their autograd node but no values yet."""
        only_b = any(each and each.b.requires_grad > each.a.requires_grad for each in self.adapters)
        # Such a node does not keep x, but a second derivative must still reach it.
        shadow = shadow_of(self.x) if only_b and self.x.requires_grad else None
        return _Linear.record((self, shadow), self.x, residual, *self.operands())  # type: ignore[no-any-return]

    def fill(self, results: Sequence[Tensor], residual: Tensor | None) -> None:
        """Gives the results their values."""
        x, each = self.x, zip(results, self.weights, self.biases, self.adapters, strict=True)
        with torch.no_grad():
            for y, weight, bias, adapter in each:
                gemm.product(x, dense(weight, x), bias, residual, self.padding, y.detach(), adapter)

    def run(self, residual: Tensor | None) -> tuple[Tensor, ...]:
        """Returns the results."""
        self.fill(results := self.record(residual), residual)
        return results


def dense(weight: Any, like: Tensor) -> Tensor:
    """Returns the weight as a matrix."""
    return weight.expanded(like.dtype) if type(weight) is Weight4Bit else weight


def as_autocast(x: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """Returns the operands of a GEMM in the dtype that autocast would give them, if any."""
    device = "cuda" if x.is_cuda else "cpu"
    is_cast = x.dtype in KERNEL_DTYPES and (x.is_cuda or x.is_cpu)
    if not (is_cast and torch.is_autocast_enabled(device)):
        return x, *others
    dtype = torch.get_autocast_dtype(device)
    return tuple(None if each is None else each.to(dtype) for each in (x, *others))


def _with_stock_node(x: Tensor, weight: Tensor, bias: Any, residual: Tensor | None) -> Tensor:
    """PyTorch's node saves before it computes, and a recomputation ends at its last save."""
    if residual is None or bias is not None or x.dim() != 2:
        y = plain_linear(x, weight, bias)
        return y if residual is None else residual + y
    if not (gemm.is_postponed(weight) and x.requires_grad):
        return residual.addmm(x, weight.t())
    total = residual.addmm(x, weight.detach().t())
    total.register_hook(partial(gemm.weight_gradient, weight, rows=x))
    return total


def save_projections(ctx: Any, projections: Projections, *first: Any, shadow: Any = None) -> None:
    """Keeps what `Backward` needs in a node whose last inputs are the projections' operands."""
    operands = (x for index, x in enumerate(projections.operands()) if index % 6 != 1)
    ctx.save_for_backward(*first, *(None if type(x) is Weight4Bit else x for x in operands))
    ctx.set_materialize_grads(False)
    ctx.quantized = [x if type(x) is Weight4Bit else None for x in projections.weights]
    ctx.settings = [each and each.settings for each in projections.adapters]
    ctx.padding, ctx.shadow = projections.padding, shadow


class Backward:
    """Is the backward pass of projections. Only `parameters` reads x, which may so come late."""

    def __init__(self, ctx: Any, grads: Sequence[Any], x: Tensor | None) -> None:
        count, self.grads, self.padding = len(grads), grads, ctx.padding
        saved, self._needs = ctx.saved_tensors[-5 * count :], ctx.needs_input_grad[-6 * count :]
        self.weights = [ctx.quantized[place] or saved[5 * place] for place in range(count)]
        self.shares: list[lora.Share] = []
        self._db: Sequence[Tensor | None] = [None] * count
        if any(ctx.settings):
            adapters: Any = [
                settings and lora.Adapter(*saved[5 * place + 1 : 5 * place + 5], *settings)
                for place, settings in enumerate(ctx.settings)
            ]
            if torch.is_grad_enabled() and x is not None:  # The saved S has no history.
                adapters = lora.project(x, adapters)
            elif torch.is_grad_enabled() and ctx.shadow is not None:
                pairs: Any = zip(adapters, lora.project(ctx.shadow, adapters), strict=True)
                adapters = [each and each._replace(s=each.s + zero.s) for each, zero in pairs]
            live = gemm.live_rows(self.padding, *grads)
            self.shares, self._db = lora.up_gradients(adapters, live, self._needs[3::6])

    def input_gradient(self) -> Any:
        """Returns x's gradient, which is summed inside the GEMMs that make it."""
        if Weight4Bit not in map(type, self.weights):
            return gemm.input_gradient(self.grads, self.weights, self.padding, shares=self.shares)
        dx, shares = None, self.shares
        for dy, weight in zip(self.grads, self.weights, strict=True):
            if dy is not None:
                dx = gemm.input_gradient([dy], [dense(weight, dy)], self.padding, dx, True, shares)
                shares = []
        return dx

    def parameters(self, x: Any) -> list[Tensor | None]:
        """Returns the gradients of all the operands."""
        needs, found = self._needs, list[Tensor | None]()
        da = lora.a_gradients(gemm.live_rows(self.padding, x)[0], self.shares, needs[2::6])
        for place, (dy, weight) in enumerate(zip(self.grads, self.weights, strict=True)):
            needs_weight, needs_bias = needs[6 * place : 6 * place + 2]
            found.append(
                gemm.weight_gradient(weight, dy, x, self.padding) if needs_weight else None
            )
            found.append(dy.sum(0) if dy is not None and needs_bias else None)
            found += da[place], self._db[place], None, None
        return found


class _Linear(Op):
    """Is the node of `Projections`, which fill its results."""

    @staticmethod
    def forward(ctx: Any, state: Any, x: Tensor, _: Any, *operands: Any) -> Any:
        (_, needs_x, needs_residual, *needs), (projections, shadow) = ctx.needs_input_grad, state
        # Only the gradients of a weight and of an A read x.
        keeps_x = any(needs[::6]) or any(needs[2::6])
        save_projections(ctx, projections, x if keeps_x else None, shadow=shadow)
        results = tuple(x.new_empty(x.shape[0], weight.shape[0]) for weight in operands[::6])
        if not (needs_x or needs_residual):
            frozen = (y for i, y in enumerate(results) if not any(needs[6 * i : 6 * i + 6]))
            ctx.mark_non_differentiable(*frozen)
        return results

    @staticmethod
    def gradients(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        x, (_, needs_x, needs_residual, *_) = ctx.saved_tensors[0], ctx.needs_input_grad
        backward = Backward(ctx, grads, x)
        dx = backward.input_gradient() if needs_x else None
        return None, dx, grads[0] if needs_residual else None, *backward.parameters(x)

    plain_gradients = gradients  # Padding is never idle in a pass that needs these.


def _decode(
    x: Tensor, weights: Any, biases: Any, residual: Any, adapters: Any, norm: Any, gate: Any
) -> Any:
    if matvec.serves(x, weights, adapters, gate is not None):
        return matvec.matvec(x, weights, biases, residual, adapters, norm, gate)
    x = x if norm is None else spec_of(rms_norm)(x, *norm)
    if adapters or Weight4Bit in map(type, weights):
        results = linear(x, weights, biases, adapters=adapters)
        y, *others = results if len(weights) > 1 else [results]
    else:
        y, *others = map(partial(plain_linear, x), weights, biases)
    if gate is not None:
        y = glu(builtin, y, others.pop() if others else None, *gate)
    return (y, *others) if others else y if residual is None else y.add_(residual)
