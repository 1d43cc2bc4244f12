"""Computes a linear head with its cross-entropy, so that the logits never leave the op."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat import cards
from warpfit._core.errors import ArgumentError
from warpfit._ops.cross_entropy import DIVISORS, Criterion, as_rows, by_row, cross_entropy, scaled
from warpfit._ops.foreign import on_arrays
from warpfit._ops.layout import dense_like
from warpfit._ops.linear import as_autocast
from warpfit._ops.routing import ARRAYS, BARE, REFERENCE, Op, route, vjp

_Gradients = tuple[Tensor | None, ...]


class Head(NamedTuple):
    """Describes a head whose logits exist `chunk_rows` at a time."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    criterion: Criterion
    chunk_rows: int

    def losses(self) -> Tensor:
        """Returns each row's loss."""
        return torch.cat(
            [self.criterion.losses(self.logits(x), self.labels[x]) for x in self._chunks()]
        )

    def logits(self, rows: slice) -> Tensor:
        """Returns the logits of these rows."""
        return functional.linear(self.hidden[rows], self.weight, self.bias)

    def loss(self, factor: Tensor, wanted: Sequence[bool]) -> tuple[Tensor, _Gradients]:
        """Returns the summed loss times `factor`, and any gradients that can be found with it."""
        # In f16 a gradient underflows unless it waits for the loss scale, which backward brings.
        if not any(wanted) or self.hidden.dtype is torch.float16:
            return self.losses().sum() * factor, ()
        losses, early = self._losses_and_gradients(factor.expand(len(self.labels)), wanted)
        return losses.sum() * factor, early

    def gradients(
        self,
        dloss: Tensor,
        factor: Tensor | None,
        wanted: Sequence[bool],
        early: Sequence[Tensor | None],
    ) -> _Gradients:
        """Returns the operands' gradients: those that `loss` found, or from the logits again."""
        if not early:
            return self._losses_and_gradients(by_row(dloss, factor, self.labels), wanted)[1]
        return tuple(None if x is None else scaled(x, dloss, self.hidden.dtype) for x in early)

    def _losses_and_gradients(
        self, dlosses: Tensor, wanted: Sequence[bool]
    ) -> tuple[Tensor, _Gradients]:
        """Returns the rows' losses and the operands' gradients, the parameters' in f32."""
        dhidden = dense_like(self.hidden) if wanted[0] else None
        zeros = functools.partial(self.weight.new_zeros, dtype=torch.float32)
        dweight = zeros(self.weight.shape) if wanted[1] else None
        dbias = zeros(len(self.weight)) if wanted[2] else None
        losses = []
        for rows in self._chunks():
            dlogits = self.logits(rows)
            losses.append(self.criterion.consume(dlogits, self.labels[rows], dlosses[rows]))
            if dhidden is not None:
                torch.mm(dlogits, self.weight, out=dhidden[rows])
            if dweight is not None:
                _accumulate(dweight, dlogits.t(), self.hidden[rows])
            if dbias is not None:
                dbias += dlogits.sum(0, dtype=torch.float32)
            del dlogits  # Or two chunks would be alive at once.
        return torch.cat(losses), (dhidden, dweight, dbias)

    def _chunks(self) -> list[slice]:
        starts = range(0, max(len(self.hidden), 1), self.chunk_rows)
        return [slice(start, start + self.chunk_rows) for start in starts]


def _accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype is not torch.float32 and cards.of(a.device).widens_products:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(a.float(), b.float())


class _ChunkedHead(Op):
    """Gives the summed loss times a factor, or without a factor each row's loss."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *operands, head, factor = arguments
        wanted = ctx.needs_input_grad
        loss, early = (head.losses(), ()) if factor is None else head.loss(factor, wanted)
        ctx.save_for_backward(*operands, head.labels, factor, *early)
        ctx.criterion, ctx.chunk_rows = head.criterion, head.chunk_rows
        return loss

    @staticmethod
    def gradients(ctx: Any, dloss: Tensor) -> _Gradients:
        hidden, weight, bias, labels, factor, *early = ctx.saved_tensors
        head = Head(hidden, weight, bias, labels, ctx.criterion, ctx.chunk_rows)
        return *head.gradients(dloss, factor, ctx.needs_input_grad, early), None, None

    @staticmethod
    def plain_gradients(ctx: Any, dloss: Tensor) -> _Gradients:
        *operands, labels, factor = ctx.saved_tensors[:5]

        def losses(*operands: Any) -> Any:
            return ctx.criterion.plain_losses(functional.linear(*operands), labels)

        dlosses = by_row(dloss, factor, labels)
        return *vjp(losses, operands, ctx.needs_input_grad, dlosses), None, None


class _WholeHead(_ChunkedHead):
    """Keeps the logits' gradient in their place. The backward pass scales the small operands."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *operands, head, factor = arguments
        logits = functional.linear(*operands)
        losses = head.criterion.consume(logits, head.labels, factor)
        ctx.save_for_backward(*operands, head.labels, factor, logits)
        ctx.criterion = head.criterion
        return losses.sum() * factor

    @staticmethod
    def gradients(ctx: Any, dloss: Tensor) -> _Gradients:
        hidden, weight, *_, dlogits = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        # First, since cuBLAS warns if it is the first to use autograd's new thread.
        scaled_hidden = scaled(hidden, dloss, hidden.dtype)
        dhidden = scaled(dlogits.mm(weight), dloss, hidden.dtype) if wanted[0] else None
        dweight = dlogits.t().mm(scaled_hidden) if wanted[1] else None
        dbias = dlogits.sum(0, dtype=torch.float32) * dloss if wanted[2] else None
        return dhidden, dweight, dbias, None, None


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    chunk_rows: int | None = 4096,
) -> Tensor:
    """Returns `cross_entropy(linear(hidden, weight, bias), labels)`, `chunk_rows` at a time."""
    criterion = Criterion(ignore_index, label_smoothing, scale, softcap).checked()
    divisor, settings = DIVISORS[reduction], criterion._asdict()
    how = route(hidden, weight, bias, labels)
    if how == ARRAYS:
        options = {"bias": bias, "reduction": reduction, "chunk_rows": chunk_rows}
        return on_arrays(linear_cross_entropy, hidden, weight, labels, **options, **settings)
    if how == REFERENCE and reduction == "none":
        logits = functional.linear(hidden, weight, bias)
        return cross_entropy(logits, labels, reduction=reduction, **settings)
    if chunk_rows is not None and chunk_rows < 1:
        raise ArgumentError(f"chunk_rows is {chunk_rows}, but must be positive")
    rows, targets = as_rows(hidden, labels)
    rows, weight, bias = as_autocast(rows, weight, bias)
    head = Head(rows, weight, bias, targets, criterion, chunk_rows or max(len(rows), 1))
    if reduction == "none":
        return _ChunkedHead.record(*head[:3], head, None).view(labels.shape)  # type: ignore[no-any-return]
    factor, is_whole = criterion.factor(labels, divisor), head.chunk_rows >= len(rows)
    # In f16 the logits cannot make way for their gradient, which has to wait for the loss scale.
    if how == REFERENCE or (is_whole and rows.dtype is torch.float16):
        logits = head.logits(slice(None))
        return cross_entropy(logits, targets, reduction="sum", **settings) * factor
    if how == BARE:
        return head.loss(factor, ())[0]
    loss: Tensor = (_WholeHead if is_whole else _ChunkedHead).record(*head[:3], head, factor)
    return loss
