"""SiLU and GELU, alone and as the gate of an MLP."""

from typing import Any

import torch
from torch import Tensor

from warpfit._core.errors import ArgumentError
from warpfit._core.runtime import builtin
from warpfit._ops import references
from warpfit._ops.foreign import on_arrays
from warpfit._ops.layout import dense_like, in_memory_order
from warpfit._ops.references import Approximation
from warpfit._ops.routing import ARRAYS, BARE, REFERENCE, Choices, Op, route, vjp

# The templates' option FUNCTION.
SILU = 0
GELU = Choices("approximate", none=1, tanh=2)


def _activate(x: Tensor, function: int, dy: Tensor | None = None) -> Tensor:
    y = dense_like(x)
    builtin("activation")(x, y, function, dy)
    return y


def _plain(x: Tensor, function: int) -> Tensor:
    if function == SILU:
        return references.silu(x)
    return references.gelu(x, "tanh" if function == GELU["tanh"] else "none")


class _Activation(Op):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.function = function
        return _activate(x, function)

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _activate(ctx.saved_tensors[0], ctx.function, dy), None

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return vjp(_plain, (*ctx.saved_tensors, ctx.function), ctx.needs_input_grad, dy)


def _activation(x: Tensor, function: int) -> Tensor:
    how = route(x)
    if how == ARRAYS:
        return on_arrays(_activation, x, function)
    if how == REFERENCE:
        return _plain(x, function)
    run = _activate if how == BARE else _Activation.record
    if x.is_contiguous():
        return run(x, function)
    return in_memory_order(lambda flat: run(flat, function), x, by_rows=False)


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
    if up is not None:
        return gate, up
    if gate.dim() == 0 or gate.shape[-1] % 2:
        raise ArgumentError(
            f"without `up` the last axis must be even, but the shape is {list(gate.shape)}"
        )
    return gate.chunk(2, dim=-1)


def _gate(gate: Tensor, up: Tensor | None, function: int) -> Tensor:
    gate, up = _halves(gate, up)
    y = dense_like(gate)
    builtin("glu")(gate, up, y, function)
    return y


class Glu(Op):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, function: int) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.function = function
        return _gate(gate, up, function)

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        dgate = dense_like(gate)
        dup = None if up is None else torch.empty_like(dgate)
        builtin("glu_backward")(dy, *_halves(gate, up), *_halves(dgate, dup), ctx.function)
        return dgate, dup, None

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        def plain(*halves: Any) -> Tensor:
            gate, up = _halves(*halves)
            return _plain(gate, ctx.function) * up

        return *vjp(plain, ctx.saved_tensors, ctx.needs_input_grad, dy), None


def glu(gate: Tensor, up: Tensor | None, function: int) -> Tensor:
    how = route(gate, up)
    if how == ARRAYS:
        return on_arrays(glu, gate, up, function)
    is_mixed = up is not None and (
        up.shape != gate.shape or up.dtype is not gate.dtype or not up.dim()
    )
    if how == REFERENCE or is_mixed:
        gate, up = _halves(gate, up)
        return _activation(gate, function) * up
    return (_gate if how == BARE else Glu.record)(gate, up, function)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return _activation(x, SILU)


def gelu(x: Tensor, approximate: Approximation = "none") -> Tensor:
    """As `torch.nn.functional.gelu`."""
    return _activation(x, GELU[approximate])


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. Without `up`, they are the halves of the last axis, gate first."""
    return glu(gate, up, SILU)


def geglu(gate: Tensor, up: Tensor | None = None, approximate: Approximation = "none") -> Tensor:
    """`gelu(gate) * up`. Without `up`, they are the halves of the last axis, gate first."""
    return glu(gate, up, GELU[approximate])
