"""Holds the rules that turn a layer's live calls, for one token, into the decoding kernels."""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from warpfit._compile.passes.attention import undoubled
from warpfit._compile.passes.linear import is_plain_norm
from warpfit._core.errors import Declined
from warpfit._ir import calls as live
from warpfit._ir.graph import aten, calls, erase, insert, narrow, replace, results, rewire, value
from warpfit._ir.rules import matches, rule
from warpfit._ops.decoding import attend
from warpfit._ops.patterns import Capture, call, tensors
from warpfit._ops.rope import rotary
from warpfit._ops.spec import spec_of
from warpfit._ops.state_steps import conv_step, delta_step

_a, _b, _log_speed, _bias = tensors("a b log_speed bias")
_update = Capture("update", inner=call(live.KV_UPDATE))
_UPDATED = [call(operator.getitem, _update, index) for index in (0, 1)]
_GATES = [-_log_speed.exp() * Capture("rate", inner=(_a + _bias).softplus(1, 20)), _b.sigmoid()]

_UPDATES_STATE = (
    *(live.CONVOLUTION, live.CONVOLUTION_STEP, live.DELTA_RULE),
    *(live.UPDATE_CONV_STATE, live.UPDATE_STATE),
)


@rule(call(live.COUNT_TOKEN))
def drop_count(node: Node) -> bool:
    """Leaves the count to the caller's cache, which counts the tokens when it gets them back."""
    erase(node)
    return True


@rule(call(live.ATTENTION) | call(live.ATTENTION_WITH_DROPOUT))
def fuse_attention(node: Any) -> bool:
    """Makes one kernel of the norms of q and k, their rotation, the KV update and attention."""
    _, _, q, keys, values, *masks = node.args
    if len(masks) != 1 or node.meta["has_options"]:
        raise Declined("its attention has dropout, a bias or the like")
    new, v = [q], None
    if update := next(matches(_UPDATED, [keys, values], {}), {}).get("update"):
        cache, k, v, index, *_ = update.args
        new.append(k)
    elif keys.op != "placeholder" or values.op != "placeholder":
        raise Declined("its attention reads something other than the cache")
    (q, *k), options = _peel(new)
    weightless = _norm_operands(_untransposed(v))
    if "norm" in options and weightless[1:3] == (None, options["norm"][2]):
        v, options["norm_v"] = _untransposed(weightless[0]), True
    if node.meta.get("is_eager"):
        options["sinks"] = node.kwargs["sinks"]
    if node.meta.get("window") is not None:
        options["window"] = node.meta["window"]
    scale, (output, *weights) = node.meta["scale"], results(node)
    if weights:
        raise Declined("it returns the weights of its attention")
    scale = value(q).shape[-1] ** -0.5 if scale is None else scale  # type: ignore[operator]
    args = q, k[0] if k else None, v, keys, values, masks[0], scale
    replace(output, insert(node, attend, *args, like=value(output), **options))
    erase(node)
    if update:  # The kernel does the writing.
        update.target = live.KV_BUFFERS
        rewire(update, cache, index)
    return True


def _norm_operands(node: Any) -> tuple[Any, ...]:
    return tuple(node.args[:4]) if is_plain_norm(node) else ()


def _untransposed(heads: Any) -> Any:
    """With one token, heads before tokens and tokens before heads are the same memory."""
    while calls(heads, aten.transpose.int) and heads.args[1:] == (1, 2):
        heads = heads.args[0]
    return heads


def _peel(heads: list[Any]) -> tuple[list[Node], dict[str, Any]]:
    """Returns q and k as they were before the steps that the kernel can do, and those steps."""
    options: dict[str, Any] = {}
    heads = [_untransposed(each) for each in heads]
    tables = heads[0].args[1:3]
    if all(
        calls(each, spec_of(rotary))
        and each.args[1:] == heads[0].args[1:]
        and value(each.args[0]) == value(each)
        and value(tables[0]).shape[-2] == 1
        for each in heads
    ):
        options["tables"], heads = tables, [_untransposed(each.args[0]) for each in heads]
        if all(halves := tuple(map(undoubled, tables))):
            options |= {"tables": halves, "half_tables": True}
    norms = [_norm_operands(each) for each in heads]
    if all(norm and norm[2:] == norms[0][2:] for norm in norms):
        options["norm"] = norms[0][1], norms[1][1] if norms[1:] else None, *norms[0][2:]
        heads = [_untransposed(norm[0]) for norm in norms]
    return heads, options


@rule(call(live.CONVOLUTION_STEP))
def fuse_convolution(node: Node) -> bool:
    """Lets a kernel advance the convolution's state."""
    _, x, slots, weight, bias, _ = node.args
    if node.meta["activated"] is not None and value(x).shape[1] == 1:
        options: Any = {"like": value(node), "activated": node.meta["activated"]}
        replace(node, insert(node, conv_step, x, weight, bias, slots, **options))
        erase(node)
    return True


@rule(call(live.DELTA_RULE))
def fuse_delta_rule(node: Any) -> bool:
    """Lets a kernel write the recurrent state, in place of the model's own update of the cache."""
    slots = node.kwargs.get(node.meta["initial"])
    is_cached = calls(slots, live.READ_STATE) and slots.args[4] == 0
    if not is_cached or len(node.users) != 2 or not node.meta["normalises"]:
        return False
    output, final = results(node)
    updates = [(user.target, user.args[2:], user.kwargs) for user in final.users]
    if updates != [(live.UPDATE_STATE, (slots.args[2],), {})]:
        return False
    q, k, v, *gates = node.args[1:]
    g, beta, *parameters = _gate_operands(*gates) or gates
    args = q, k, v, g, beta, slots, *parameters
    replace(output, insert(node, delta_step, *args, like=value(output)))
    erase(next(iter(final.users)))
    erase(node)
    return True


def _gate_operands(g: Any, beta: Any) -> tuple[Node, ...]:
    """Returns the a, b, c and d of `-exp(c) * softplus(a + d)`, in float32, and `sigmoid(b)`."""
    for found in matches(_GATES, [g, beta], {}):
        a, log_speed, bias = found["a"], found["log_speed"], found["bias"]
        is_wide = value(g).dtype == value(log_speed).dtype == torch.float32
        is_per_head = value(log_speed).shape == value(bias).shape == value(g).shape[-1:]
        if is_wide and is_per_head and value(a) == value(found["rate"]) == value(g):
            return narrow(a), found["b"], narrow(log_speed), bias
    return ()


def require_known_state(graph: fx.Graph) -> None:
    """Declines a layer that keeps some state which no decoding kernel has taken over."""
    reasons = {
        live.KV_UPDATE: "it caches tensors that its attention does not read",
        **dict.fromkeys(_UPDATES_STATE, "it updates its states in an unknown way"),
    }
    for node in graph.nodes:
        if node.target is live.OPAQUE or node.target in reasons:
            raise Declined(reasons.get(node.target) or node.meta["reason"])
