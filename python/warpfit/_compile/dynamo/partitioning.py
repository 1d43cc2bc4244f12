"""Cuts a joint graph into a forward and a backward pass."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from warpfit._compat import aot, pytree
from warpfit._compat.schemas import OpOverload, is_random
from warpfit._compile.dynamo.repeats import merge_repeats
from warpfit._ir.graph import aten, calls


def partition(
    joint: fx.GraphModule, inputs: Sequence[Any], *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Saves as few bytes as it can, and has the backward pass compute the rest again."""
    merge_repeats(graph := joint.graph)
    returned = pytree.tree_leaves(graph.output_node().args)[:num_fwd_outputs]
    results = [each for each in returned if isinstance(each, Node)]
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    forward = {*results, *updates}
    for node in reversed(graph.nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
    backward = [node for node in graph.nodes if node not in forward and _reads_elements(node)]

    # The caller may write to an input or a result before the backward pass, and so may the graph.
    # Only those that eager PyTorch would have saved too can be relied on.
    exposed = {*map(_base, [*graph.find_nodes(op="placeholder"), *results])}
    exposed -= {_base(operand) for node in backward for operand in node.all_input_nodes}
    final = [
        node
        for node in forward
        if _reads_elements(node) and not exposed.isdisjoint(map(_base, node.all_input_nodes))
    ]
    # The gradient of a maximum looks for it by equality, which a recomputed value could miss.
    compared = (x for node in backward if calls(node, aten.eq.Tensor) for x in node.all_input_nodes)
    for node in (*final, *(each for each in compared if _base(each) in forward)):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    # A checkpoint repeats only the draws that an op declares, and a custom op seldom does.
    for node in filter(_may_draw_unseen, forward):
        for each in node, *(user for user in node.users if calls(user, operator.getitem)):
            each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    passes = aot.min_cut_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    for node in (node for each in passes for node in each.graph.nodes):
        if node.op == "call_function" and str(node.target).endswith("_rng_state"):
            _trace_draw(node, joint)
    return passes


def _may_draw_unseen(node: Node) -> bool:
    """A custom op that writes to its operands is the first argument of another."""
    ops = (each for each in (node.target, *node.args[:1]) if isinstance(each, OpOverload))
    return any(op.namespace not in ("aten", "prims", "warpfit") and not is_random(op) for op in ops)


def _trace_draw(node: Node, joint: fx.GraphModule) -> None:
    """Says what a random op gives that a checkpoint repeats. The partitioner wraps it untraced."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    start, op = next(
        (place, each) for place, each in enumerate(args) if isinstance(each, OpOverload)
    )
    kwargs = {key: value for key, value in kwargs.items() if key != "rng_state"}
    with aot.fake_mode_of(each.meta.get("val") for each in joint.graph.nodes):
        made = op(*args[start + 1 :], **kwargs)
        state = torch.empty((), dtype=torch.uint8, device="cpu")  # No kernel reads it.
    node.meta["val"] = (state, made) if "save" in str(node.target) else made
    for user in node.users:
        if calls(user, operator.getitem):
            user.meta["val"] = node.meta["val"][user.args[1]]


def _is_view(node: Any) -> bool:
    if calls(node, operator.getitem):
        return _is_view(node.args[0])
    return calls(node, aten._unsafe_view.default) or getattr(node.target, "is_view", False)


def _base(node: Any) -> Any:
    while _is_view(node):
        node = node.args[0]
    return node


def _reads_elements(node: Node) -> bool:
    made = pytree.tree_leaves(node.meta.get("val"))
    is_call = node.op == "call_function" and not _is_view(node)
    return is_call and any(isinstance(each, Tensor) for each in made)
