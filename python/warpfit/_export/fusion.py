"""Joins a traced model's steps as the decoding kernels take them."""

import dataclasses
from typing import Any

from torch import fx
from torch.fx import Node

from warpfit._compile import pipelines
from warpfit._compile.passes.linear import is_plain_norm
from warpfit._core.errors import Declined
from warpfit._export import macros
from warpfit._export.attention import CachedAttention
from warpfit._ir.calls import LiveCall
from warpfit._ir.graph import aten, calls, insert, rewire, value
from warpfit._ops.rope import rotary
from warpfit._ops.spec import spec_of

_MACRO = LiveCall("macro")  # Passes leave a live call alone.


def fused(traced: fx.Graph) -> fx.Graph:
    """Returns a canonical graph with Linear nodes, or the trace itself if it cannot become one."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(traced, {}))
    steps = graph.find_nodes(op="call_function", target=macros.OPERATOR)
    for node in steps:
        node.target = _MACRO
    try:
        pipelines.run(pipelines.EXPORT, graph)
    except Declined:
        return traced
    for node in steps:
        if isinstance(job := macros.at(node.args[1]), CachedAttention):
            _take_over_entrance(node, job)
    for node in steps:
        node.target = macros.OPERATOR
    return graph


def _take_over_entrance(node: Any, job: CachedAttention) -> None:
    """Lets attention's kernels do the rotation of q and k, and the norms before it."""
    q, k, *others = node.args[0]
    heads, tables, weights = [q, k], (None, None), (None, None)
    turns = [_last_step(each) for each in heads]
    if (
        all(calls(step, spec_of(rotary)) and step.args[3] == axis for step, axis in turns)
        and all(value(step) == value(step.args[0]) for step, _ in turns)
        and turns[0][0].args[1:3] == turns[1][0].args[1:3]
    ):
        heads, tables = [_operand(node, *each) for each in turns], turns[0][0].args[1:3]
    norms = [_last_step(each) for each in heads]
    if (
        all(is_plain_norm(step) for step, _ in norms)
        and norms[0][0].args[2:4] == norms[1][0].args[2:4]
    ):
        heads, weights = (
            [_operand(node, *each) for each in norms],
            tuple(x.args[1] for x, _ in norms),
        )
        job = dataclasses.replace(job, norm=tuple(map(float, norms[0][0].args[2:4])))  # type: ignore[arg-type]
    rewire(node, [*heads, *others, *tables, *weights], job.place)


def _last_step(heads: Any) -> tuple[Any, int]:
    """Returns the step that made these heads, and the axis of its result that has them."""
    step, axis = heads, 1
    while calls(step, aten.transpose.int) and step.args[1:] == (1, 2):
        step, axis = step.args[0], 3 - axis
    return step, axis


def _operand(before: Node, step: Any, axis: int) -> Any:
    """Returns what that step was given, with the heads on axis 1."""
    if axis == 1:
        return step.args[0]
    batch, tokens, heads, width = value(step).shape
    like = value(step)._replace(shape=(batch, heads, tokens, width))
    return insert(before, aten.transpose.int, step.args[0], 1, 2, like=like)
