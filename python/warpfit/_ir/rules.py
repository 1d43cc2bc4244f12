"""Matches the patterns of `_ops/patterns.py` in a graph, and applies rules where they match."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx
from torch.fx import Node

from warpfit._compat.schemas import OpOverload
from warpfit._ir.graph import aten, calls, columns, described, is_tensor, live, narrow, value
from warpfit._ops.patterns import Call, Capture, Either, Given, Pattern

Bindings = dict[str, Any]
Pass = Callable[[fx.Graph], None]


class Rule(NamedTuple):
    """Calls `apply(node, **bindings)` for the pattern's matches, until that returns True."""

    pattern: Any
    apply: Callable[..., bool | None]
    through_casts: bool = False


def rule(pattern: Pattern) -> Callable[[Callable[..., bool | None]], Rule]:
    """Makes a rule of a function that changes the graph where it can, and then returns True."""
    return lambda apply: Rule(pattern, apply)


def applying(*rules: Rule, backwards: bool = False) -> Pass:
    """Makes the pass that tries the rules on each node, until one has applied."""

    def run(graph: fx.Graph) -> None:
        for node in live(graph, backwards=backwards):
            if node.op != "output":
                any(
                    each.apply(node, **found)
                    for each in rules
                    for found in matches(each.pattern, node, {}, each.through_casts)
                )

    return run


def matches(
    pattern: Any, found: Any, known: Bindings, through_casts: bool = False
) -> Iterator[Bindings]:
    """Yields each way to extend `known` so that the pattern stands for a node or an argument.

    With `through_casts`, casts between floats are overlooked, and a tensor is first taken as it
    was before it was widened.
    """
    if isinstance(pattern, Call):
        while through_casts and _is_float_cast(found):
            found = found.args[0]
        for pairs in _operand_pairs(pattern, found):
            yield from _match_all(pairs, known, through_casts)
    elif isinstance(pattern, Capture):
        is_widened = through_casts and narrow(found) is not found
        for each in (narrow(found), found) if is_widened else (found,):
            yield from _captured(pattern, each, known, through_casts)
    elif isinstance(pattern, Either):
        for option in pattern.options:
            yield from matches(option, found, known, through_casts)
    elif isinstance(pattern, Given):
        yield from matches(pattern.inner, found, {**known, **pattern.settings}, through_casts)
    elif isinstance(pattern, list | tuple):
        if isinstance(found, list | tuple) and len(found) == len(pattern):
            yield from _match_all(list(zip(pattern, found, strict=True)), known, through_casts)
    elif pattern == found:
        yield known


def _captured(pattern: Capture, found: Any, known: Bindings, *mode: bool) -> Iterator[Bindings]:
    if pattern.name in known:
        if known[pattern.name] == found:
            yield known
    elif pattern.test(described(found)):
        known = known if pattern.name is None else {**known, pattern.name: found}
        yield from [known] if pattern.inner is None else matches(pattern.inner, found, known, *mode)


def _match_all(pairs: Sequence[Any], known: Bindings, *mode: bool) -> Iterator[Bindings]:
    if not pairs:
        yield known
        return
    for extended in matches(pairs[0][0], pairs[0][1], known, *mode):
        yield from _match_all(pairs[1:], extended, *mode)


def _operand_pairs(pattern: Call, node: Any) -> Iterator[list[tuple[Any, Any]]]:
    if pattern.op == "columns":
        if (part := columns(node)) is not None:
            yield [(pattern.args[0], part.of)]
        return
    if not isinstance(node, Node) or node.op != "call_function":
        return
    name = node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else None
    if pattern.op not in (name, node.target) or len(pattern.args) > len(node.args):
        return
    # A keyword of an ATen op changes its arithmetic, and so the pattern has to know it.
    keywords = {key for key, x in node.kwargs.items() if x != (1 if key == "alpha" else None)}
    if name is None or keywords <= pattern.kwargs.keys():
        named = [(each, node.kwargs.get(key)) for key, each in pattern.kwargs.items()]
        commutes = calls(node, aten.add.Tensor, aten.mul.Tensor) and not keywords
        for args in itertools.permutations(node.args) if commutes else [node.args]:
            yield [*zip(pattern.args, args, strict=False), *named]


def _is_float_cast(node: Any) -> bool:
    is_cast = calls(node, aten.to.dtype) and not node.kwargs and not any(node.args[2:])
    return is_cast and all(
        is_tensor(each) and value(each).dtype.is_floating_point for each in (node, node.args[0])
    )
