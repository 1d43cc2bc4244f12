"""Puts ops in place of the steps that they match, then joins neighbours into fewer launches."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._compile import kernels
from warpfit._ir import patterns, probe
from warpfit._ir.graph import (
    Value,
    aten,
    calls,
    either_way,
    insert,
    is_tensor,
    live,
    operands,
    prune,
    replace,
    value,
)
from warpfit._ops import references

# On a GPU stock runs each of these as one kernel, from C++: ours would only add host time.
_ONE_STOCK_KERNEL = (
    aten.silu.default,
    aten.gelu.default,
    aten.softmax.int,
    aten.layer_norm.default,
)


def rewrite(graph: fx.Graph) -> None:
    passes: list[Callable[[Node], None]] = [
        _norm_then_rotary,
        _norm_then_add,
        _add_then_norm,
        _rotary_pair,
        _linear_then_add,
        share_heads,
    ]
    if torch.is_grad_enabled():  # These only save work in the backward.
        passes += [_norm_beside_residual, _linears, _slices]
    for node in live(graph, backwards=True):  # A longer match ends later than those inside it.
        recognise(node)
    for each in passes:
        for node in live(graph):
            each(node)


def recognise(node: Node) -> None:
    if not is_tensor(node) or (
        calls(node, *_ONE_STOCK_KERNEL) and value(node).device.type != "cpu"
    ):
        return
    for match in patterns.proposals(node):
        if probe.confirms(node, match):
            replace(node, insert(node, match.op, *match.args, like=value(node), **match.kwargs))
            return


def _feeds_only(node: Any, *targets: Any) -> bool:
    return calls(node, *targets) and len(node.users) == 1


def _alike(*nodes: Any) -> bool:
    return all(is_tensor(node) and value(node) == value(nodes[0]) for node in nodes)


def _unpack(results: Node, originals: list[Node]) -> None:
    after = results.next
    items = [
        insert(after, operator.getitem, results, index, like=value(original))
        for index, original in enumerate(originals)
    ]
    for original, item in zip(originals, items, strict=True):
        original.replace_all_uses_with(item)
    for original in originals:
        prune(original)


def _norm_then_rotary(node: Node) -> None:
    if not (rotary := operands(node, references.rotary)):
        return
    x, cos, sin = rotary
    heads: Any = node.kwargs["unsqueeze_dim"]
    is_transposed = _feeds_only(x, aten.transpose.int) and x.args[1:] == (1, 2)
    norm = x.args[0] if is_transposed else x
    if not _feeds_only(norm, references.rms_norm):
        return
    source, weight, eps = norm.args
    fused = insert(
        node,
        references.rms_norm_rotary,
        *(source, weight, cos, sin, eps),
        like=value(norm)._replace(dtype=value(node).dtype),
        unsqueeze_dim=3 - heads if is_transposed else heads,
        **norm.kwargs,
    )
    if is_transposed:
        fused = insert(node, aten.transpose.int, fused, 1, 2, like=value(node))
    replace(node, fused)


def _norm_then_add(node: Node) -> None:
    for norm, residual in either_way(node, aten.add.Tensor):
        if _feeds_only(norm, references.rms_norm) and _alike(node, norm, residual, norm.args[0]):
            x, *rest = norm.args
            op = references.rms_norm_add
            replace(node, insert(node, op, x, residual, *rest, like=value(node), **norm.kwargs))
            return


def _add_then_norm(node: Node) -> None:
    if not (norm := operands(node, references.rms_norm)):
        return
    total, *rest = norm
    terms = operands(total, aten.add.Tensor)
    if terms and _alike(total, *terms) and all(user >= node for user in total.users):
        fused = insert(node, references.add_rms_norm, *terms[::-1], *rest, like=None, **node.kwargs)
        _unpack(fused, [node, total])


def _rotary_pair(node: Node) -> None:
    if not (rotary := operands(node, references.rotary)):
        return
    k, cos, sin = rotary
    for first in cos.users:
        if (
            first < node
            and operands(first, references.rotary)[1:] == (cos, sin)
            and first.kwargs == node.kwargs
            and _same_but_heads(value(first.args[0]), value(k), node.kwargs["unsqueeze_dim"])
            and all(user > node for user in first.users)
        ):
            both = insert(node, references.rope, first.args[0], *rotary, like=None, **node.kwargs)
            _unpack(both, [first, node])
            return


def _same_but_heads(q: Value, k: Value, heads: Any) -> bool:
    return q._replace(shape=(*q.shape[:heads], k.shape[heads], *q.shape[heads + 1 :])) == k


def share_heads(node: Node) -> None:
    """The delta rule reads a group's queries and keys where they are, without a copy a head."""
    if node.op != "call_method" or node.target != "mix":
        return
    copies: list[Any] = list(node.args[1:3])
    repeats = [operands(each, aten.repeat_interleave.self_int) for each in copies]
    if all(each and each[1:3] == (repeats[0][1], 2) for each in repeats):
        for index, (copy, repeat) in enumerate(zip(copies, repeats, strict=True), 1):
            node.update_arg(index, repeat[0])
            prune(copy)


def _is_plain_linear(node: Any) -> bool:
    if not (linear := operands(node, aten.linear.default)):
        return False
    x, weight, bias = linear
    return (
        value(node).dtype in KERNEL_DTYPES
        and len(value(x).shape) >= 2
        and len(value(weight).shape) == 2
        and (bias is None or value(bias).shape == value(weight).shape[:1])
    )


def _linear_then_add(node: Node) -> None:
    for linear, residual in either_way(node, aten.add.Tensor):
        if (
            _is_plain_linear(linear)
            and len(linear.users) == 1
            and _alike(node, linear, residual)
            and all(value(each).dtype == value(node).dtype for each in linear.all_input_nodes)
            and _is_residual(residual)
        ):
            replace(
                node, insert(node, kernels.linear_add, *linear.args, residual, like=value(node))
            )
            return


def _is_residual(node: Node) -> bool:
    """Whether it outlives the sum. Else stock's add is as cheap as the copy that the GEMM needs."""
    return len(node.users) > 1 or calls(node, operator.getitem)


def _norm_beside_residual(node: Node) -> None:
    if not (norm := operands(node, references.rms_norm)):
        return
    x = norm[0]
    sums = (aten.add.Tensor, references.add_rms_norm, references.rms_norm_add, kernels.linear_add)
    later = [user for user in x.users if user > node and calls(user, *sums)]
    if later:
        both = insert(node, kernels.rms_norm_passing, *norm, like=None, **node.kwargs)
        again = insert(node, operator.getitem, both, 1, like=value(x))
        for user in later:
            user.replace_input_with(x, again)
        _unpack(both, [node])


def _linears(x: Node) -> None:
    groups: dict[torch.dtype, list[Node]] = defaultdict(list)
    for user in sorted(x.users):
        shares_x = _is_plain_linear(user) and user.args[0] is x and x not in user.args[1:]
        if shares_x and all(each is x or each.op == "placeholder" for each in user.all_input_nodes):
            groups[value(user).dtype].append(user)
    for dtype, group in groups.items():
        if len(group) > 1:
            weights, biases = (
                [_cast(each.args[index], dtype, group[0]) for each in group] for index in (1, 2)
            )
            source = _cast(x, dtype, group[0])
            _unpack(insert(group[0], kernels.linears, source, weights, biases, like=None), group)


def _cast(node: Any, dtype: torch.dtype, before: Node) -> Any:
    """The cast that autocast would have made."""
    if node is None or value(node).dtype == dtype:
        return node
    return insert(before, aten.to.dtype, node, dtype, like=value(node)._replace(dtype=dtype))


def _slices(x: Node) -> None:
    """A slice's backward fills and adds a tensor of the whole's size. A split's only joins."""
    parts = {user: patterns.columns(user) for user in x.users if calls(user, aten.slice.Tensor)}
    ranges = sorted((part[1:], user) for user, part in parts.items() if part is not None)
    edges = [0, *(stop for (_, stop), _ in ranges)]
    if len(ranges) < 2 or edges != [*(start for (start, _), _ in ranges), value(x).shape[-1]]:
        return
    sizes, users = [stop - start for (start, stop), _ in ranges], [user for _, user in ranges]
    if min(sizes) >= 0:
        _unpack(insert(min(users), aten.split_with_sizes.default, x, sizes, -1, like=None), users)
