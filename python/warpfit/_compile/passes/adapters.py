"""Finds LoRA and DoRA by what they compute, and gives them to their projections' Linear nodes."""

from typing import Any

import torch
from torch.fx import Node

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._ir.graph import (
    Value,
    aten,
    calls,
    erase,
    insert,
    narrow,
    replace,
    steps_behind,
    value,
)
from warpfit._ir.rules import rule
from warpfit._ops.dora import adapted_norms, scale_columns
from warpfit._ops.dropout import draw_seed
from warpfit._ops.linear import linear
from warpfit._ops.patterns import ANY, Capture, Pattern, call, settings, tensors
from warpfit._ops.spec import spec_of

_x, _a, _b, _source, _weight, _bias, _factors = tensors("x a b source weight bias factors")
(_scale,) = settings("scale")
# A level of the mask is 2 ** -16, which would be too coarse for a rate beyond these.
_RATES = 2**-8, 1 - 2**-8


def _product(x: Any, weight: Any, bias: Any = None) -> Pattern:
    return call(linear, x, [weight], [bias], None, adapters=None)


def _cast(pattern: Pattern) -> Pattern:
    return pattern | pattern.to()


_BASE = Capture("base", inner=_product(_x, ANY, _bias | None))
_UP = Capture("up", inner=_product(_product(_source, _a), _b))
_SCALING = _factors.reshape()
_IDENTITY = call("eye", dtype=ANY, device=ANY, pin_memory=ANY)
_B_TIMES_A = _product(_product(_IDENTITY, _a), _b).numpy_T() | _b.matmul(_a)


@rule((_cast(_BASE) | _cast(_BASE).clone()) + _cast(_UP * _scale | _UP))
def fuse_lora(node: Node, base: Any, **found: Any) -> bool:
    """Makes `base(x) + b(a(dropout(x))) * scale` one Linear node."""
    adapted = _adapted(node, base, base.args[2], found)
    if adapted is not None:
        _substitute(node, adapted)
    return adapted is not None


@rule(fuse_lora.pattern)
def fuse_lora_without_dropout(node: Node, **found: Any) -> bool | None:
    """Leaves dropout its own draws, on which the tokens that a seed samples depend."""
    return not calls(found["source"], aten.dropout.default) and fuse_lora.apply(node, **found)


@rule(_BASE + (_SCALING.sub(1) * (_BASE | _BASE.sub(_bias)) + _SCALING * _UP * _scale))
def fuse_dora(node: Node, base: Any, factors: Node, **found: Any) -> bool:
    """Makes DoRA's sum of scaled terms one Linear node, and one scaling of its columns."""
    bias = base.args[2][0]
    is_shifted = any(calls(user, aten.sub.Tensor) for user in base.users)
    has_bias_apart = is_shifted == (bias is not None)
    is_by_column = value(factors).shape == value(base).shape[-1:] and all(
        value(user).shape[-1:] == value(factors).shape for user in factors.users
    )
    if not (has_bias_apart and is_by_column) or calls(found["source"], aten.dropout.default):
        return False
    adapted = _adapted(node, base, [None], found | {"factors": factors})
    if adapted is not None:
        spec = spec_of(scale_columns)
        _substitute(node, insert(node, spec, adapted, factors, bias, like=value(base)))
    return adapted is not None


@rule(_cast(call("linalg_norm", _weight + _cast(_B_TIMES_A).detach() * _scale, None, [1])).detach())
def factor_dora_norms(node: Node, weight: Node, a: Node, b: Node, scale: float) -> bool:
    """Finds the norms of DoRA's adapted weight without making that matrix."""
    shape = (*value(b).shape[:-1], *value(a).shape[1:])
    is_usual = len(shape) == 2 and value(weight).shape == shape and value(node).shape == shape[:1]
    steps = {weight, a, b, *steps_behind(node, [weight, a, b])}
    if not (is_usual and all(value(step).dtype in KERNEL_DTYPES for step in steps)):
        return False
    like = value(node)._replace(dtype=torch.float32)
    _substitute(node, insert(node, adapted_norms, narrow(weight), a, b, scale, like=like))
    return True


def _adapted(node: Node, base: Any, biases: Any, found: dict[str, Any]) -> Node | None:
    """Adds the Linear node for a match, unless that would lose precision or repeat a product."""
    x, a, b, source = (found[name] for name in ("x", "a", "b", "source"))
    like, dtype, dropout = value(base), value(found["up"]).dtype, None
    if calls(source, aten.dropout.default):
        dropout, source = source, source.args[0]
    operands = [*base.all_input_nodes, a, b, source, found.get("factors")]
    steps = steps_behind(node, operands)
    is_rounded = value(node) == like or all(_is_cast(user, like) for user in node.users)
    # Under autocast both products round their input alike.
    is_same_input = x in (source, narrow(source)) or (dtype == like.dtype and _is_cast(x, source))
    if not (
        is_same_input
        and (is_rounded or dtype == like.dtype)
        and value(node).shape == value(found["up"]).shape == like.shape
        and {value(step).dtype for step in steps} <= {like.dtype, torch.float32}
        and steps.issuperset(user for step in steps - {node} for user in step.users)
        and (dropout is None or _has_counter_mask(dropout, like))
    ):
        return None
    seed, rate = None, 0.0 if dropout is None else dropout.args[1]
    if dropout is not None:
        seed = insert(dropout, draw_seed, like.device, like=Value((1,), torch.int64, like.device))
        dropout.replace_all_uses_with(source)
        erase(dropout)
    adapter = a, b, seed, None, float(found.get("scale", 1)), rate, dtype
    return insert(node, linear, x, base.args[1], biases, None, like=like, adapters=[adapter])


def _has_counter_mask(dropout: Any, like: Value) -> bool:
    width, rate = value(dropout).shape[-1], dropout.args[1]
    is_packed = like.dtype.itemsize == 2 and type(width) is int and width % 8 == 0
    return is_packed and _RATES[0] <= rate <= _RATES[1]


def _is_cast(node: Node, of: Node | Value) -> bool:
    """Tells whether the node is a cast of that node, or a cast that gives such a value."""
    return calls(node, aten.to.dtype) and of in (node.args[0], value(node))


def _substitute(old: Node, new: Node) -> None:
    """Gives the old node's users the new one, in the dtype that each of them had."""
    for user in [user for user in old.users if _is_cast(user, value(new))]:
        replace(user, new)
    if old.users and value(old) != value(new):
        new = insert(old, aten.to.dtype, new, value(old).dtype, like=value(old))
    replace(old, new)
