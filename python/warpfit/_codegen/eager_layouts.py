"""Finds how eager lays out a pointwise op's result, by running the op on miniature operands.

A trace has its own rule for that, which is not eager's where operands lie in different orders.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from warpfit._ir.graph import aten

_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"}
_OPERATORS |= {"and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor"}
_MOST_AXES = 8


def hint(size: Any) -> int:
    """Gives a size as it was traced, without a guard."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def order_of(x: Tensor) -> list[int]:
    """Lists the axes from the outermost in memory to the innermost."""
    return sorted(range(x.dim()), key=lambda axis: -hint(x.stride(axis)))


def orders(graph: fx.Graph, example: Callable[[Any], Tensor | None]) -> dict[fx.Node, list[int]]:
    """Gives the order of each pointwise result that has an operand which is not row-major."""
    made: dict[fx.Node, Tensor] = {}

    def operand(node: fx.Node) -> Any:
        x = example(node)
        return made[node] if node in made else 1 if x is None else _miniature(x)

    for node in graph.nodes:
        result = example(node)
        first = next(iter(node.all_input_nodes), node)
        if first in made and example(first) is result:  # A write leaves the layout as it is.
            made[node] = made[first]
            continue
        if result is None or result.dim() > _MOST_AXES or not _is_pointwise(node):
            continue
        operands = (made.get(each, example(each)) for each in node.all_input_nodes)
        if all(x is None or is_row_major(x) for x in operands):
            continue
        with contextlib.suppress(Exception), torch.no_grad():  # The trace's own order then stands.
            args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
            call = getattr(Tensor, node.target) if node.op == "call_method" else node.target
            if (found := call(*args, **kwargs)).dim() == result.dim():
                made[node] = found
    return {node: order_of(x) for node, x in made.items()}


def _is_pointwise(node: fx.Node) -> bool:
    home = getattr(node.target, "__module__", None) or ""
    is_pytorchs = node.op == "call_method" or home.startswith(("torch", "_operator"))
    name = str(getattr(node.target, "__name__", node.target))
    is_write = "out" in node.kwargs or node.kwargs.get("inplace")
    return is_pytorchs and not is_write and _has_pointwise_tag(_OPERATORS.get(name, name))


@functools.cache
def _has_pointwise_tag(name: str) -> bool:
    op: Any = getattr(aten, name, None) if name[:1].isalpha() and name[-1] != "_" else None
    tags = {tag for each in getattr(op, "overloads", list)() for tag in getattr(op, each).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def is_row_major(x: Tensor) -> bool:
    """Tells whether its axes lie in their own order, with gaps and broadcasts or without."""
    long = [axis for axis in order_of(x) if hint(x.shape[axis]) > 1 and hint(x.stride(axis))]
    return long == sorted(long)


def _miniature(x: Tensor) -> Tensor:
    """Makes a real tensor of at most two elements an axis, whose strides compare as x's do."""
    strides = [*map(hint, x.stride())]
    ranks = sorted({0, *strides})
    shape = [min(hint(size), 2) for size in x.shape]
    room = torch.ones(len(shape) * 2 ** len(ranks) + 1, dtype=x.dtype, device=x.device)
    return room.as_strided(shape, [2 ** ranks.index(each) // 2 for each in strides])
