"""Writes the steps of a plan as the cheapest straight-line Python."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from warpfit._compat.schemas import OpOverload
from warpfit._compat.symbolic import as_python
from warpfit._ir.calls import LiveCall
from warpfit._ir.graph import Symbolic, aten
from warpfit._ir.literals import as_tuple, is_literal, is_name, literal
from warpfit._ir.plan import Buffer, Step, Variable

# These have a method or a function with the same arguments, at half the cost of `torch.ops`.
_METHODS = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default),
    *(aten.matmul.default, aten.sigmoid.default, aten.tanh.default, aten.softmax.int),
    *(aten.reshape.default, aten.transpose.int, aten.permute.default, aten.unsqueeze.default),
    *(aten.expand.default, aten.split_with_sizes.default, aten.contiguous.default),
}
_FUNCTIONS = {
    *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default),
    *(aten.cat.default, aten.full.default, aten.dropout.default, aten.layer_norm.default),
    aten._foreach_copy_.default,
}


class Emitter:
    """Gives each variable a name. A subclass says how its source gets at other objects."""

    def __init__(self, names: Mapping[Any, str]) -> None:
        self._names: dict[Any, str] = dict(names)

    def refer(self, thing: Any) -> str:
        """Writes an expression for an object that has no literal, such as a function."""
        raise NotImplementedError

    def body(self, steps: Sequence[Step], kept: Collection[Variable]) -> list[str]:
        """Writes the steps, and frees each variable that is not kept after its last use."""
        last_use = {each: step for step in steps for each in (*step.writes, *step.reads)}
        lines = []
        for step in steps:
            lines += self.statement(step)
            used = dict.fromkeys((*step.reads, *step.writes))
            spent = [each for each in used if last_use[each] is step and each not in kept]
            if spent and step is not steps[-1]:  # The return frees the rest.
                lines.append(f"del {', '.join(map(self.text, spent))}")
        return lines

    def statement(self, step: Step) -> list[str]:
        """Writes one step."""
        return [self.assignment(step.results, self.text(step))]

    def assignment(self, results: Any, expression: str) -> str:
        """Writes the statement that gives the results their values."""
        return expression if results is None else f"{self._target(results)} = {expression}"

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Writes what stands between the brackets of a call."""
        keywords = [
            f"{key}={self.text(each)}" if is_name(key) else f"**{{{key!r}: {self.text(each)}}}"
            for key, each in kwargs.items()
        ]
        return ", ".join([*map(self.text, args), *keywords])

    def text(self, operand: Any) -> str:
        """Writes an operand as an expression."""
        if isinstance(operand, Variable):
            return self._names.setdefault(operand, f"t{len(self._names)}")
        if isinstance(operand, Step):
            return self._call(operand.target, operand.args, operand.kwargs)
        if isinstance(operand, Symbolic):
            return as_python(operand.expression)
        if isinstance(operand, torch.Size):
            return f"torch.Size({as_tuple(map(self.text, operand))})"
        if isinstance(operand, tuple):
            return as_tuple(map(self.text, operand))
        if isinstance(operand, list):
            return f"[{', '.join(map(self.text, operand))}]"
        if isinstance(operand, dict):
            items = (f"{literal(key)}: {self.text(each)}" for key, each in operand.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(operand, OpOverload) and all(map(is_name, str(operand).split("."))):
            is_fast = operand in _FUNCTIONS
            return f"torch.{operand.overloadpacket.__name__}" if is_fast else f"torch.ops.{operand}"
        return literal(operand) if is_literal(operand) else self.refer(operand)

    def _target(self, results: Any) -> str:
        if isinstance(results, list | tuple):
            return as_tuple(map(self._target, results))
        return "_" if results is None else self.text(results)

    def _call(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        if target is operator.getitem:
            return f"{self.text(args[0])}[{self.text(args[1])}]"
        if target is aten.to.dtype and not kwargs and not any(args[2:]):
            return f"{self.text(args[0])}.to(dtype={self.text(args[1])})"
        if isinstance(target, LiveCall):
            method = "" if target.method == "__call__" else f".{target.method}"
        elif target in _METHODS and isinstance(args[0], Buffer | Step):
            method = f".{target.overloadpacket.__name__}"
        else:
            return f"{self.text(target)}({self.arguments(args, kwargs)})"
        return f"{self.text(args[0])}{method}({self.arguments(args[1:], kwargs)})"
