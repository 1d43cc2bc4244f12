"""Implements a gated MLP as two nodes, which are cut before the activation.

The activation can then be an epilogue: of the first projections going forward, and of the last
one's input gradient going back. An adapter of the last projection has it made again there, which
saves a third of the MLP's activations.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpfit._compat.modes import is_graph_retained
from warpfit._core import ledger
from warpfit._core.errors import Error
from warpfit._core.runtime import builtin
from warpfit._ops import contests, gemm, lora
from warpfit._ops.activation import function_of, geglu, glu, halves, swiglu
from warpfit._ops.layout import dense_like
from warpfit._ops.linear import Backward, Projections, dense, save_projections
from warpfit._ops.routing import Op
from warpfit._ops.spec import OpSpec, spec_of


def gated_mlp(
    x: Tensor,
    weights: Sequence[Any],
    biases: Sequence[Tensor | None],
    residual: Tensor | None,
    *,
    form: Sequence[str],
    adapters: Sequence[Any] = (),
    padding: Any = None,
) -> Tensor:
    """Returns the last projection of `glu(*others, *form)`, for a matrix x. The rest is `linear`'s.

    The others are the gate and up, or one projection that has them as its halves.
    """
    given = adapters or [None] * len(weights)
    first = Projections(x, weights[:-1], biases[:-1], given[:-1], padding)
    gate, *others = first.record(None)
    up = others[0] if others else None
    with torch.no_grad():
        activation = _activate(first, gate, up, form)
    last = Projections(activation, weights[-1:], biases[-1:], given[-1:], padding)
    y: Tensor = _LastProjection.record((last, form), gate, up, residual, *last.operands())
    last.fill([y], residual)
    return y


def activation_of(form: Sequence[str]) -> OpSpec:
    """Returns the op that `form` names."""
    return spec_of(geglu if form else swiglu)


def _activate(first: Projections, gate: Tensor, up: Tensor | None, form: Sequence[str]) -> Tensor:
    if (fused := _in_epilogue(first, gate, up, form)) is not None:
        return fused
    first.fill([gate] if up is None else [gate, up], None)
    try:
        return glu(builtin, gate, up, *form)
    except Error as error:
        ledger.decline(activation_of(form).name, error)
        return activation_of(form).reference(gate, up, *form)  # type: ignore[no-any-return]


def _in_epilogue(first: Projections, gate: Tensor, up: Any, form: Sequence[str]) -> Tensor | None:
    x, weights, adapters = first.x, first.weights, first.adapters
    are_steps = all(each is not None and lora.is_a_step(each, x) for each in adapters)
    has_bias = any(each is not None for each in first.biases)
    if not (contests.are_open(x) and (are_steps or not any(adapters))) or has_bias:
        return None
    outputs = halves(gate.detach(), None if up is None else up.detach())
    padding, y = gemm.skipped_rows(first.padding), x.new_empty(outputs[0].shape)
    are_saved = gate.requires_grad or (up is not None and up.requires_grad)
    x, *live = gemm.live_rows(padding, x, y, *(outputs if are_saved else (None, None)))
    rest, step = (*live, function_of(*form)), list[Tensor]()
    # The shapes of what has yet to be computed are enough to ask with.
    shaped = [each if isinstance(each, Tensor) else x.new_empty(each.shape) for each in weights]
    if are_steps:
        rank = sum(len(each.a) for each in adapters if each is not None)
        step = [x.new_empty(len(x), rank), *x.new_empty(2, y.shape[1], rank)]
    if (kind := _forward.won(x, *_as_two(shaped), *rest, *step)) is None:
        return None
    del shaped
    if are_steps:
        s, b = lora.joined_step(adapters)
        step = [s[: len(x)], *b.chunk(2)]
    _forward.launch(kind, x, *_as_two([dense(each, x) for each in weights]), *rest, *step)
    gemm.fill_skipped(padding, y, *outputs)
    return y


def _as_two(weights: Sequence[Tensor]) -> Sequence[Tensor]:
    return weights if len(weights) > 1 else weights[0].chunk(2)


@partial(gemm.Contested, "_gemm_glu", result=3)
def _forward(x: Tensor, *args: Any) -> None:
    *weights, y, gate, up, function = args[:6]
    adapters: Any = [lora.of_factors(b.t(), b, args[6]) for b in args[7:]] or (None, None)
    outputs = [torch.empty_like(y) if each is None else each for each in (gate, up)]
    for weight, out, adapter in zip(weights, outputs, adapters, strict=True):
        gemm.product(x, weight, None, out=out, adapter=adapter)
    builtin("glu")(*outputs, y, function)


class _LastProjection(Op):
    """Is a Linear node of the activation, with the gradients of the gate and up for its own."""

    @staticmethod
    def forward(ctx: Any, state: Any, gate: Tensor, up: Any, _: Any, *operands: Any) -> Tensor:
        (last, ctx.form), needs = state, ctx.needs_input_grad
        ctx.needs_halves, needs_weight, needs_a = any(needs[1:3]), needs[4], needs[6]
        # A weight that trains would pay more for making the activation again than an adapter does.
        keeps_activation = needs_weight or (needs_a and not ctx.needs_halves)
        kept = (gate, up) if ctx.needs_halves else (None, None)
        save_projections(ctx, last, last.x if keeps_activation else None, *kept)
        return gate.new_empty(len(gate), operands[0].shape[0])

    @staticmethod
    def gradients(ctx: Any, dy: Any) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        activation, gate, up = ctx.saved_tensors[:3]
        backward = Backward(ctx, [dy], activation)
        dgate = dup = None
        if ctx.needs_halves:
            # Nothing else reads the gate and up, so the last backward pass writes over them.
            room: Any = dense_like if is_graph_retained() else Tensor.detach
            dgate, dup = room(gate), None if up is None else room(up)
            remakes = activation is None and ctx.needs_input_grad[6]
            made = _through_activation(
                backward, halves(gate, up), halves(dgate, dup), ctx.form, remakes
            )
            activation = made if remakes else activation
        dresidual = dy if ctx.needs_input_grad[3] else None
        return None, dgate, dup, dresidual, *backward.parameters(activation)

    @staticmethod
    def plain_gradients(ctx: Any, dy: Any) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        (activation, gate, up), needs = ctx.saved_tensors[:3], ctx.needs_input_grad
        spec, found = activation_of(ctx.form), list[Any]([None, None])
        if ctx.needs_halves:  # The saved activation has no history.
            # A second derivative's nodes may run after `gradients` has written over these.
            gate, up = gate.clone(), None if up is None else up.clone()
            activation = spec.reference(gate, up, *ctx.form)
        backward = Backward(ctx, [dy], activation)
        if ctx.needs_halves:
            found[:] = spec.plain_gradients(
                needs[1:3], backward.input_gradient(), gate, up, *ctx.form
            )
        return None, *found[:2], dy if needs[3] else None, *backward.parameters(activation)


def _through_activation(
    backward: Backward, inputs: Any, gradients: Any, form: Sequence[str], remakes: bool
) -> Tensor | None:
    """Fills the gradients of the gate and up. If it `remakes`, it returns the activation."""
    padding, (weight,), function = backward.padding, backward.weights, function_of(*form)
    dy, *tensors = gemm.live_rows(padding, *backward.grads, *inputs, *gradients)
    step = lora.step_of(backward.shares, dy)
    matrix, activation = dense(weight, dy), tensors[2] if remakes else None
    is_simple = contests.are_open(dy) and (step or not backward.shares)
    if is_simple and (kind := _backward.won(dy, matrix, *tensors, function, activation, *step)):
        activation = dense_like(tensors[0]) if remakes else None
        step = tuple(x.to(dy.dtype) for x in step)
        _backward.launch(kind, dy, matrix, *tensors, function, activation, *step)
    else:
        activation = gemm.input_gradient([dy], [matrix], None, shares=backward.shares)
        builtin("glu_backward")(activation, *tensors, function, activation if remakes else None)
    gemm.zero_idle(padding, *gradients)
    return activation if remakes else None


@partial(gemm.Contested, "_gemm_glu_backward", result=4)
def _backward(dy: Tensor, weight: Tensor, *args: Any) -> None:
    shares = [lora.share_of(*args[6:])] if args[6:] else []
    builtin("glu_backward")(gemm.input_gradient([dy], [weight], None, shares=shares), *args[:6])
