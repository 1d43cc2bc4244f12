"""A linear head with its cross-entropy, whose logits never leave the op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat import cards
from warpfit._core.errors import ArgumentError
from warpfit._ops.cross_entropy import (
    DIVISORS,
    Criterion,
    Divisor,
    as_rows,
    cross_entropy,
    reduced,
    scaled,
)
from warpfit._ops.foreign import on_arrays
from warpfit._ops.layout import dense_like
from warpfit._ops.linears import as_autocast
from warpfit._ops.routing import ARRAYS, BARE, REFERENCE, Op, route, vjp

_Gradients = tuple[Tensor | None, ...]


def _plain_gradients(ctx: Any, dlosses: Tensor) -> _Gradients:
    """For a node that has saved the hidden states, the weight, the bias and the labels first."""
    *operands, labels = ctx.saved_tensors[:4]

    def losses(*operands: Any) -> Any:
        return ctx.criterion.plain_losses(functional.linear(*operands), labels)

    found = vjp(losses, operands, ctx.needs_input_grad, dlosses.expand(len(labels)))
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


class _WholeHead(Op):
    """Keeps the logits' gradient in their place. The backward pass scales the small operands."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        factor: Tensor,
        criterion: Criterion,
    ) -> Tensor:
        logits = functional.linear(hidden, weight, bias)
        losses = criterion.consume(logits, labels, factor)
        ctx.save_for_backward(hidden, weight, bias, labels, factor, logits)
        ctx.criterion = criterion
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
        return dhidden, dweight, dbias, None, None, None

    @staticmethod
    def plain_gradients(ctx: Any, dloss: Tensor) -> _Gradients:
        return _plain_gradients(ctx, dloss * ctx.saved_tensors[4])


class Head(NamedTuple):
    """A head whose logits exist `chunk_rows` at a time."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    criterion: Criterion
    chunk_rows: int

    def chunks(self) -> list[slice]:
        starts = range(0, max(len(self.hidden), 1), self.chunk_rows)
        return [slice(start, start + self.chunk_rows) for start in starts]

    def logits(self, rows: slice) -> Tensor:
        return functional.linear(self.hidden[rows], self.weight, self.bias)

    def losses(self) -> Tensor:
        return torch.cat(
            [self.criterion.losses(self.logits(rows), self.labels[rows]) for rows in self.chunks()]
        )

    def losses_and_gradients(
        self, dlosses: Tensor, wanted: tuple[bool, ...]
    ) -> tuple[Tensor, _Gradients]:
        """The parameters' gradients are summed, and returned, in f32."""
        dhidden = dense_like(self.hidden) if wanted[0] else None
        dweight = (
            self.weight.new_zeros(self.weight.shape, dtype=torch.float32) if wanted[1] else None
        )
        dbias = self.weight.new_zeros(len(self.weight), dtype=torch.float32) if wanted[2] else None
        losses = []
        for rows in self.chunks():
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


def _accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype is not torch.float32 and cards.of(a.device).widens_products:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(a.float(), b.float())


class _ChunkedHead(Op):
    """Finds the gradients in the forward pass, while each chunk's logits are there."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, factor: Tensor
    ) -> Tensor:
        losses, gradients = head.losses_and_gradients(
            factor.expand(len(hidden)), ctx.needs_input_grad
        )
        ctx.save_for_backward(hidden, weight, bias, head.labels, factor, *gradients)
        ctx.criterion = head.criterion
        return losses.sum() * factor

    @staticmethod
    def gradients(ctx: Any, dloss: Tensor) -> _Gradients:
        dtype, found = ctx.saved_tensors[0].dtype, ctx.saved_tensors[5:]
        return *(None if each is None else scaled(each, dloss, dtype) for each in found), None, None

    @staticmethod
    def plain_gradients(ctx: Any, dloss: Tensor) -> _Gradients:
        return _plain_gradients(ctx, dloss * ctx.saved_tensors[4])


class _RecomputedHead(Op):
    """Makes the logits again in the backward pass, when each row's weight is known."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, head.labels)
        ctx.criterion, ctx.chunk_rows = head.criterion, head.chunk_rows
        return head.losses()

    @staticmethod
    def gradients(ctx: Any, dlosses: Tensor) -> _Gradients:
        hidden, weight, bias, labels = ctx.saved_tensors
        head = Head(hidden, weight, bias, labels, ctx.criterion, ctx.chunk_rows)
        return *head.losses_and_gradients(dlosses, ctx.needs_input_grad)[1], None

    plain_gradients = staticmethod(_plain_gradients)


def _head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    criterion: Criterion,
    chunk_rows: int | None,
) -> Head:
    if chunk_rows is not None and chunk_rows < 1:
        raise ArgumentError(f"chunk_rows is {chunk_rows}, but must be positive")
    hidden, labels = as_rows(hidden, labels)
    hidden, weight, bias = as_autocast(hidden, weight, bias)
    return Head(hidden, weight, bias, labels, criterion, chunk_rows or max(len(hidden), 1))


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    *,
    chunk_rows: int | None,
    divisor: Divisor,
    **settings: Any,
) -> Tensor:
    """The summed cross-entropy of `linear(hidden, weight, bias)`, over `divisor`."""
    criterion = Criterion(**settings).checked()
    factor = criterion.factor(labels, divisor)
    how = route(hidden, weight, bias, labels)
    head = _head(hidden, weight, bias, labels, criterion, chunk_rows)
    is_whole = head.chunk_rows >= len(head.hidden)
    # In f16 the gradient underflows unless it waits for the loss scale, which comes with backward.
    waits = head.hidden.dtype is torch.float16
    if how == REFERENCE or (is_whole and waits):
        return (
            cross_entropy(head.logits(slice(None)), head.labels, reduction="sum", **settings)
            * factor
        )
    if how == BARE or waits:
        losses: Tensor = _RecomputedHead.record(*head[:3], head)
        return losses.sum() * factor
    loss: Tensor = (
        _WholeHead.record(*head[:4], factor, criterion)
        if is_whole
        else _ChunkedHead.record(*head[:3], head, factor)
    )
    return loss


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
    chunk_rows: int = 4096,
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), labels)`, `chunk_rows` of logits at a time."""
    criterion = Criterion(ignore_index, label_smoothing, scale, softcap).checked()
    divisor = DIVISORS[reduction]
    how = route(hidden, weight, bias, labels)
    if how == ARRAYS:
        options = {"bias": bias, "reduction": reduction, "chunk_rows": chunk_rows}
        return on_arrays(
            linear_cross_entropy, hidden, weight, labels, **options, **criterion._asdict()
        )
    if reduction != "none":
        return head_loss(
            hidden,
            weight,
            bias,
            labels,
            chunk_rows=chunk_rows,
            divisor=divisor,
            **criterion._asdict(),
        )
    if how == REFERENCE:
        return cross_entropy(
            functional.linear(hidden, weight, bias),
            labels,
            reduction=reduction,
            **criterion._asdict(),
        )
    head = _head(hidden, weight, bias, labels, criterion, chunk_rows)
    return reduced(_RecomputedHead.record(*head[:3], head), labels, criterion, reduction)
