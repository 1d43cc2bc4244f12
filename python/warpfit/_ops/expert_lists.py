"""Runs experts that are separate modules, on stacks of their weights that last for one pass.

The list's name must contain "expert", and each must be three plain Linears without biases. The
choices are read back, so such a layer is never a CUDA Graph. Experts with hooks, adapters or
quantised weights stay stock. So do those above 128 MiB each, whose copy is estimated to cost more
than their loop.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._core import ledger
from warpfit._core.errors import Error
from warpfit._core.runtime import builtin
from warpfit._ops import experts
from warpfit._ops.experts import Kept, Operands, Projection
from warpfit._ops.gate import Gate
from warpfit._ops.grouped import Routing
from warpfit._ops.routing import RECORDED, REFERENCE, Op, route, vjp


def listed_experts(
    x: Tensor,
    choices: Tensor,
    scores: Tensor,
    weights: Sequence[Sequence[Tensor]],
    gate: Sequence[Any],
    skips_idle: bool,
) -> Tensor:
    """Returns the sum of each token's experts' results, times their scores, in the dtype of x.

    Each expert has the weights of its gate, up and down. One that no token has chosen gets a
    gradient of zeros, or stays out of autograd's graph if the loop `skips_idle`. So the choices are
    read back, and no CUDA Graph can stand for this.
    """
    form = _Form(len(weights), Gate(*gate))
    chosen, renumbered = choices.unique(return_inverse=True)
    if (numbers := chosen.tolist()) and not 0 <= numbers[0] <= numbers[-1] < form.places:
        functional.one_hot(choices, form.places)  # It raises stock's error.
    if skips_idle or not torch.is_grad_enabled():
        choices, weights = renumbered, [weights[number] for number in numbers]
    if not weights:
        return torch.zeros_like(x)
    flat = [weight for expert in weights for weight in expert]
    if (how := route(x, scores, *flat)) != REFERENCE and len(x):
        record = partial(_record, form, flat) if how == RECORDED else None
        try:
            operands = form.stacked(x, choices, scores, *flat).laid_out()
            return experts.forward(builtin, operands, form.gate, False, record)
        except Error as error:
            ledger.decline(experts.SUBJECT, error)
    return form.reference(x, choices, scores, *flat)


class _Form(NamedTuple):
    places: int  # in a stack
    gate: Gate

    def stacked(self, x: Tensor, choices: Tensor, scores: Tensor, *weights: Tensor) -> Operands:
        """The number of experts is compiled in, so idle ones keep a place, which nothing reads."""
        projections = []
        for parts in _by_projection(weights):
            rows, width = parts[0].shape
            stack = x.new_empty(self.places, rows * len(parts) * 3 // len(weights), width)
            with torch.no_grad():
                torch.cat(parts, out=stack.view(-1, width)[: rows * len(parts)])
            projections.append(Projection(stack))
        return Operands(x, choices, scores, None, *projections)

    def reference(self, x: Tensor, choices: Tensor, scores: Tensor, *weights: Tensor) -> Tensor:
        stacks = (
            torch.cat(parts).to(x.dtype).unflatten(0, (len(weights) // 3, -1))
            for parts in _by_projection(weights)
        )
        operands = Operands(x, choices, scores, None, *map(Projection, stacks))
        return experts.reference(operands, self.gate, False)


def _by_projection(items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Sorts what goes with each weight as the two stacks hold them."""
    return [each for place, each in enumerate(items) if place % 3 < 2], [*items[2::3]]


def _record(form: _Form, weights: list[Tensor], operands: Operands, kept: Kept, *_: Any) -> Tensor:
    y: Tensor = _ListedExperts.record((form, kept), *operands[:3], *weights)
    return y


class _ListedExperts(Op):
    @staticmethod
    def forward(ctx: Any, state: tuple[_Form, Kept], x: Tensor, *others: Tensor) -> Tensor:
        ctx.form, kept = state
        ctx.save_for_backward(*kept.routing, kept.both, x, *others)
        return torch.empty_like(x)

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, (_, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        kept = Kept(Routing(*saved[:4]), saved[4], None, None)
        first, last = ((any(each), False, False, False) for each in _by_projection(needs[3:]))
        backward = experts.Backward(
            builtin, ctx.form.stacked(*saved[5:]), kept, ctx.form.gate, False
        )
        found = backward.gradients(dy.contiguous(), Operands.of((*needs[:3], False, *first, *last)))
        del backward  # It holds the stacks.
        # Views would keep a whole stack alive for as long as any one expert has a gradient.
        own: list[Any] = [None] * len(weights := saved[8:])
        for stack, places in zip(found[4:], _by_projection(range(len(own))), strict=True):
            if stack.weight is not None:
                parts = [weights[place].new_empty(weights[place].shape) for place in places]
                sizes = [len(part) for part in parts]
                rows = stack.weight.flatten(0, 1)[: sum(sizes)].to(parts[0].dtype)
                torch.split_with_sizes_copy(rows, sizes, out=parts)
                for place, part in zip(places, parts, strict=True):
                    own[place] = part  # Autograd drops that of a frozen weight.
        return None, *found[:3], *own

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *vjp(ctx.form.reference, ctx.saved_tensors[5:], ctx.needs_input_grad[1:], dy)
