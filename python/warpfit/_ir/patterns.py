"""Finds the ways in which models write out the ops of `_reference`.

Each matcher walks back from a result to the op's operands. It proposes, and the probe checks.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from warpfit._ir.graph import aten, calls, either_way, is_last_dim, is_tensor, operands, value
from warpfit._ops import references

_ADD, _MUL = aten.add.Tensor, aten.mul.Tensor


class Match(NamedTuple):
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Columns(NamedTuple):
    """A range of a tensor's last dimension."""

    of: Node
    start: int
    stop: int


def proposals(node: Node) -> Iterator[Match]:
    norms = (_gated_rms_norm, _rms_norm, _layer_norm)
    for matcher in (*norms, _rotary, _rotate_half, _gated, _activation, _softmax):
        yield from matcher(node)


def columns(node: Any) -> Columns | None:
    if sliced := operands(node, aten.slice.Tensor):
        whole, dim, start, stop, step = sliced
        width = value(whole).shape[-1]
        is_static = all(isinstance(bound, int | None) for bound in (start, stop, width))
        if is_static and step == 1 and is_last_dim(dim, whole):
            return Columns(whole, *slice(start, stop).indices(width)[:2])  # type: ignore[arg-type]
    elif (item := operands(node, operator.getitem)) and (
        split := operands(item[0], aten.split_with_sizes.default)
    ):
        whole, sizes, dim = split
        if is_last_dim(dim, whole) and all(isinstance(size, int) for size in sizes):
            return Columns(whole, sum(sizes[: item[1]]), sum(sizes[: item[1] + 1]))
    return None


def _parted(first: Any, second: Any) -> Node | None:
    """The tensor whose columns are those of `first` and then those of `second`."""
    left, right = columns(first), columns(second)
    if left is None or right is None or left.of is not right.of:
        return None
    is_whole = (left.start, left.stop, right.stop) == (0, right.start, value(left.of).shape[-1])
    return left.of if is_whole else None


def _halved(first: Any, second: Any) -> Node | None:
    whole = _parted(first, second)
    return whole if whole is not None and value(first) == value(second) else None


def _uncast(node: Any) -> Any:
    return node.args[0] if calls(node, aten.to.dtype) else node


def narrow(node: Any) -> Any:
    """What a float32 tensor was widened from, or the tensor itself."""
    if calls(node, aten.to.dtype) and value(node).dtype == torch.float32:
        x: Any = node.args[0]
        if value(x).dtype in (torch.float16, torch.bfloat16):
            return x
    return node


def _is_number(operand: Any) -> bool:
    return type(operand) in (int, float)


def _is_row(weight: Any, x: Node) -> bool:
    return is_tensor(weight) and value(weight).shape == value(x).shape[-1:]


def _squared(node: Any) -> Any:
    if (power := operands(node, aten.pow.Tensor_Scalar)) and power[1] == 2:
        return power[0]
    if (product := operands(node, _MUL)) and product[0] is product[1]:
        return product[0]
    return next(iter(operands(node, aten.square.default)), None)


def _under_root(node: Any, exponent: float) -> Any:
    """The y of which the node is the square root, or for a negative exponent its reciprocal."""
    if (power := operands(node, aten.pow.Tensor_Scalar)) and power[1] == exponent:
        return power[0]
    if inverse := operands(node, aten.reciprocal.default):
        return _under_root(inverse[0], -exponent)
    if (scaled := operands(node, _MUL)) and _is_number(scaled[1]) and scaled[1] == 1:
        return _under_root(scaled[0], exponent)
    root = aten.sqrt.default if exponent > 0 else aten.rsqrt.default
    return next(iter(operands(node, root)), None)


def _mean_of(node: Any) -> Any:
    mean = operands(node, aten.mean.dim)
    if mean and mean[2] and len(mean[1] or ()) == 1 and is_last_dim(mean[1][0], mean[0]):
        return mean[0]
    return None


def _normalised(node: Any) -> Iterator[tuple[Node, float]]:
    """The x and eps of `x / sqrt(mean(x * x) + eps)`, computed in float32."""
    if not is_tensor(node) or value(node).dtype != torch.float32:
        return
    scalings = [(x, _under_root(factor, -0.5)) for x, factor in either_way(node, _MUL)]
    if quotient := operands(node, aten.div.Tensor):
        scalings.append((quotient[0], _under_root(quotient[1], 0.5)))
    for x, radicand in scalings:
        for mean, eps in either_way(radicand, _ADD):
            wide = _squared(_mean_of(mean))
            if not _is_number(eps) or wide is None or value(wide).dtype != torch.float32:
                continue
            if narrow(wide) is narrow(x):
                yield narrow(x), float(eps)
                yield wide, float(eps)


def _weights(node: Any, x: Node) -> Iterator[tuple[Node, float]]:
    """Readings of a factor as a weight and an offset, the one that leaves least to stock first."""
    if _is_row(node, x):
        for weight, offset in either_way(node, _ADD):
            if _is_number(offset):
                yield from ((each, float(offset)) for each in (narrow(weight), weight))
        yield from ((each, 0.0) for each in (narrow(node), node))


def _rms_norm(node: Node) -> Iterator[Match]:
    def match(x: Node, weight: Node | None, eps: float, offset: float, rounding: str) -> Match:
        options = {"offset": offset, "rounding": rounding} if weight is not None else {}
        return Match(references.rms_norm, (x, weight, eps), options)

    for normed, factor in either_way(node, _MUL):
        for x, eps in _normalised(_uncast(normed)):
            if value(normed).dtype == value(x).dtype:
                for weight, offset in _weights(factor, x):
                    yield match(x, weight, eps, offset, "before_weight")
    for normed, factor in either_way(_uncast(node), _MUL):
        for x, eps in _normalised(normed):
            for weight, offset in _weights(factor, x):
                yield match(x, weight, eps, offset, "after_weight")
    for x, eps in _normalised(_uncast(node)):
        yield match(x, None, eps, 0.0, "")
    if whole := operands(node, aten.rms_norm.default):
        x, shape, weight, eps = whole
        if len(shape) == 1 and eps is not None:
            yield match(x, weight, eps, 0.0, "after_weight")


def _gated_rms_norm(node: Node) -> Iterator[Match]:
    for normed, opened in either_way(_uncast(node), _MUL):
        if is_tensor(normed) and (gate := operands(opened, aten.silu.default)):
            for _, (x, weight, eps), _ in _rms_norm(normed):
                if weight is not None and value(gate[0]).shape == value(x).shape:
                    yield Match(references.gated_rms_norm, (x, narrow(gate[0]), weight, eps), {})


def _layer_norm(node: Node) -> Iterator[Match]:
    if whole := operands(_uncast(node), aten.layer_norm.default):
        x, shape, weight, bias, eps = whole[:5]
        if len(shape) == 1:
            yield Match(references.layer_norm, (*map(narrow, (x, weight, bias)), eps), {})


def _half_turned(node: Any) -> Node | None:
    joined = operands(node, aten.cat.default)
    if joined and len(joined[0]) == 2 and is_last_dim(joined[1], node):
        negated, first = joined[0]
        if second := operands(negated, aten.neg.default):
            return _halved(first, second[0])
    return None


def _rotate_half(node: Node) -> Iterator[Match]:
    if (x := _half_turned(node)) is not None:
        yield Match(references.rotate_half, (x,), {})


def _table(node: Any, x: Node) -> tuple[Node, int] | None:
    """A [batch or 1, tokens, width] table, and the dimension of x's heads."""
    if not (unsqueezed := operands(node, aten.unsqueeze.default)):
        return None
    table, heads = unsqueezed[0], unsqueezed[1] % 4
    shape, table_shape = value(x).shape, value(table).shape
    if len(shape) != 4 or len(table_shape) != 3 or heads not in (1, 2):
        return None
    fits = table_shape[0] in (1, shape[0]) and table_shape[1:] == (shape[3 - heads], shape[3])
    return (table, heads) if fits else None


def _rotations(node: Any) -> Iterator[tuple[Node, Node, Node, int]]:
    for straight, crossed in either_way(node, _ADD):
        for turned, sines in either_way(crossed, _MUL):
            for x, cosines in either_way(straight, _MUL):
                if is_tensor(x) and _half_turned(turned) is x:
                    cos, sin = _table(cosines, x), _table(sines, x)
                    if cos and sin and (value(cos[0]), cos[1]) == (value(sin[0]), sin[1]):
                        yield x, cos[0], sin[0], cos[1]


def _rotary(node: Node) -> Iterator[Match]:
    for x, cos, sin, heads in _rotations(node):
        yield Match(references.rotary, (x, cos, sin), {"unsqueeze_dim": heads})
    joined = operands(node, aten.cat.default)
    if joined and len(joined[0]) == 2 and is_last_dim(joined[1], node):
        rotated, tail = joined[0]
        for head, cos, sin, heads in _rotations(rotated):
            if (whole := _parted(head, tail)) is not None:
                yield Match(references.rotary, (whole, cos, sin), {"unsqueeze_dim": heads})


def _activation(node: Any) -> Iterator[Match]:
    if calls(node, aten.silu.default):
        yield Match(references.silu, tuple(node.args), {})
    elif calls(node, aten.gelu.default):
        yield Match(references.gelu, tuple(node.args), dict(node.kwargs))


def _gated(node: Node) -> Iterator[Match]:
    for activated, up in either_way(node, _MUL):
        for op, (gate,), options in _activation(activated):
            if is_tensor(up) and value(up) == value(gate):
                gated = references.swiglu if op is references.silu else references.geglu
                both = _halved(gate, up)
                yield Match(gated, (gate, up) if both is None else (both,), options)


def _softmax(node: Node) -> Iterator[Match]:
    if whole := operands(_uncast(node), aten.softmax.int):
        x, dim, _ = whole
        if is_last_dim(dim, x):
            x, dtype = narrow(x), value(node).dtype
            yield Match(
                references.softmax, (x,), {} if dtype == value(x).dtype else {"dtype": dtype}
            )
