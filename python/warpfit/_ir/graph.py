"""Gives passes the means to read and rewrite the canonical graph, which is an FX graph."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import fx
from torch.fx import Node

from warpfit._compat.schemas import OpOverload, is_erased, is_random, schema
from warpfit._ir.calls import LiveCall
from warpfit._ops.linear import linear
from warpfit._ops.spec import OpSpec

aten = torch.ops.aten


@dataclass(frozen=True)
class Symbolic:
    """Is a number that depends on the lengths of a call."""

    expression: Any
    traced: int = field(default=0, compare=False)  # what it was in the call that was traced


class Value(NamedTuple):
    """Describes a tensor in a graph."""

    shape: tuple[int | Symbolic, ...]
    dtype: torch.dtype
    device: torch.device


class Columns(NamedTuple):
    """Is a range of a tensor's last axis."""

    of: Node
    start: int
    stop: int


def value(node: Any) -> Value:
    """Returns the description of a node that is a tensor."""
    found: Value = node.meta["value"]
    return found


def described(operand: Any) -> Any:
    """Returns a tensor's Value, and any other operand as it is."""
    return value(operand) if is_tensor(operand) else operand


def is_tensor(node: Any) -> TypeGuard[Node]:
    """Tells whether an operand is a node that gives one tensor."""
    return isinstance(node, Node) and "value" in node.meta


def calls(node: Any, *targets: Any) -> TypeGuard[Node]:
    """Tells whether an operand is a node that calls one of the targets."""
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def count_results(node: Node) -> int | None:
    """Returns how many tensors the step gives, if that is a known number of several."""
    if calls(node, linear, aten.split_with_sizes.default):
        return len(node.args[1])  # type: ignore[arg-type]
    return node.target.results if isinstance(node.target, OpSpec) else None


def results(node: Node) -> list[Node]:
    """Returns the node, or if it gives several tensors, those that are used, in their order."""
    if is_tensor(node):
        return [node]
    items = (user for user in node.users if calls(user, operator.getitem))
    return sorted(items, key=lambda item: item.args[1])  # type: ignore[arg-type,return-value]


def is_last_dim(dim: Any, node: Node) -> bool:
    """Tells whether `dim` names the node's last axis."""
    return dim in (-1, len(value(node).shape) - 1)


def narrow(node: Any) -> Any:
    """Returns what a float32 tensor was widened from, or the operand itself."""
    is_wide = calls(node, aten.to.dtype) and value(node).dtype == torch.float32
    is_exact = is_wide and value(node.args[0]).dtype in (torch.float16, torch.bfloat16)
    return node.args[0] if is_exact else node


def columns(node: Any) -> Columns | None:
    """Reads a slice, or an item of a split, as a range of columns with fixed bounds."""
    args: Any = getattr(node, "args", ())
    if calls(node, aten.slice.Tensor):
        whole, dim, start, stop, step = args
        width: Any = value(whole).shape[-1]
        is_static = all(isinstance(bound, int | None) for bound in (start, stop, width))
        if is_static and step == 1 and is_last_dim(dim, whole):
            return Columns(whole, *slice(start, stop).indices(width)[:2])
    elif calls(node, operator.getitem) and calls(args[0], aten.split_with_sizes.default):
        split: Any = args[0].args
        whole, sizes, dim = split
        if is_last_dim(dim, whole) and all(isinstance(size, int) for size in sizes):
            return Columns(whole, sum(sizes[: args[1]]), sum(sizes[: args[1] + 1]))
    return None


def steps_behind(node: Node, operands: Sequence[Any]) -> set[Node]:
    """Returns the steps that compute the node from those operands."""
    inputs = (each for each in node.all_input_nodes if each not in operands)
    return {node}.union(*(steps_behind(each, operands) for each in inputs))


def insert(
    before: Node, target: Callable[..., Any], *args: Any, like: Value | None, **kwargs: Any
) -> Node:
    """Adds a step before a node. `like` describes its result, if that is one tensor."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    if like is not None:
        node.meta["value"] = like
    return node


def replace(old: Node, new: Node) -> None:
    """Gives the old node's users the new one."""
    old.replace_all_uses_with(new)
    prune(old)


def unpack(step: Node, originals: Sequence[Node]) -> None:
    """Puts the results of a step in place of the originals."""
    items, after = [step], step.next
    if len(originals) == 1 and count_results(step) in (None, 1):
        step.meta["value"] = value(originals[0])
    else:
        items = [
            insert(after, operator.getitem, step, index, like=value(original))
            for index, original in enumerate(originals)
        ]
    for original, item in zip(originals, items, strict=True):
        original.replace_all_uses_with(item)
    for original in originals:
        prune(original)


def rewire(node: Node, *args: Any, **kwargs: Any) -> None:
    """Gives a step other operands, and erases what only it needed."""
    inputs = node.all_input_nodes
    node.args, node.kwargs = args, kwargs
    for each in inputs:
        prune(each)


def erase(node: Node) -> None:
    """Erases a step whose effect is not needed, and then whatever only it needed."""
    rewire(node)
    node.graph.erase_node(node)


def prune(node: Node) -> None:
    """Erases the node if nothing needs it, and then whatever only it needed."""
    if not (node.users or is_erased(node) or has_effect(node)):
        erase(node)


def has_effect(node: Node) -> bool:
    """Tells whether a node must stay even if nothing reads it."""
    if node.op != "call_function" or isinstance(node.target, LiveCall):
        return node.op != "placeholder"
    is_check = isinstance(node.target, OpOverload) and not schema(node.target).returns
    return is_check or is_random(node.target)


def live(graph: fx.Graph, *, backwards: bool = False) -> Iterator[Node]:
    """Yields the nodes that there are now, but for those that are erased meanwhile."""
    nodes = list(graph.nodes)
    return (node for node in (nodes[::-1] if backwards else nodes) if not is_erased(node))
