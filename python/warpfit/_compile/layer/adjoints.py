"""Gives each step that a segment may hold the lines of its forward and of its backward."""

import copy
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._ir.graph import aten
from warpfit._ir.literals import as_tuple
from warpfit._ir.plan import Buffer, Step
from warpfit._ops.gemm import input_gradient, product, weight_gradient
from warpfit._ops.layout import Layout
from warpfit._ops.linear import linear
from warpfit._ops.spec import OpSpec

if TYPE_CHECKING:
    from warpfit._compile.layer.segments import Segment

Rule = Callable[["Segment", Any], None]

# What each does to its gradient, from its operand's shape and its other arguments.
VIEWS = {
    aten.reshape.default: ".reshape({shape})",
    aten.transpose.int: ".transpose{rest}",
    aten.contiguous.default: "",
}


def rule_for(step: Step) -> Rule | None:
    """Returns the function that writes the step into a segment, if there is one."""
    tensors = [x for x in (*step.reads, *step.writes) if x is not step.kwargs.get("padding")]
    if not step.writes or not all(getattr(x, "dtype", None) in KERNEL_DTYPES for x in tensors):
        return None
    operands: list[Any] = [*step.args, None, None]
    target, (x, y) = step.target, operands[:2]
    if target is linear:
        return _gemms if len(x.shape) == 2 and step.kwargs.keys() <= {"padding"} else None
    if isinstance(target, OpSpec):
        return _kernel if target.backward is not None else None
    if step.kwargs or not isinstance(x, Buffer):
        return None
    if target is aten.split_with_sizes.default:
        return _split if None not in step.results else None
    if target in VIEWS or (target is aten.to.dtype and not any(step.args[2:])):
        return _view_or_cast
    if target is aten.add.Tensor:
        return _add if getattr(y, "shape", None) == x.shape else None
    is_number = type(y) in (int, float) or getattr(y, "shape", None) in ((), (1,))
    is_scaling = target is aten.mul.Tensor and is_number and x.shape == step.results.shape
    return _scale if is_scaling and x.dtype == step.results.dtype else None


def dependencies(step: Step) -> Iterator[tuple[Buffer, Any]]:
    """Yields each result of the step with the operands that it depends on."""
    if step.target is linear:
        x, weights, biases, residual = step.args
        triples = zip(_results(step), weights, biases, strict=True)
        yield from ((y, (x, *own, residual)) for y, *own in triples if y is not None)
    else:
        yield from ((y, step.args) for y in step.writes)


def _results(step: Step) -> list[Any]:
    return step.results if isinstance(step.results, list) else [step.results]


def _view_or_cast(segment: "Segment", step: Step) -> None:
    (x, *rest), y = step.args, step.results
    segment.run(y, segment.text(step))
    back = VIEWS.get(step.target, "").format(shape=segment.text(x.shape), rest=tuple(rest))
    segment.give(x, segment.grad(y) + back, dtype=y.dtype)


def _split(segment: "Segment", step: Step) -> None:
    def filled(y: Buffer) -> str:
        shape, dtype, device = map(segment.text, (y.shape, y.dtype, y.device))
        zeros = f"torch.zeros({shape}, dtype={dtype}, device={device})"
        return f"{zeros} if {segment.grad(y)} is None else {segment.grad(y)}"

    x, _, dim = step.args
    segment.run(step.results, segment.text(step))
    segment.give(x, f"torch.cat([{', '.join(map(filled, step.results))}], {dim})")


def _add(segment: "Segment", step: Step) -> None:
    segment.run(step.results, segment.text(step))
    for term in step.args:
        segment.give(term, segment.grad(step.results), dtype=step.results.dtype)


def _scale(segment: "Segment", step: Step) -> None:
    x, factor = step.args
    segment.run(step.results, segment.text(step))
    segment.require_constant(factor)
    segment.give(x, f"{segment.grad(step.results)}.mul({segment.save(factor, x)})")


def _gemms(segment: "Segment", step: Step) -> None:
    (x, weights, biases, residual), text = step.args, segment.text
    padding = step.kwargs.get("padding")
    used = [
        each for each in zip(_results(step), weights, biases, strict=True) if each[0] is not None
    ]
    grads = as_tuple(segment.grad(y) for y, *_ in used)
    matrices = as_tuple(segment.save(weight, x) for _, weight, _ in used)
    segment.give(residual, segment.grad(used[0][0]))
    total = f"{text(padding)}, {segment.grad(x)}, {segment.owns_gradient(x)}"
    segment.set_gradient(x, f"{text(input_gradient)}({grads}, {matrices}, {total})", "")
    for y, weight, bias in used:
        segment.run(y, text(Step(product, (x, weight, bias, residual, padding))))
        dy, rows, matrix = segment.grad(y), segment.save(x, weight), segment.save(weight, x)
        dweight = f"{text(weight_gradient)}({matrix}, {dy}, {rows}, {text(padding)})"
        segment.step_back(f"found = {dweight} if {segment.wanted(weight)} else None")
        segment.give(weight, "found", "found")
        segment.give(bias, f"{dy}.sum(0)", dy)
    segment.step_back("del found")


def _kernel(segment: "Segment", step: Step) -> None:
    spec, text = step.target, segment.text
    operands = dict(zip(spec.names[: spec.tensors], step.args, strict=False))
    segment.require_constant(*map(operands.get, spec.constants))
    learned = [None if name in spec.constants else x for name, x in operands.items()]
    results = step.results
    if spec.saved_result is not None and spec.results > 1:  # It may have no other reader.
        results = [each or copy.copy(step.writes[0]) for each in results]
    segment.run(results, f"{text(spec)}.forward(builtin, {', '.join(map(text, step.args))})")
    saved = spec.saved(
        step.args, results, lambda x: segment.remember(f"{text(Layout)}.of({text(x)})")
    )
    needs, dy = as_tuple(map(segment.wanted, learned)), [*map(segment.grad, _results(step))]
    arguments = [needs, as_tuple(dy) if spec.results > 1 else dy[0]]
    arguments += [segment.save(each, *learned) for each in saved]
    segment.step_back(f"found = {text(spec)}.gradients({', '.join(arguments)})")
    is_mixed = len({each.dtype for each in (*step.reads, *step.writes)}) > 1
    for index, x in enumerate(learned):
        if x is not None:
            cast = f".to(dtype={x.dtype})" if is_mixed else ""
            segment.give(x, f"found[{index}]{cast}", f"found[{index}]")
    segment.step_back("del found")
