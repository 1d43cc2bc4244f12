"""Puts registered templates in place of the steps that their references trace to.

A first trace, at the sizes that were checked, only finds the operands. The reference is then traced
again for those very operands, and must give the same steps with the same constants.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from warpfit._compile import kernels
from warpfit._core import ledger, registry
from warpfit._core.errors import Error
from warpfit._ir.canonical import canonicalise
from warpfit._ir.graph import (
    Symbolic,
    Value,
    aten,
    calls,
    has_effect,
    insert,
    is_tensor,
    live,
    replace,
    value,
)
from warpfit._ops.registered import Registered, find
from warpfit._trace.tracer import Refused

# What stands for a float scalar and for a length: numbers that no model or reference holds.
_FIRST_MARK, _FIRST_LENGTH = 0.7391018, 1009

Bindings = dict[Any, Any]  # from a pattern's nodes and marks to a graph's nodes and numbers


def substitute(graph: fx.Graph) -> None:
    for name, result, operands in found_in(graph):
        replace(result, insert(result, kernels.registered, name, *operands, like=value(result)))


def found_in(graph: fx.Graph) -> Iterator[tuple[str, Node, list[Any]]]:
    """A template's name, a node that it computes, and its operands."""
    for name in registry.entries():
        try:
            op = find(name)
        except Error as error:
            ledger.decline(f"the registered template {name}", error, calls=0)
            continue
        for node in live(graph, backwards=True):
            if node.op == "call_function" and is_tensor(node):
                yield from ((name, node, x) for x in itertools.islice(_matches(op, node), 1))


def can_be_found(name: str) -> bool:
    """Whether the reference is a chain of steps that a traced layer could hold."""
    op = find(name)
    *inputs, _ = _values(op.contract["signatures"][0], torch.device("cpu"))
    return _pattern(op, tuple(inputs), tuple(op.contract["numbers"].values()))[1] is not None


def _values(signature: list[tuple[str, list[int]]], device: torch.device) -> list[Value]:
    return [Value(tuple(shape), getattr(torch, dtype), device) for dtype, shape in signature]


def _matches(op: Registered, result: Node) -> Iterator[list[Any]]:
    contract, device = op.contract, value(result).device
    numbers, takes = contract["numbers"], contract["pairs"].values()
    marks = tuple(
        _FIRST_MARK + index / 97 if isinstance(number, float) and name in takes else number
        for index, (name, number) in enumerate(numbers.items())
    )
    for signature in contract["signatures"] if device.type in contract["devices"] else ():
        *checked, output = _values(signature, device)
        if _kind(output) != _kind(value(result)):
            continue
        inputs, end = _pattern(op, tuple(checked), marks)
        for found in _Matcher(marks).bindings(end, result, {}):
            tensors = [found.get(each) for each in inputs]
            if not all(map(is_tensor, tensors)):
                continue
            values = [value(each) for each in tensors]  # type: ignore[arg-type]
            given = tuple(found.get(m, n) for m, n in zip(marks, numbers.values(), strict=True))
            is_checked = list(map(_kind, values)) == list(map(_kind, checked))
            if is_checked and _is_exact(op, result, tensors, given):
                yield [*tensors, *given]


def _is_exact(op: Registered, result: Node, tensors: list[Any], numbers: tuple[Any, ...]) -> bool:
    matcher = _Matcher(None)
    inputs, end = _pattern(op, tuple(matcher.concrete(value(each)) for each in tensors), numbers)
    known = dict(zip(inputs, tensors, strict=False))
    return next(matcher.bindings(end, result, known), None) is not None


def _kind(described: Value) -> tuple[Any, ...]:
    return described.dtype, len(described.shape), described.device


@functools.lru_cache(maxsize=256)
def _pattern(
    op: Registered, operands: tuple[Value, ...], numbers: tuple[Any, ...]
) -> tuple[list[Node], Node | None]:
    """The inputs and the result of the reference's graph; no result if it has none."""
    try:
        with FakeTensorMode(), torch.inference_mode(False), torch.no_grad():
            shapes: list[Any] = [each.shape for each in operands]
            fakes = [
                torch.empty(shape, dtype=each.dtype, device=each.device)
                for shape, each in zip(shapes, operands, strict=True)
            ]
            with torch.autocast(operands[0].device.type, enabled=False):
                traced = make_fx(lambda *x: op.by_reference(*x, *numbers), pre_dispatch=True)(
                    *fakes
                )
        graph = traced.graph
        canonicalise(graph)
    except (Exception, Refused):
        return [], None
    end: Any = graph.output_node().all_input_nodes[0]
    end = end.args[0] if calls(end, aten.contiguous.default) else end
    is_pure = end.op == "call_function" and not any(map(has_effect, list(graph.nodes)[:-1]))
    return list(graph.find_nodes(op="placeholder")), end if is_pure else None


class _Matcher:
    """Given `marks`, it binds those and overlooks all other constants. Without, all must agree."""

    def __init__(self, marks: Sequence[Any] | None) -> None:
        self._marks = marks
        self._lengths: dict[sympy.Symbol, int] = {}

    def concrete(self, thing: Any) -> Any:
        if isinstance(thing, Value):
            return thing._replace(shape=tuple(map(self.concrete, thing.shape)))
        if not isinstance(thing, Symbolic):
            return thing
        for symbol in thing.expression.free_symbols - self._lengths.keys():
            self._lengths[symbol] = sympy.nextprime(max([_FIRST_LENGTH, *self._lengths.values()]))
        number = thing.expression.subs(self._lengths)
        return int(number) if number.is_integer else float(number)

    def bindings(self, wanted: Any, found: Any, known: Bindings) -> Iterator[Bindings]:
        """Each way to extend `known` so that the pattern's part stands for the graph's."""
        if isinstance(wanted, Node):
            yield from self._of_node(wanted, found, known)
        elif isinstance(found, Node):
            return
        elif isinstance(wanted, list | tuple):
            if isinstance(found, list | tuple) and len(found) == len(wanted):
                yield from self._of_all(list(zip(wanted, found, strict=True)), known)
        elif self._marks is None:
            if wanted == self.concrete(found):
                yield known
        elif type(wanted) is not float or wanted not in self._marks:
            yield known
        elif type(found) in (int, float) and known.get(wanted, found) == found:
            yield known | {wanted: found}

    def _of_node(self, wanted: Node, found: Any, known: Bindings) -> Iterator[Bindings]:
        if wanted in known:
            if known[wanted] is found:
                yield known
        elif wanted.op == "placeholder":
            if is_tensor(found):
                yield known | {wanted: found}
        elif calls(found, wanted.target) and wanted.kwargs.keys() == found.kwargs.keys():
            is_exact = self._marks is None and is_tensor(wanted)
            if is_exact and value(wanted) != self.concrete(value(found)):
                return
            keywords = [(each, found.kwargs[name]) for name, each in wanted.kwargs.items()]
            commutes = calls(found, aten.add.Tensor, aten.mul.Tensor) and not found.kwargs
            for args in itertools.permutations(found.args) if commutes else [found.args]:
                pairs = [(wanted.args, args), *keywords]
                yield from self._of_all(pairs, known | {wanted: found})

    def _of_all(self, pairs: list[tuple[Any, Any]], known: Bindings) -> Iterator[Bindings]:
        if not pairs:
            yield known
            return
        for extended in self.bindings(*pairs[0], known):
            yield from self._of_all(pairs[1:], extended)
