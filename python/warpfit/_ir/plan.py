"""Defines a plan: buffers with symbolic sizes, and the steps that fill them in order."""

import operator
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from warpfit._ir.graph import calls, count_results, is_tensor, value


class Variable:
    """Stands for something that exists while a plan runs, such as a KV cache."""


@dataclass(eq=False)
class Buffer(Variable):
    """Stands for a tensor. Its sizes are integers, or expressions of a call's lengths."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    strides: Any = None  # None if they are up to the step that makes it
    device: torch.device | None = None


@dataclass(eq=False)
class Step:
    """Calls its target. A step without results may also be an operand of another."""

    target: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    results: Any = None  # a Variable, or a list of these and None

    @property
    def reads(self) -> Set[Any]:
        return dict.fromkeys(leaves((self.args, self.kwargs), Variable)).keys()

    @property
    def writes(self) -> list[Any]:
        return list(leaves(self.results, Variable))


class Plan(NamedTuple):
    """Holds the inputs by their names, the steps, and the outputs in any nesting."""

    inputs: Mapping[Variable, str]
    steps: Sequence[Step]
    outputs: Any


def leaves(operand: Any, kind: type) -> Iterator[Any]:
    """Yields what is of that kind in an operand, however deep it lies."""
    if isinstance(operand, kind):
        yield operand
    elif isinstance(operand, Step):
        yield from leaves((operand.args, operand.kwargs), kind)
    elif isinstance(operand, list | tuple | dict):
        for each in operand.values() if isinstance(operand, dict) else operand:
            yield from leaves(each, kind)


def plan_of(graph: fx.Graph) -> Plan:
    """Turns a canonical graph into a plan with a step for each call."""
    made: dict[Node, Any] = {}
    steps = []
    for node in graph.nodes:
        made[node] = Variable()
        if is_tensor(node):
            made[node] = Buffer(value(node).shape, value(node).dtype, device=value(node).device)
        elif (count := count_results(node)) is not None:
            made[node] = [None] * count
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: made[each])
        if calls(node, operator.getitem) and type(results := made[node.all_input_nodes[0]]) is list:
            results[args[1]] = made[node] = results[args[1]] or made[node]
        elif node.op == "call_function":
            steps.append(Step(node.target, args, kwargs, made[node]))
    inputs = {made[node]: str(node.target) for node in graph.find_nodes(op="placeholder")}
    return Plan(inputs, steps, args[0])
