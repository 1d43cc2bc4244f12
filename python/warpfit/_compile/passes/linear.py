"""Makes Linear nodes of projections, and gives them the steps around them."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._ir.calls import QUANTIZED_PRODUCT
from warpfit._ir.graph import (
    aten,
    calls,
    has_effect,
    insert,
    is_tensor,
    replace,
    results,
    rewire,
    unpack,
    value,
)
from warpfit._ir.plan import leaves
from warpfit._ir.rules import rule
from warpfit._ops import contests
from warpfit._ops.activation import geglu, swiglu
from warpfit._ops.dropout import draw_seed
from warpfit._ops.gated_mlp import gated_mlp
from warpfit._ops.linear import linear
from warpfit._ops.matvec import MOST_WEIGHTS
from warpfit._ops.patterns import ANY, Capture, call, settings, tensors
from warpfit._ops.rms_norm import rms_norm
from warpfit._ops.spec import spec_of

_x, _weight, _bias, _residual, _form = *tensors("x weight bias residual"), *settings("form")
# One that has a single weight, and neither a residual nor a gate yet.
_BARE = call(linear, _x, [ANY], [ANY], None, gate=None)
_gate, _up = (Capture(name, inner=_BARE) for name in ("gate", "up"))


@rule(_x.linear(_weight, _bias | None))
def lift(node: Node, x: Node, weight: Node, bias: Node | None = None) -> bool:
    """Makes a Linear node of a usual projection."""
    is_usual = len(value(x).shape) >= 2 and len(value(weight).shape) == 2
    has_row_bias = bias is None or value(bias).shape == value(weight).shape[:1]
    if is_usual and has_row_bias and value(node).dtype in KERNEL_DTYPES:
        replace(node, insert(node, linear, x, [weight], [bias], None, like=value(node)))
    return True


@rule(call(QUANTIZED_PRODUCT))
def lift_quantized(node: Node) -> bool:
    """Makes a Linear node of a product with 4-bit weights, which are an object and no tensor."""
    weight, x, bias = node.args
    node.target, node.args = linear, (x, [weight], [bias], None)
    return True


@rule(call(linear, _x, [ANY], [_bias | None]))
def mark_decoding(node: Any, x: Node, bias: Node | None = None) -> bool:
    """Lets the decoding kernel serve a Linear node, if it can."""
    (weight,), factors = node.args[1], node.kwargs.get("adapters", [()])[0][:2]
    tensors = list(filter(is_tensor, (weight, bias)))
    is_stored = all(_is_stored(each, node) for each in tensors) and all(
        each.op == "placeholder" for each in factors
    )
    is_empty = any(0 in value(each).shape for each in (x, node, *factors))
    if is_stored and value(x).dtype == value(node).dtype and not is_empty:
        node.update_kwarg("decodes", True)
    return True


@rule(call(swiglu, _gate, _up | None) | call(geglu, _gate, _up | None, _form))
def fuse_gate(node: Node, x: Node, gate: Node, up: Node | None = None, **form: str) -> bool:
    """Makes a gated activation the epilogue of the projections that feed it."""
    parts = [gate] if up is None else [gate, up]
    if all(_decodes(each) and len(each.users) == 1 for each in parts):
        replace(node, _joined(node, parts, value(node), gate=tuple(form.values())))
    return True


@rule(_x)
def share_input(_: Node, x: Node) -> bool:
    """Joins the projections of one input: for the backward pass, for adapters or for decoding."""
    groups = defaultdict(list)
    for user in sorted(x.users):
        if calls(user, linear) and user.args[0] is x and _has_only_parameters(user):
            groups[value(user).dtype, _decodes(user)].append(user)
    for (_dtype, decodes), group in groups.items():
        is_adapted = any("adapters" in each.kwargs for each in group)
        shares = torch.is_grad_enabled() or is_adapted or contests.are_open(value(x))
        most = MOST_WEIGHTS if decodes else len(group) if shares else 1
        for some in (group[first : first + most] for first in range(0, len(group), most)):
            if len(some) > 1:
                unpack(_joined(some[0], some, None), some)
    return True


@rule(Capture("product", inner=call(linear, ANY, ANY, ANY, None)) + _residual)
def fuse_residual(node: Node, product: Node, residual: Node) -> bool:
    """Makes a sum the epilogue of the projection that is one of its terms."""
    if not is_tensor(product) or len(product.users) > 1 or residual is product:
        return False
    # With cuBLAS an adapter's update is the addend, so the residual would still take a pass.
    if not (_is_dense(product) or _decodes(product) or contests.are_open(value(node))):
        return False
    is_alike = value(node) == value(product) == value(residual)
    # A sum with what dies here is as cheap as the copy that a GEMM would need.
    pays = _decodes(product) or len(residual.users) > 1 or calls(residual, operator.getitem)
    dtypes = {value(x).dtype for x in leaves(product.args, Node) if is_tensor(x)}
    if not (is_alike and pays and dtypes == {value(node).dtype}):
        return False
    fused = insert(node, linear, *product.args[:3], residual, like=value(node), **product.kwargs)
    replace(node, fused)
    return True


@rule(call(rms_norm))
def fuse_norm(node: Node) -> bool:
    """Makes a norm the prologue of the projections that read it."""
    takes_it = (_decodes(x) and x.args[3] is None and "norm" not in x.kwargs for x in node.users)
    if is_plain_norm(node) and all(takes_it):
        for user in list(node.users):
            rewire(user, node.args[0], *user.args[1:], **user.kwargs, norm=node.args[1:])
    return True


@rule(call(linear))
def cast_operands(node: Node) -> bool:
    """Writes out the casts that autocast would make, unless PyTorch's own product will run."""
    if _is_dense(node) and not torch.is_grad_enabled():
        return False
    dtype = value(results(node)[0]).dtype

    def cast(each: Node) -> Node:
        if not is_tensor(each):
            return each
        like = value(each)._replace(dtype=dtype)
        return each if value(each) == like else insert(node, aten.to.dtype, each, dtype, like=like)

    node.args = fx.map_arg(node.args, cast)
    return True


@rule(call(linear, Capture("activation", inner=call(swiglu) | call(geglu)), [ANY]))
def fuse_mlp(node: Any, activation: Any) -> bool:
    """Joins a gated MLP, where that saves memory or lets the activation be an epilogue."""
    like, first = value(activation), _only_source(activation)
    is_adapted = torch.is_grad_enabled() and "adapters" in node.kwargs
    if first is None or not (is_adapted or contests.are_open(like)):
        return False
    (x, weights, biases, _), (_, last_weight, last_bias, residual) = first.args, node.args
    joined = x, [*weights, *last_weight], [*biases, *last_bias], residual
    operands = filter(is_tensor, (x, *joined[1], *joined[2], residual, node))
    between = (each for each in node.graph.nodes if first < each < node)
    if not (
        len(activation.users) == 1
        and len(like.shape) == 2
        and first.kwargs.get("padding") is node.kwargs.get("padding")
        and all(value(each).dtype == like.dtype for each in operands)
        and not any(has_effect(each) and not calls(each, draw_seed) for each in between)
    ):
        return False
    options = first.kwargs | node.kwargs | {"form": activation.args[2:]}
    if "adapters" in options:
        options["adapters"] = [
            *first.kwargs.get("adapters", [None] * len(weights)),
            *node.kwargs.get("adapters", [None]),
        ]
    replace(node, insert(node, gated_mlp, *joined, like=value(node), **options))
    return True


def _only_source(activation: Any) -> Any:
    """Returns the Linear node whose results are its operands, in order, and serve nothing else."""
    parts = [each for each in activation.args[:2] if each is not None]
    source: Any = parts[0].args[0] if calls(parts[0], operator.getitem) else parts[0]
    is_bare = source.target is linear and len(source.args[1]) == len(parts) and not source.args[3]
    is_whole = is_bare and results(source) == parts and all(len(x.users) == 1 for x in parts)
    return source if is_whole else None


def is_plain_norm(node: Any) -> bool:
    """Tells whether it is an RMSNorm in one dtype, which a decoding kernel can do itself."""
    if not calls(node, spec_of(rms_norm)) or value(node.args[0]) != value(node):
        return False
    return node.args[1] is None or _is_stored(node.args[1], node)


def _is_stored(node: Any, like: Node) -> bool:
    """A kernel may read a parameter, or the like, before its turn has come."""
    return bool(node.op == "placeholder" and value(node)[1:] == value(like)[1:])


def _is_dense(node: Any) -> bool:
    return "adapters" not in node.kwargs and all(map(is_tensor, node.args[1]))


def _decodes(node: Node) -> bool:
    return calls(node, linear) and "decodes" in node.kwargs


def _has_only_parameters(node: Any) -> bool:
    x, weights, biases, residual = node.args
    is_bare = len(weights) == 1 and residual is None and "gate" not in node.kwargs
    adapters = filter(None, node.kwargs.get("adapters", ()))
    matrices = [each for adapter in adapters for each in adapter[:2]]
    parameters = [each for each in (*weights, *biases, *matrices) if each is not None]
    return is_bare and all(each is not x and each.op == "placeholder" for each in parameters)


def _joined(before: Node, parts: list[Any], like: Any, **options: Any) -> Node:
    weights, biases = ([each.args[index][0] for each in parts] for index in (1, 2))
    x, options = parts[0].args[0], parts[0].kwargs | options
    adapters = [each.kwargs.get("adapters", [None])[0] for each in parts]
    for _, _, seed, *_ in filter(None, adapters):
        options["adapters"] = adapters
        if seed is not None:  # Seeds keep their order, in which the parts' own programs draw too.
            for draw in before.graph.find_nodes(op="call_function", target=draw_seed):
                if before < draw <= seed:
                    before.prepend(draw)
    return insert(before, linear, x, weights, biases, None, like=like, **options)
