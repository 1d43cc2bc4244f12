"""Puts registered templates in place of the steps that their references trace to.

A first trace, at the sizes that were checked, only finds the operands. The reference is then traced
again for those very operands, and must give the same steps with the same constants.
"""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from warpfit._compat.fake_tensors import FakeTensorMode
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
    replace,
    value,
)
from warpfit._ir.rules import Rule, applying, matches
from warpfit._ops.patterns import Call, Capture, Pattern
from warpfit._ops.registered import find

# What stands for a float scalar and for a length: numbers that no model or reference holds.
_FIRST_MARK, _FIRST_LENGTH = 0.7391018, 1009

_Traced = tuple[list[Node], Node]  # a reference's inputs and its result


def substitute(graph: fx.Graph) -> None:
    """Calls each registered template where the graph computes what its reference does."""
    devices = {value(node).device for node in graph.nodes if is_tensor(node)}
    for name, entry in registry.entries().items():
        try:
            find(name)
        except Error as error:
            ledger.decline(f"the registered template {name}", error, calls=0)
            continue
        for device in (each for each in devices if each.type in entry.contract["devices"]):
            signatures = (_values(each, device) for each in entry.contract["signatures"])
            rules = (_rule(name, entry.contract, each) for each in signatures)
            applying(*filter(None, rules), backwards=True)(graph)


def can_be_found(name: str) -> bool:
    """Tells whether the reference is a chain of steps that a traced layer could hold."""
    contract = registry.entries()[name].contract
    return (
        _rule(name, contract, _values(contract["signatures"][0], torch.device("cpu"))) is not None
    )


def _values(signature: list[tuple[str, list[int]]], device: torch.device) -> list[Value]:
    return [Value(tuple(shape), getattr(torch, dtype), device) for dtype, shape in signature]


def _kind(described: Value) -> tuple[Any, ...]:
    return described.dtype, len(described.shape), described.device


def _rule(name: str, contract: dict[str, Any], signature: list[Value]) -> Rule | None:
    numbers, takes = contract["numbers"], contract["pairs"].values()
    marks = tuple(
        _FIRST_MARK + index / 97 if isinstance(number, float) and key in takes else number
        for index, (key, number) in enumerate(numbers.items())
    )
    if (traced := _traced(name, tuple(signature[:-1]), marks)) is None:
        return None

    def loosely(constant: Any) -> Capture:
        if type(constant) is float and constant in marks:
            return Capture(str(constant), lambda found: type(found) in (int, float))
        return Capture(None, lambda found: not isinstance(found, Value | Node))

    def apply(node: Node, /, **found: Any) -> bool:
        tensors = [found.get(each.name) for each in traced[0]]
        given = [found.get(str(m), n) for m, n in zip(marks, numbers.values(), strict=True)]
        kinds = [is_tensor(each) and _kind(value(each)) for each in (*tensors, node)]
        if kinds != [*map(_kind, signature)] or not _is_exact(name, node, tensors, tuple(given)):
            return False
        replace(node, insert(node, find(name), *tensors, *given, like=value(node)))
        return True

    return Rule(_pattern(traced[1], loosely, lambda *_: True), apply)


def _is_exact(name: str, result: Node, tensors: list[Any], numbers: tuple[Any, ...]) -> bool:
    lengths: dict[sympy.Symbol, int] = {}

    def concrete(thing: Any) -> Any:
        if isinstance(thing, Value):
            return thing._replace(shape=tuple(map(concrete, thing.shape)))
        if not isinstance(thing, Symbolic):
            return thing
        for symbol in thing.expression.free_symbols - lengths.keys():
            lengths[symbol] = sympy.nextprime(max([_FIRST_LENGTH, *lengths.values()]))
        number = thing.expression.subs(lengths)
        return int(number) if number.is_integer else float(number)

    def is_same(wanted: Any, found: Any) -> bool:
        return bool(wanted == concrete(found))

    if (traced := _traced(name, tuple(concrete(value(x)) for x in tensors), numbers)) is None:
        return False
    pattern = _pattern(traced[1], lambda x: Capture(None, functools.partial(is_same, x)), is_same)
    known = {each.name: tensor for each, tensor in zip(traced[0], tensors, strict=True)}
    return next(matches(pattern, result, known), None) is not None


def _pattern(end: Node, constant: Callable[[Any], Pattern], fits: Callable[..., bool]) -> Any:
    """Makes a pattern of a graph. `fits` compares the Values of two nodes."""

    @functools.cache
    def of_node(node: Node) -> Pattern:
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), of)
        inner = None if node.op == "placeholder" else Call(node.target, args, kwargs)
        test = functools.partial(fits, value(node)) if is_tensor(node) else lambda _: True
        return Capture(node.name, test, inner)

    def of(operand: Any) -> Any:
        return of_node(operand) if isinstance(operand, Node) else constant(operand)

    return of_node(end)


@functools.lru_cache(maxsize=256)
def _traced(name: str, operands: tuple[Any, ...], numbers: tuple[Any, ...]) -> _Traced | None:
    try:
        with FakeTensorMode(), torch.inference_mode(False), torch.no_grad():
            fakes = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in operands]
            tracing = make_fx(lambda *x: find(name).reference(*x, *numbers), pre_dispatch=True)
            with torch.autocast(operands[0].device.type, enabled=False):
                graph = tracing(*fakes).graph
        canonicalise(graph)
    except Exception:
        return None
    end: Any = graph.output_node().all_input_nodes[0]
    end = end.args[0] if calls(end, aten.contiguous.default) else end
    is_pure = end.op == "call_function" and not any(map(has_effect, list(graph.nodes)[:-1]))
    return (list(graph.find_nodes(op="placeholder")), end) if is_pure else None
