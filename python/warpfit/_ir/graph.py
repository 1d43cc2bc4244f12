"""The vocabulary in which passes read and rewrite a traced graph."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import fx
from torch.fx import Node

from warpfit._compat.schemas import OpOverload, is_erased, schema

aten = torch.ops.aten


@dataclass(frozen=True)
class Symbolic:
    """A number that depends on the lengths of a call."""

    expression: Any
    traced: int = field(default=0, compare=False)  # what it was in the call that was traced


class Value(NamedTuple):
    shape: tuple[int | Symbolic, ...]
    dtype: torch.dtype
    device: torch.device


def value(node: Node) -> Value:
    described: Value = node.meta["value"]
    return described


def is_tensor(node: Any) -> TypeGuard[Node]:
    return isinstance(node, Node) and "value" in node.meta


def calls(node: Any, *targets: Any) -> TypeGuard[Node]:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def operands(node: Any, *targets: Any) -> tuple[Any, ...]:
    """The node's arguments if it plainly calls one of the targets, else nothing."""
    if calls(node, *targets) and node.kwargs.get("alpha", 1) == 1:
        return tuple(node.args)
    return ()


def either_way(node: Any, *targets: Any) -> Iterator[tuple[Any, Any]]:
    """Both orders of a commutative call's operands."""
    if pair := operands(node, *targets):
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def results(node: Node) -> list[Node]:
    """The node, or if it returns several tensors, those that are used, in their order."""
    if is_tensor(node):
        return [node]
    items = (user for user in node.users if calls(user, operator.getitem))
    return sorted(items, key=lambda item: item.args[1])  # type: ignore[arg-type,return-value]


def is_last_dim(dim: Any, node: Node) -> bool:
    return dim in (-1, len(value(node).shape) - 1)


def insert(
    before: Node, target: Callable[..., Any], *args: Any, like: Value | None, **kwargs: Any
) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    if like is not None:
        node.meta["value"] = like
    return node


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    prune(old)


def prune(node: Node) -> None:
    """Erases the node if nothing needs it, and then whatever only it needed."""
    if node.users or is_erased(node) or has_effect(node):
        return
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for each in inputs:
        prune(each)


def has_effect(node: Node) -> bool:
    if node.op != "call_function":
        return node.op != "placeholder"
    target = node.target
    return isinstance(target, OpOverload) and (
        torch.Tag.nondeterministic_seeded in target.tags or not schema(target).returns
    )


def live(graph: fx.Graph, *, backwards: bool = False) -> Iterator[Node]:
    """The nodes that there are now, but for those that are erased meanwhile."""
    nodes = list(graph.nodes)
    return (node for node in (nodes[::-1] if backwards else nodes) if not is_erased(node))
