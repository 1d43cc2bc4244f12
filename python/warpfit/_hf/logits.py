"""Keeps logits that are too large to store, and their gradient, as the way to compute them.

Both have their usual places in autograd's graph. Whoever reads either, as a hook does, gets its
elements. If nobody does, the head's gradients come from the loss, a chunk of logits at a time.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from warpfit._compat import capture
from warpfit._compat.lazy_tensor import TO_COPY, LazyTensor
from warpfit._compat.modes import is_graph_retained
from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._core import runtime
from warpfit._hf import calls, logits_memory
from warpfit._ops.cross_entropy import Criterion, Divisor, by_row
from warpfit._ops.head import Head
from warpfit._ops.linear import as_autocast
from warpfit._ops.mirror import Mirror
from warpfit._ops.routing import REFERENCE, Op, route

aten = torch.ops.aten

_MULTIPLY, _DIVIDE = aten.mul.Tensor, aten.div.Tensor
_TANH, _CAST = aten.tanh.default, aten.to.dtype
_Step = tuple[Any, ...]  # an op, and its arguments after the logits
_Gradients = tuple[Tensor | None, ...]


def lazy_forward(head: nn.Linear, hidden: Tensor) -> Tensor:
    """Stands in for the head's `forward`, and returns lazy logits if they would strain memory."""
    weight, bias = head.weight, head.bias
    operands = as_autocast(hidden, weight, bias)
    is_usual = (
        route(hidden, weight, bias) != REFERENCE
        and hidden.dtype in KERNEL_DTYPES
        and hidden.dim() > 1
        and hidden.shape[-1] == weight.shape[-1]
        and len({(x.dtype, x.device) for x in operands if x is not None}) == 1
        and runtime.unavailable(hidden.device) is None
    )
    tokens = hidden.shape[:-1].numel()
    rows = logits_memory.chunk_rows(tokens, operands[1], head) if is_usual else None
    if rows is None:
        return functional.linear(*operands)
    # The logits may be read after the weights have changed, which no version counter need show.
    mirror = logits_memory.mirror_of(weight, head) if operands[1] is weight else None
    exposed: list[Any] = [hidden, None if mirror else weight, bias]
    own = [
        x if x is None else x.detach().clone() if x is given else x.detach()
        for x, given in zip(operands, exposed, strict=True)
    ]
    trained = tuple(x is not None and x.requires_grad for x in operands)
    projection = _Projection(
        weakref.ref(head), own, mirror, trained, rows, capture.capturing(hidden.device)
    )
    if (call := calls.current.get()) is not None:
        call.has_deferred_logits = True
    logits: Tensor = _LazyLinear.apply(*operands, projection)
    return logits


@dataclass(eq=False)
class _Projection:
    head: "weakref.ref[nn.Linear]"
    tensors: list[Any]  # copies of the hidden states, the weight and the bias
    mirror: Mirror | None  # With one, the weight is no copy.
    are_trained: tuple[bool, ...]
    chunk_rows: int
    is_captured: bool

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns them as they were when the head was called."""
        hidden, weight, bias = self.tensors
        return hidden, weight if self.mirror is None else self.mirror.values(weight), bias


@dataclass
class _Recipe:
    source: _Projection | Tensor  # The elements take the projection's place once they are read.
    steps: tuple[_Step, ...]


class LazyLogits(LazyTensor):
    """Stands for the head's output, after any scaling, soft cap and cast that followed it."""

    recipe: _Recipe

    def value(self) -> Tensor:
        source = self.recipe.source
        if isinstance(source, Tensor):
            return source
        if (head := source.head()) is not None:
            logits_memory.read_heads.add(head)
        with torch.autocast(self.device.type, enabled=False):
            value = functional.linear(*source.operands())
        for op, *arguments in self.recipe.steps:
            value = op(value, *arguments)
        # Each replay of a graph renews the operands, but not what was computed outside it.
        if not source.is_captured or capture.capturing(self.device):
            self.recipe.source = value
        return value

    def deferred(self, op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        recipe, dtype = self.recipe, self.dtype
        if isinstance(recipe.source, Tensor):
            return None
        if op is aten.detach.default:
            return LazyLogits(self.shape, dtype, self.device, recipe=recipe)
        if op is aten.clone.default and not kwargs:
            steps = recipe.steps
        elif op is _TANH or (op in (_MULTIPLY, _DIVIDE) and isinstance(args[0], int | float)):
            steps = (*recipe.steps, (op, *args))
        elif op is TO_COPY and self._only_widens(kwargs):
            dtype = torch.float32
            steps = (*recipe.steps, (_CAST, dtype))
        else:
            return None
        return LazyLogits(self.shape, dtype, self.device, recipe=_Recipe(recipe.source, steps))

    def _only_widens(self, options: dict[str, Any]) -> bool:
        unchanged = {"dtype": torch.float32, "device": self.device, "layout": torch.strided}
        return "dtype" in options and options.items() <= unchanged.items()

    def criterion(self, ignore_index: int) -> Criterion | None:
        """Returns the loss whose kernel also does what came after the head, if there is one."""
        if isinstance(self.recipe.source, Tensor):  # Whoever has read them may have changed them.
            return None
        steps = list(self.recipe.steps)
        while steps and steps[-1][0] is _CAST:
            steps.pop()
        softcap = None
        if [step[0] for step in steps[-3:]] == [_DIVIDE, _TANH, _MULTIPLY]:
            softcap = steps[-1][1]
            if not softcap == steps[-3][1] > 0:
                return None
            del steps[-3:]
        if not steps:
            return Criterion(ignore_index, softcap=softcap)
        if len(steps) == 1 and steps[0][0] in (_MULTIPLY, _DIVIDE) and steps[0][1] > 0:
            op, factor = steps[0]
            return Criterion(ignore_index, 0.0, factor if op is _MULTIPLY else 1 / factor, softcap)
        return None


class _LazyGradient(LazyTensor):
    """Stands for the loss's gradient, on its way back through the steps that followed the head."""

    steps: tuple[_Step, ...]  # those that it has yet to pass
    of_operands: Callable[[], _Gradients] | None  # None once someone has had the elements
    compute: Callable[[], Tensor]

    def value(self) -> Tensor:
        self.of_operands = None
        return self.compute()

    def deferred(self, op: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        if self.of_operands is None or not self.steps or not _is_adjoint(self.steps[-1], op, args):
            return None

        compute = functools.cache(lambda: op(self.value(), *args, **kwargs))
        fields = {"steps": self.steps[:-1], "compute": compute, "of_operands": self.of_operands}
        return _LazyGradient(self.shape, kwargs.get("dtype", self.dtype), self.device, **fields)


def _is_adjoint(step: _Step, op: Any, args: tuple[Any, ...]) -> bool:
    if step[0] is _TANH:
        return op is aten.tanh_backward.default
    if step[0] is _CAST:
        return op is TO_COPY
    return op is step[0] and isinstance(args[0], int | float) and args[0] == step[1]


class _LazyLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, _: Any, projection: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        shape = (*hidden.shape[:-1], weight.shape[0])
        return LazyLogits(shape, hidden.dtype, hidden.device, recipe=_Recipe(projection, ()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> _Gradients:
        if grad is None:
            return None, None, None, None
        hidden, weight = ctx.saved_tensors
        if type(grad) is _LazyGradient and grad.of_operands is not None and not grad.steps:
            dhidden, *others = grad.of_operands()
            return None if dhidden is None else dhidden.view(hidden.shape), *others, None
        rows = grad.reshape(-1, len(weight))
        needs_hidden, needs_weight, needs_bias, _ = ctx.needs_input_grad
        return (
            grad @ weight if needs_hidden else None,
            rows.T @ hidden.reshape(-1, hidden.shape[-1]) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
            None,
        )


class _ChunkedLoss(Op):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, head: Head, factor: Tensor) -> Tensor:
        trained = logits.recipe.source.are_trained  # type: ignore[union-attr]
        loss, early = head.loss(factor, trained if ctx.needs_input_grad[0] else ())
        # No saved tensors, since hooks on those would read the logits.
        ctx.held = [logits, head, factor, early]
        return loss

    @staticmethod
    def gradients(ctx: Any, dloss: Tensor) -> _Gradients:
        logits, head, factor, early = _taken(ctx)
        recipe, form = logits.recipe, (logits.shape, logits.dtype, logits.device)

        @functools.cache
        def compute() -> Tensor:
            # This runs below autograd, where only the kernel can differentiate.
            rows = LazyLogits(*form, recipe=copy.copy(recipe)).value().view(len(head.labels), -1)
            Criterion(head.criterion.ignore_index).consume(rows, head.labels, dloss * factor)
            return rows.view(logits.shape)

        rest = functools.partial(head.gradients, dloss, factor, recipe.source.are_trained, early)
        gradient = _LazyGradient(*form, steps=recipe.steps, compute=compute, of_operands=rest)
        return gradient, None, None

    @staticmethod
    def plain_gradients(ctx: Any, dloss: Tensor) -> _Gradients:
        logits, head, factor, _ = _taken(ctx)
        with torch.enable_grad():
            dense = logits.clone().plain()
        criterion = Criterion(head.criterion.ignore_index)
        dlosses = by_row(dloss, factor, head.labels)
        return criterion.plain_gradient(dense, head.labels, dlosses), None, None


def _taken(ctx: Any) -> list[Any]:
    held = [*ctx.held]
    if not held:
        raise RuntimeError("Trying to backward through the graph a second time")
    if not is_graph_retained():
        ctx.held.clear()
    return held


def chunked_loss(
    logits: LazyLogits, labels: Tensor, divisor: Divisor, criterion: Criterion
) -> Tensor:
    """Returns the summed loss that `logits.criterion` has given, over `divisor`."""
    projection: Any = logits.recipe.source
    hidden, weight, bias = projection.operands()
    rows = hidden.reshape(-1, hidden.shape[-1])
    head = Head(rows, weight, bias, labels, criterion, projection.chunk_rows)
    # The clone keeps the recipe, whatever the caller goes on to do to the logits.
    loss: Tensor = _ChunkedLoss.record(logits.clone(), head, criterion.factor(labels, divisor))
    return loss
