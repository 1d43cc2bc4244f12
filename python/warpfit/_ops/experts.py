"""Implements the experts of a mixture: each token goes through the gated MLPs that it has chosen.

The backward pass keeps only the input, the first projections and the routing.

The router's steps stay the model's own, so ties fall as in stock. Nothing is read back, so a layer
can be captured, and no kernel adds with atomics. An adapter from PEFT's `target_parameters` runs as
grouped products of its rank, and W + BA is never made. A call that asks for router logits runs the
layer in parts, of which the experts are one.

The activation must be SiLU or GELU of a gate times `up`, perhaps with gpt-oss's clamps. Experts run
as stock if they are quantised, expert-parallel or tensor-parallel. On a GPU they also do so in
float32, in bfloat16 before Ampere, and with widths that are no multiple of 8.

expert_lists.py serves Transformers 4's lists of experts.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat import modes
from warpfit._compat.tensors import assert_on_device, plain_linear
from warpfit._core import ledger
from warpfit._core.errors import Error
from warpfit._core.runtime import builtin
from warpfit._ops import gemm, grouped
from warpfit._ops.gate import Gate
from warpfit._ops.grouped import NO_STEP, Grouped, Routing, Rows, Stack
from warpfit._ops.routing import RECORDED, REFERENCE, Op, route, vjp
from warpfit._ops.spec import Kernels

SUBJECT = "experts"
MOST_EXPERTS = 4096


class Projection(NamedTuple):
    """Is one projection of all the experts. An adapter adds `left @ right` to `weight`."""

    weight: Tensor
    bias: Any = None
    left: Any = None
    right: Any = None

    def factors(self, is_transposed: bool) -> tuple[Stack, Stack]:
        """Returns the adapter's A and B."""
        a, b = (self.left, self.right) if is_transposed else (self.right, self.left)
        return Stack(a, is_transposed), Stack(b, is_transposed)

    def padded(self) -> "Projection":
        """Fills the adapter up with zeros."""
        if self.left is None or not (missing := -self.left.shape[2] % 8):
            return self
        left = functional.pad(self.left, (0, missing))
        return self._replace(left=left, right=functional.pad(self.right, (0, 0, 0, missing)))


class Operands(NamedTuple):
    """Holds a call's tensors. `choices` and `scores` have a row for each token."""

    x: Tensor
    choices: Tensor
    scores: Tensor
    residual: Any
    first: Projection
    last: Projection

    @staticmethod
    def of(flat: Sequence[Any]) -> "Operands":
        """Undoes `flat`. It may be given anything that goes with each tensor."""
        x, choices, scores, residual = flat[:4]
        return Operands(
            x, choices, scores, residual, Projection(*flat[4:8]), Projection(*flat[8:12])
        )

    def flat(self) -> tuple[Any, ...]:
        """Lists them as autograd needs them."""
        return *self[:4], *self.first, *self.last

    def laid_out(self) -> "Operands":
        """Returns them as the kernels read them: dense, and with ranks that are multiples of 8."""
        flat = *self[:4], *self.first.padded(), *self.last.padded()
        return Operands.of([None if each is None else each.contiguous() for each in flat])


def experts(
    x: Tensor,
    choices: Tensor,
    scores: Tensor,
    residual: Tensor | None,
    first: Sequence[Any],
    last: Sequence[Any],
    gate: Sequence[Any],
    is_transposed: bool,
) -> Tensor:
    """Returns `residual` plus each token's experts' results, times their scores.

    `first` and `last` have a Projection's fields, and `gate` a Gate's. The weights lie as [experts,
    outputs, inputs] unless `is_transposed`. A choice that names no expert adds nothing.
    """
    operands = Operands.of((x, choices, scores, residual, *first, *last)).laid_out()
    settings = Gate(*gate), is_transposed
    if (how := route(*operands.flat())) != REFERENCE and len(x):
        try:
            return forward(builtin, operands, *settings, _record if how == RECORDED else None)
        except Error as error:
            ledger.decline(SUBJECT, error)
    return reference(operands, *settings)


def checked(choices: Tensor, count: int) -> Tensor:
    """Returns the choices, once it has asserted that each names an expert. A GPU does not wait."""
    is_sound = choices.clamp(0, count - 1).eq(choices).all()
    assert_on_device(is_sound, f"a token has chosen none of the {count} experts")
    return choices


def reference(operands: Operands, gate: Gate, is_transposed: bool) -> Tensor:
    """Computes the same in PyTorch, one expert after the other."""

    def each_expert(projection: Projection) -> Any:
        count = len(projection.weight)
        return zip(*([None] * count if x is None else x.unbind() for x in projection), strict=True)

    def project(x: Tensor, weight: Tensor, bias: Any, left: Any, right: Any) -> Tensor:
        y = plain_linear(x, weight.t() if is_transposed else weight, bias)
        if left is None:
            return y
        return y + (x @ left @ right if is_transposed else x @ right.t() @ left.t())  # type: ignore[no-any-return]

    x, choices, scores, residual, *projections = operands
    total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    with modes.without_autocast():
        for expert, (first, last) in enumerate(zip(*map(each_expert, projections), strict=True)):
            tokens, slots = torch.where(choices == expert)
            y = project(gate(project(x[tokens], *first)), *last)
            total = total.index_add(0, tokens, y.to(total.dtype) * scores[tokens, slots, None])
    return (total if residual is None else total + residual).to(x.dtype)


class Kept(NamedTuple):
    """Holds what a forward pass leaves for the backward. The last two are the adapters' x A^T."""

    routing: Routing
    both: Any
    first_s: Any
    last_s: Any


Recorder = Callable[[Operands, Kept, Gate, bool], Tensor]


def forward(
    kernels: Kernels, operands: Operands, gate: Gate, is_transposed: bool, record: Recorder | None
) -> Tensor:
    """Fills the tensor that `record` returns. A recomputation ends there, before the last GEMM."""
    x, choices, scores, residual, first, last = operands

    def step(rows: Rows, projection: Projection) -> Any:
        if projection.left is None:
            return NO_STEP
        a, b = projection.factors(is_transposed)
        return on.product(rows, a), b.matrices

    with torch.no_grad():
        routing = grouped.sort(kernels, choices, scores, len(first.weight))
        on = Grouped.of(kernels, routing, last.weight)
        weight, first_step = Stack(first.weight, is_transposed), step(Rows(x, True), first)
        h, both = on.gated(x, weight, first.bias, first_step, gate, keeps=record is not None)
        last_step = step(Rows(h), last)
    kept = Kept(routing, both, first_step[0], last_step[0])
    y = torch.empty_like(x) if record is None else record(operands, kept, gate, is_transposed)
    del both, kept  # Under a checkpoint nothing else holds them.
    with torch.no_grad():
        rows = on.product(Rows(h), Stack(last.weight, is_transposed), last.bias, last_step)
        on.combine(rows, y, scores, residual)
    return y


def _record(operands: Operands, *state: Any) -> Tensor:
    y: Tensor = _Experts.record(state, *operands.flat())
    return y


class _Experts(Op):
    @staticmethod
    def forward(ctx: Any, state: tuple[Kept, Gate, bool], *flat: Any) -> Tensor:
        kept, *ctx.settings = state
        # No gradient reads the residual.
        ctx.save_for_backward(*flat[:3], None, *flat[4:], *kept.routing, *kept[1:])
        return torch.empty_like(flat[0])

    @staticmethod
    def gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, Operands.of(ctx.needs_input_grad[1:])
        kept = Kept(Routing(*saved[12:16]), *saved[16:])
        backward = Backward(builtin, Operands.of(saved), kept, *ctx.settings)
        return None, *backward.gradients(dy.contiguous(), needs).flat()

    @staticmethod
    def plain_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        def again(*flat: Any) -> Tensor:
            return reference(Operands.of(flat), *ctx.settings)

        needs = ctx.needs_input_grad[1:]
        found = vjp(again, ctx.saved_tensors[:12], (*needs[:3], False, *needs[4:]), dy)
        return None, *found[:3], dy if needs[3] else None, *found[4:]


class Backward:
    """Is the backward pass of one call."""

    def __init__(
        self, kernels: Kernels, operands: Operands, kept: Kept, gate: Gate, is_transposed: bool
    ) -> None:
        self._operands, self._kept = operands, kept
        self._gate, self._is_transposed = gate, is_transposed
        self._on = Grouped.of(kernels, kept.routing, operands.last.weight)

    def gradients(self, dy: Tensor, needs: Any) -> Operands:
        """Returns the gradients that `needs`, which has the form of Operands, asks for."""
        (x, choices, scores, _, first, last), on, kept = self._operands, self._on, self._kept
        upstream, weight = Rows(dy, True), Stack(last.weight, self._is_transposed)
        step, reads_h = self._step(upstream, last), any(needs.last)
        dboth, dscores, h = on.gated_backward(dy, weight, step, kept.both, self._gate, reads_h)
        if needs.scores and last.bias is not None:
            is_routed = kept.routing.places >= 0
            dscores += dy.mm(last.bias.t()).gather(1, choices * is_routed) * is_routed
        row_scores = kept.routing.scores[:, None]
        s = None if kept.last_s is None else (kept.last_s * row_scores).to(dy.dtype)
        of_last = self._of_parameters(last, needs.last, upstream, Rows(h), s, step[0], row_scores)
        del h

        step, dx = self._step(Rows(dboth), first), None
        if needs.x:
            weight = Stack(first.weight, self._is_transposed).turned()
            dx = on.combine(on.product(Rows(dboth), weight, None, step), torch.empty_like(x))
        operands = Rows(dboth), Rows(x, True), kept.first_s, step[0], None
        of_first = self._of_parameters(first, needs.first, *operands)
        found: Any = dx, None, dscores.to(scores.dtype) if needs.scores else None
        return Operands.of((*found, dy if needs.residual else None, *of_first, *of_last))

    def _step(self, dy: Rows, projection: Projection) -> Any:
        if projection.left is None:
            return NO_STEP
        a, b = projection.factors(self._is_transposed)
        return self._on.product(dy, b.turned()), a.matrices

    def _of_parameters(
        self, projection: Projection, needs: Any, dy: Rows, x: Rows, s: Any, ds: Any, ones: Any
    ) -> list[Any]:
        """`ones` is the column that multiplies the bias, if that is not 1."""
        on, is_transposed = self._on, self._is_transposed
        dweight = dbias = da = db = None
        if needs.weight:
            product = grouped.WeightGradient(on, dy, x, is_transposed)
            dweight = gemm.now_or_later(projection.weight, product)
        if needs.bias:  # Eight columns are the fewest that a product takes.
            column = dy.matrix.new_ones(len(on.routing.tokens), 8)
            dbias = on.weight_gradient(Rows(column if ones is None else column.mul_(ones)), dy)[
                :, 0
            ]
        needs_a, needs_b = needs[2:] if is_transposed else needs[:1:-1]
        if needs_a:
            da = on.weight_gradient(Rows(ds), x, is_transposed)
        if needs_b:
            db = on.weight_gradient(dy, Rows(s), is_transposed)
        return [dweight, dbias, *((da, db) if is_transposed else (db, da))]
