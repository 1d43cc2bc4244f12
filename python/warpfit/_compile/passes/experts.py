"""Makes a node of a mixture's experts, and gives it the steps around them."""

import operator
from typing import Any

from torch.fx import Node

from warpfit._compile.passes.linear import is_plain_norm
from warpfit._core.errors import Declined
from warpfit._ir.calls import EXPERTS
from warpfit._ir.graph import (
    aten,
    calls,
    described,
    insert,
    is_last_dim,
    is_tensor,
    replace,
    rewire,
    value,
)
from warpfit._ir.rules import matches, rule
from warpfit._ops.expert_lists import listed_experts
from warpfit._ops.experts import checked, experts
from warpfit._ops.experts_decoding import decode_experts, decode_mixture, has_kernels
from warpfit._ops.linear import linear
from warpfit._ops.patterns import ANY, Capture, call, settings, tensors
from warpfit._ops.softmax import softmax

_x, _residual, _count, _axis, _dim = *tensors("x residual"), *settings("count axis dim")
_mixture = Capture("mixture", inner=call(experts))
_logits = Capture("logits", inner=call(linear, ANY, [ANY], [ANY], None, decodes=True))


def _softmax(x: Any) -> Any:
    return x.softmax(_dim) | call(softmax, x, _dim)


def _top(of: Any, index: int) -> Any:
    return call(operator.getitem, Capture("top", inner=of.topk(_count, _axis, True)), index)


_shares = _top(_softmax(_logits), 0)
# The choices and the scores of each router that a decoding kernel can be.
_ROUTERS = (
    ([_top(_softmax(_logits), 1), _shares], False),
    (
        [_top(_softmax(_logits), 1), _shares / (_shares.sum([-1], True) | _shares.sum([1], True))],
        True,
    ),
    ([_top(_logits, 1), _softmax(_top(_logits, 0))], True),
)


@rule(call(EXPERTS))
def lift(node: Any) -> bool:
    """Makes a plain step of the typed call, whose first operand is the function that runs it."""
    node.target, x, choices, *others = node.args
    if count := node.meta.get("checked_count"):
        top = next(matches(_top(_x, 1), choices, {}), None)
        if not (top and value(top["x"]).shape == (*value(x).shape[:1], count)):
            choices = insert(node, checked, choices, count, like=value(choices))
    node.args = x, choices, *others
    return True


@rule((_mixture | _mixture.reshape()) + _residual)
def fuse_residual(node: Any, mixture: Any, residual: Node) -> bool:
    """Makes a sum the last step of the experts' combine."""
    term, like = node.args[node.args[0] is residual], value(mixture)
    is_alone = term is not residual and len(term.users) == len(mixture.users) == 1
    is_alike = value(node) == value(term) == value(residual)
    if not (is_alone and is_alike and like.shape[-1] == value(node).shape[-1]) or mixture.args[3]:
        return False
    rows = insert(node, aten.reshape.default, residual, list(like.shape), like=like)
    total = insert(node, experts, *mixture.args[:3], rows, *mixture.args[4:], like=like)
    shape = list(value(node).shape)
    replace(node, insert(node, aten.reshape.default, total, shape, like=value(node)))
    return True


@rule(call(listed_experts))
def require_stacks(_: Node) -> bool:
    """Declines a decoding step, whose graph could not follow the router's choices."""
    raise Declined("its experts are separate modules, among which no CUDA Graph can choose")


@rule(call(experts))
def decode(node: Any) -> bool:
    """Lets the decoding kernels serve the experts, with their router and its norm if they can."""
    x, choices, scores, residual, first, last, *form = node.args
    weights: Any = [[*map(described, projection)] for projection in (first, last)]
    is_stored = all(each is None or each.op == "placeholder" for each in (*first, *last))
    if not (is_stored and has_kernels(value(x), value(choices), *weights, *form)):
        return False
    node.target = decode_experts
    if (router := _router(x, choices, scores)) is None:
        return True
    source, norm = _unshaped(x), None
    if is_plain_norm(source) and value(source).shape[-1] == value(x).shape[-1]:
        rows, *norm = source.args
        x = insert(node, aten.reshape.default, rows, list(value(x).shape), like=value(x))
    node.target = decode_mixture
    rewire(node, x, router, norm, residual, first, last, *form)
    return True


def _router(x: Node, choices: Node, scores: Node) -> tuple[Any, ...] | None:
    """Returns the `router` of `decode_mixture`, if the choices come from one on x."""
    for pattern, renormalises in _ROUTERS:
        for found in matches(pattern, [choices, scores], {}, through_casts=True):
            if not calls(found["logits"], linear):  # It may be a cast of one.
                continue
            logits: Any = found["logits"]
            source, (weight,), (bias,), _ = logits.args
            is_by_row = all(is_last_dim(found[name], logits) for name in ("axis", "dim"))
            is_bare = logits.kwargs.keys() == {"decodes"} and value(source) == value(x)
            if is_by_row and is_bare and is_tensor(weight) and _unshaped(source) is _unshaped(x):
                return weight, bias, found["count"], renormalises, value(scores).dtype
    return None


def _unshaped(node: Any) -> Any:
    return node.args[0] if calls(node, aten.reshape.default) else node
