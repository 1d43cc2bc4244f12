"""Computes cross-entropy over the last axis."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat.modes import is_graph_retained
from warpfit._compat.tensors import shadow_of
from warpfit._core.errors import ArgumentError
from warpfit._core.runtime import builtin
from warpfit._ops.foreign import on_arrays
from warpfit._ops.layout import dense_like, widened
from warpfit._ops.routing import ARRAYS, BARE, REFERENCE, Choices, Op, route, vjp

Divisor = Tensor | float | None

DIVISORS = Choices[Divisor]("reduction", mean=None, sum=1, none=1)


def plain_cross_entropy(
    logits: Tensor, labels: Tensor, *, reduction: str = "mean", **settings: Any
) -> Tensor:
    """Computes `cross_entropy` in PyTorch's ops. The settings are a `Criterion`'s."""
    ignore_index, label_smoothing, scale, softcap = Criterion(**settings)
    if scale != 1.0:
        logits = logits * scale
    if softcap is not None:
        logits = torch.tanh(logits / softcap) * softcap
    loss = functional.cross_entropy(
        widened(logits).reshape(-1, logits.shape[-1]),
        labels.reshape(-1),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.view(labels.shape) if reduction == "none" else loss


class Criterion(NamedTuple):
    """Holds the settings of the loss, and launches its kernel with them."""

    ignore_index: int = -100
    label_smoothing: float = 0.0
    scale: float = 1.0
    softcap: float | None = None

    def checked(self) -> "Criterion":
        """Returns itself, or raises if a setting is out of range."""
        if not 0 <= self.label_smoothing <= 1:
            raise ArgumentError(
                f"label_smoothing is {self.label_smoothing}, but must lie in [0, 1]"
            )
        if self.softcap is not None and not self.softcap > 0:
            raise ArgumentError(f"softcap is {self.softcap}, but must be positive")
        return self

    def launch(
        self,
        logits: Tensor,
        labels: Tensor,
        losses: Tensor | None,
        dlogits: Tensor | None,
        dloss: Tensor | None,
    ) -> None:
        """Writes the rows' losses, the logits' gradient, or both."""
        ignore_index, smoothing, scale, softcap = self
        options = smoothing != 0, scale != 1, softcap is not None
        upstream = None if dloss is None else dloss.reshape(-1, 1)
        tensors = logits, labels, losses, dlogits, upstream
        builtin("cross_entropy")(*tensors, ignore_index, smoothing, scale, softcap, *options)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the rows' losses."""
        losses = dense_like(labels, torch.float32)
        self.launch(logits, labels, losses, None, None)
        return losses

    def plain_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the rows' losses from the reference."""
        return plain_cross_entropy(logits, labels, reduction="none", **self._asdict())

    def plain_gradient(self, logits: Tensor, labels: Tensor, dlosses: Tensor) -> Tensor | None:
        """Returns the logits' gradient, from ops that can be differentiated again."""
        return vjp(self.plain_losses, (logits, labels), (True, False), dlosses)[0]

    def consume(self, logits: Tensor, labels: Tensor, dloss: Tensor) -> Tensor:
        """Returns the rows' losses. The logits become their own gradient, in the same pass."""
        losses = dense_like(labels, torch.float32)
        self.launch(logits, labels, losses, logits, dloss)
        return losses

    def factor(self, labels: Tensor, divisor: Divisor) -> Tensor:
        """Returns 1 / divisor on the labels' device. None stands for the labels that count."""
        if divisor is None:
            divisor = (labels != self.ignore_index).sum()
        if not isinstance(divisor, Tensor):
            divisor = torch.full((), divisor, device=labels.device)
        return divisor.to(labels.device, torch.float32).reshape(()).reciprocal()


class _RowLosses(Op):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, criterion: Criterion) -> Tensor:
        ctx.save_for_backward(logits, labels)
        ctx.criterion = criterion
        return criterion.losses(logits, labels)

    @staticmethod
    def gradients(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels = ctx.saved_tensors
        dlogits = dense_like(logits)
        ctx.criterion.launch(logits, labels, None, dlogits, dlosses)
        return dlogits, None, None

    @staticmethod
    def plain_gradients(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.criterion.plain_gradient(*ctx.saved_tensors, dlosses), None, None


class _SummedLoss(Op):
    """Finds the logits' gradient while it reads them for the loss, so that they may change."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, factor: Tensor, rest: Any) -> Tensor:
        ctx.criterion, ctx.edge = rest
        losses, dlogits = dense_like(labels, torch.float32), dense_like(logits)
        ctx.criterion.launch(logits, labels, losses, dlogits, factor)
        ctx.save_for_backward(dlogits, labels, factor)
        return losses.sum() * factor

    @staticmethod
    def gradients(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dlogits = ctx.saved_tensors[0]
        if is_graph_retained():
            return scaled(dlogits, dloss, dlogits.dtype), None, None, None
        builtin("scale_all")([dlogits], dloss)  # It moves no memory if that is 1, as it often is.
        return dlogits, None, None, None

    @staticmethod
    def plain_gradients(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dlogits, labels, factor = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return (dlogits * dloss.reshape(1)).to(dlogits.dtype), None, None, None
        # The gradient is softmax less the label, which gives the logits back but for a shift.
        is_label = torch.arange(dlogits.shape[1], device=labels.device) == labels[:, None]
        softmax = (dlogits.float() / factor).nan_to_num() + is_label
        logits = softmax.clamp(min=torch.finfo(torch.float32).tiny).log() + ctx.edge
        dlosses = by_row(dloss, factor, labels)
        return ctx.criterion.plain_gradient(logits, labels, dlosses), None, None, None


def by_row(dloss: Tensor, factor: Tensor | None, labels: Tensor) -> Tensor:
    """Returns the gradient of each row's loss, from that of their sum times any factor."""
    return (dloss if factor is None else dloss * factor).expand(len(labels))


def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `x * factor` in this dtype, rounded once."""
    # A factor without axes would first be rounded to x's dtype.
    return torch.mul(x, factor.reshape(1), out=dense_like(x, dtype))


def model_loss(logits: Tensor, labels: Tensor, divisor: Divisor, ignore_index: int) -> Tensor:
    """Returns the summed loss over `divisor`. As in stock, the logits may change afterwards."""
    criterion = Criterion(ignore_index)
    factor, is_recorded = criterion.factor(labels, divisor), route(logits) != BARE
    logits, labels = as_rows(logits, labels)
    if not is_recorded:
        return criterion.losses(logits, labels).sum() * factor
    if logits.dtype is torch.float16:  # The gradient underflows unless it waits for the loss scale.
        losses: Tensor = _RowLosses.record(logits.clone(), labels, criterion)
        return losses.sum() * factor
    loss: Tensor = _SummedLoss.record(logits, labels, factor, (criterion, shadow_of(logits)))
    return loss


def as_rows(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Flattens `x` to a matrix and the labels to a vector, which must be as long."""
    if x.dim() == 0 or x.shape[:-1].numel() != labels.numel():
        raise ArgumentError(
            f"each row of {list(x.shape)} needs a label, but the labels are {list(labels.shape)}"
        )
    return x.reshape(-1, x.shape[-1]), labels.reshape(-1)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """Returns the f32 loss of `softcap * tanh(scale * logits / softcap)`, over the last axis.

    The logits are left as they are. A label outside the classes makes its loss NaN.
    """
    criterion = Criterion(ignore_index, label_smoothing, scale, softcap).checked()
    how = route(logits, labels)
    if how == ARRAYS:
        return on_arrays(cross_entropy, logits, labels, reduction=reduction, **criterion._asdict())
    if how == REFERENCE:
        return plain_cross_entropy(logits, labels, reduction=reduction, **criterion._asdict())
    rows = as_rows(logits, labels)
    losses = criterion.losses(*rows) if how == BARE else _RowLosses.record(*rows, criterion)
    if reduction == "none":
        return losses.view(labels.shape)
    return losses.sum() * criterion.factor(labels, DIVISORS[reduction])
