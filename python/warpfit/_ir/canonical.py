"""Gives a trace one spelling for each step, and drops the steps that do nothing."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from warpfit._compat.schemas import (
    OpOverload,
    is_erased,
    is_view,
    named_arguments,
    overload_name,
    schema,
)
from warpfit._core.errors import Declined
from warpfit._ir.calls import OPAQUE, LiveCall
from warpfit._ir.graph import (
    Symbolic,
    Value,
    aten,
    calls,
    columns,
    described,
    erase,
    insert,
    is_tensor,
    live,
    prune,
    replace,
    value,
)
from warpfit._ops.layout import laid_out, stride_order

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CASTS = (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.to.other, aten.type_as.default)
# Kernels may lay their results out otherwise than stock does, so no view may be insisted on.
_RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.view_as.default,
    aten.reshape_as.default,
    aten.flatten.using_ints,
    aten.unflatten.int,
)
_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split.sizes, aten.split_with_sizes.default)
_SPELLINGS: dict[Any, Any] = {
    aten.concat.default: aten.cat.default,
    aten.concatenate.default: aten.cat.default,
    aten.multiply.Tensor: aten.mul.Tensor,
    aten.mul.Scalar: aten.mul.Tensor,
    aten.add.Scalar: aten.add.Tensor,
    aten.negative.default: aten.neg.default,
    aten.swapaxes.default: aten.transpose.int,
}


def canonicalise(graph: fx.Graph) -> None:
    """Turns a trace into the canonical graph, in which no step writes to a tensor."""
    for node in reversed(graph.find_nodes(op="placeholder")):  # A trace adds them as it meets them.
        if node is not (first := next(iter(graph.nodes))):
            first.prepend(node)
    for node in live(graph):
        _describe(node)
    _keep_layouts(graph)
    for node in live(graph):
        _respell(node)
    for node in live(graph):
        _join_copies(node)
    for node in live(graph):
        _remove_mutation(node)
    simplify(graph)


def simplify(graph: fx.Graph) -> None:
    """Drops views that cancel, repeated casts, and steps that nothing reads."""
    casts: dict[tuple[Any, ...], Node] = {}
    for node in live(graph):
        _simplify(node)
        if calls(node, aten.to.dtype) and not is_erased(node):
            first = casts.setdefault(tuple(node.args), node)
            if first is not node and not is_erased(first):
                replace(node, first)
    for node in live(graph, backwards=True):
        prune(node)


def _describe(node: Node) -> None:
    traced = node.meta.get("val")
    if isinstance(traced, _SYMBOLIC):
        number = _number(traced)
        for user in list(node.users):
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda each: number if each is node else each
            )
        node.graph.erase_node(node)
        return
    if isinstance(traced, Tensor):
        node.meta["value"] = Value(tuple(map(_number, traced.shape)), traced.dtype, traced.device)
    if node.op == "get_attr":
        raise Declined("it makes a tensor from Python data")
    if (
        node.op != "call_function"
        or node.target is operator.getitem
        or isinstance(node.target, LiveCall)
    ):
        return
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        raise Declined(f"it calls {getattr(node.target, '__name__', node.target)}")
    keywords = dict(node.kwargs)
    omitted = [
        each for each in schema(node.target).arguments[len(node.args) :] if not each.kwarg_only
    ]
    node.args += tuple(keywords.pop(each.name, each.default_value) for each in omitted)
    node.kwargs = keywords


def _number(size: Any) -> Any:
    if not isinstance(size, _SYMBOLIC):
        return size
    expression = size.node.expr
    if expression.free_symbols:
        return Symbolic(expression, size.node.hint)
    return size.node.pytype(expression)


def _keep_layouts(graph: fx.Graph) -> None:
    """Other code may take a view of a tensor, so one that stock makes dense keeps its strides."""
    readers = [*graph.find_nodes(op="call_function", target=OPAQUE), graph.output_node()]

    @functools.cache
    def dense(node: Node) -> Node:
        is_given = node.op == "placeholder" or calls(node, operator.getitem)
        if is_given or not is_tensor(node) or (order := _dense_order(node.meta["val"])) is None:
            return node
        if order == tuple(sorted(order)):
            return insert(readers[0], aten.contiguous.default, node, like=value(node))
        return insert(readers[0], laid_out, node, order, like=value(node))

    for reader in readers:
        reader.args, reader.kwargs = fx.map_arg((reader.args, reader.kwargs), dense)


def _dense_order(traced: Tensor) -> tuple[int, ...] | None:
    """The order in memory of the axes in the traced call, or None if the tensor has gaps."""
    shape, strides = (
        [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]
        for sizes in (traced.shape, traced.stride())
    )
    twin = torch.empty_strided(shape, strides, device="meta")
    order = tuple(range(twin.dim())) if twin.is_contiguous() else stride_order(twin)
    return order if twin.permute(order).is_contiguous() else None


def _respell(node: Node) -> None:
    if node.op != "call_function":
        return
    node.target = _SPELLINGS.get(node.target, node.target)
    x: Any = node.args[0] if node.args else None
    if calls(node, aten._assert_tensor_metadata.default):
        node.graph.erase_node(node)
    elif calls(node, *_CASTS) and value(node).device == value(x).device and not _copies(node):
        node.target, node.args, node.kwargs = aten.to.dtype, (x, value(node).dtype), {}
        if value(node).dtype == value(x).dtype:
            replace(node, x)
    elif calls(node, *_RESHAPES):
        shape: Any = list(value(node).shape)
        node.target, node.args = aten.reshape.default, (x, shape)
    elif calls(node, *_SPLITS):
        dim: Any = node.args[2]
        sizes = [_number(part.shape[dim]) for part in node.meta["val"]]
        node.target, node.args = aten.split_with_sizes.default, (x, sizes, dim)
    elif calls(node, aten.unsqueeze.default):
        node.update_arg(1, node.args[1] % len(value(node).shape))  # type: ignore[operator]
    elif calls(node, aten.dropout.default) and not (node.args[1] and node.args[2]):
        node.replace_all_uses_with(x)
        node.graph.erase_node(node)
    elif calls(node, aten.alias.default) or (
        calls(node, aten.slice.Tensor, aten.expand.default) and value(node) == value(x)
    ):
        replace(node, x)


def _copies(cast: Node) -> bool:
    given = named_arguments(cast.target, cast.args, cast.kwargs)
    return bool(given.get("copy")) or given.get("memory_format") is not None


def _join_copies(whole: Node) -> None:
    """Turns an empty tensor whose columns are then filled, as MLA's keys are, into a `cat`."""
    if not calls(whole, aten.new_empty.default, aten.empty.memory_format):
        return
    copies: list[tuple[int, int, Any]] = []
    for part in whole.users:
        copy: Any = next(iter(part.users), None)
        is_filled = len(part.users) == 1 and calls(copy, aten.copy_.default) and not copy.users
        if is_filled and copy.args[0] is part and (span := columns(part)) is not None:
            copies.append((*span[1:], copy))
    starts, stops, steps = zip(*sorted(copies), strict=True) if copies else ((), (), ())
    readers = whole.users.keys() - {copy.args[0] for copy in steps}
    if (
        (*starts, value(whole).shape[-1:]) == (0, *stops[:-1], stops[-1:])
        and all(described(copy.args[1]) == value(copy) for copy in steps)
        and all(reader > max(steps) for reader in readers)
    ):
        sources = [copy.args[1] for copy in steps]
        joined = insert(max(steps), aten.cat.default, sources, -1, like=value(whole))
        whole.replace_all_uses_with(joined, readers.__contains__)
        for copy in steps:
            erase(copy)


def _remove_mutation(node: Node) -> None:
    """Turns `x *= y` into `x * y` where nobody else can see x."""
    target = node.target
    if not isinstance(target, OpOverload) or not schema(target).is_mutable:
        return
    name = target.overloadpacket.__name__
    pure: Any = getattr(getattr(aten, name.removesuffix("_"), None), overload_name(target), None)
    x: Any = node.args[0]
    has_twin = pure is not None and name != "copy_" and _signature(pure) == _signature(target)
    if not name.endswith("_") or not has_twin or not _is_private(x, node):
        raise Declined(f"it changes a tensor in place, by {name}")
    # With a wider operand the twin would promote. Then the op stays, on a copy of its own.
    dtypes = {value(each).dtype for each in node.all_input_nodes if is_tensor(each)}
    if functools.reduce(torch.promote_types, dtypes) == value(x).dtype:
        node.target = _SPELLINGS.get(pure, pure)
    else:
        node.replace_input_with(x, insert(node, aten.clone.default, x, like=value(x)))


def _signature(op: OpOverload) -> list[str]:
    return [each.name for each in schema(op).arguments]


def _is_private(x: Any, writer: Node) -> bool:
    if not is_tensor(x):
        return False
    if any(user > writer or _may_alias(user) for user in x.users if user is not writer):
        return False
    if calls(x, operator.getitem):
        return not _may_alias(x.args[0])  # type: ignore[arg-type]
    return not _may_alias(x) or (x.op == "call_function" and _is_private(x.args[0], x))


def _may_alias(node: Node) -> bool:
    return is_view(node.target) or not isinstance(node.target, OpOverload)


def _simplify(node: Node) -> None:
    x: Any = node.args[0] if node.args else None
    if calls(node, aten.reshape.default):
        while calls(x, aten.reshape.default, aten.contiguous.default):
            inner, x = x, x.args[0]
            node.replace_input_with(inner, x)
            prune(inner)
        if value(node) == value(x):
            replace(node, x)
    elif calls(node, aten.transpose.int):
        rank = max(len(value(node).shape), 1)
        node.args = (x, *sorted(dim % rank for dim in node.args[1:]))  # type: ignore[operator]
        if calls(x, aten.transpose.int) and x.args[1:] == node.args[1:]:
            replace(node, x.args[0])  # type: ignore[arg-type]
    elif calls(node, aten.cat.default):
        filled = [part for part in x if 0 not in value(part).shape]
        if len(filled) == 1 < len(x) and value(filled[0]) == value(node):
            replace(node, filled[0])
