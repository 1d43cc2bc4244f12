"""Derives rules from every OpSpec: for the steps that spell it, and for the ops that it fuses."""

import functools
from typing import Any

from torch import fx
from torch.fx import Node

from warpfit._compile.passes import probe
from warpfit._ir.graph import (
    aten,
    calls,
    described,
    insert,
    is_tensor,
    replace,
    steps_behind,
    unpack,
    value,
)
from warpfit._ir.rules import Bindings, Rule, applying, matches
from warpfit._ops import catalog
from warpfit._ops.patterns import Pattern, depth
from warpfit._ops.spec import OpSpec


def recognise(graph: fx.Graph) -> None:
    """Puts each op in place of the steps that spell it, where the probe confirms the match."""
    # A longer match ends later than those inside it, or at the same step.
    specs = [each for each in catalog.built_in().values() if each.spelling is not None]
    specs.sort(key=lambda each: depth(each.spelling), reverse=True)
    rules = (Rule(each.spelling, functools.partial(_spelled, each), True) for each in specs)
    applying(*rules, backwards=True)(graph)


def fuse(graph: fx.Graph) -> None:
    """Joins neighbouring ops into one launch. It stands where the last of them did."""
    specs = [each for each in catalog.built_in().values() if each.fusion]
    for spec in sorted(specs, key=lambda each: each.results):  # Those that store least come first.
        rules = (Rule(x, functools.partial(_fused, spec, x)) for x in reversed(spec.fusion))
        applying(*rules)(graph)


def arguments(spec: OpSpec, found: Bindings) -> list[Any] | None:
    """Returns the op's arguments for a match, or None if its kernel does not take them."""
    args = [found.get(name, default) for name, default in spec.defaults.items()]
    values = [*map(described, args)]
    return args if spec.accepts(*values) and (not spec.is_fused or spec.is_fused(*values)) else None


def _spelled(spec: OpSpec, node: Node, /, **found: Any) -> bool:
    if not is_tensor(node) or (args := arguments(spec, found)) is None:
        return False
    saves_nothing = spec.is_one_stock_kernel and not calls(node, aten.to.dtype)
    if (saves_nothing and value(node).device.type != "cpu") or not probe.confirms(node, spec, args):
        return False
    replace(node, insert(node, spec, *args, like=value(node)))
    return True


def _fused(spec: OpSpec, matched: Pattern, node: Node, /, **found: Any) -> bool:
    results = []
    for pattern in spec.fusion:
        result = node
        if pattern is not matched:
            near = (x for each in node.all_input_nodes for x in (each, *each.users) if x < node)
            pairs = ((x, more) for x in near for more in matches(pattern, x, found))
            result, found = next(pairs, (node, {}))
        results.append(result)
    if not found or (args := arguments(spec, found)) is None:
        return False
    steps = {step for result in results for step in steps_behind(result, args)}
    others = (user for step in steps - {*results} for user in step.users)
    readers = (user for result in results for user in result.users)
    if not steps.issuperset(others) or any(x < node and x not in steps for x in readers):
        return False
    if any(each in args for each in results):
        return False
    unpack(insert(node, spec, *args, like=None), results)
    return True
