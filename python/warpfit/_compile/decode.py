"""Rewrites a layer's trace for one token, into calls of `ops.py`."""

import inspect
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._compile import codegen
from warpfit._compile.compile_ahead import Call, as_called, compile_ahead
from warpfit._compile.rewrite import recognise, rewrite, share_heads
from warpfit._ir.canonical import canonicalise, simplify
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
    results,
    value,
)
from warpfit._ir.patterns import narrow
from warpfit._ops import decoding, references
from warpfit._ops.activation import GELU, SILU
from warpfit._ops.causal_conv import ACTIVATED
from warpfit._trace.tracer import Refused

_FUSED = ("project", "attend", "conv_step", "delta_step")
_MOST_WEIGHTS = 3


def translate(graph: fx.Graph) -> tuple[tuple[list[str], list[str]], str]:
    canonicalise(graph)
    for node in live(graph, backwards=True):
        recognise(node)
    with graph.inserting_before():
        graph.placeholder("decoding")  # A program has `ops.py` under this name.
    for node in graph.find_nodes(op="call_method", target="increase_count"):
        _erase(node)  # The caller's cache counts the tokens when it gets them back.
    for each in (_attention, _convolution, _delta_rule, _gated, _projections, _residual, _norm):
        for node in live(graph):
            each(node)
    if any(map(_is_update, graph.nodes)):
        raise Refused("it caches tensors that its attention does not read")
    if any(map(_touches_states, graph.nodes)):
        raise Refused("it updates its states in an unknown way")
    rewrite(graph)
    compile_ahead(graph, _products(graph))
    simplify(graph)
    fused = dict.fromkeys(n.target for n in graph.nodes if n.target in _FUSED)
    return codegen.write(graph), ", ".join([*fused, *codegen.ops_in(graph)])


def _products(graph: fx.Graph) -> Iterator[Call]:
    for node in graph.find_nodes(op="call_method", target="project"):
        call = Call(decoding.project, as_called(node.args[1:]), as_called(node.kwargs))
        if math.prod(call.operands[0].shape[:-1]) <= decoding.LARGEST_BATCH:
            yield call


def _call(before: Node, op: str, *args: Any, like: Value, **kwargs: Any) -> Node:
    graph = before.graph
    module = next(n for n in graph.find_nodes(op="placeholder") if n.target == "decoding")
    with graph.inserting_before(before):
        node = graph.call_method(op, (module, *args), kwargs)
    node.meta["value"] = like
    return node


def _rewire(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    inputs = node.all_input_nodes
    node.args, node.kwargs = args, kwargs
    for each in inputs:
        prune(each)


def _is_stored(node: Any, rank: int, like: Node) -> bool:
    """Whether it is a parameter or the like, which a kernel may read before its turn has come."""
    return (
        is_tensor(node)
        and node.op == "placeholder"
        and len(value(node).shape) == rank
        and value(node)[1:] == value(like)[1:]
    )


def _norm_operands(node: Any) -> tuple[Any, ...]:
    """Input, weight, eps and offset, if it is an RMSNorm in one dtype."""
    if not (norm := operands(node, references.rms_norm)) or value(norm[0]) != value(node):
        return ()
    weight = norm[1]
    if weight is None or (
        _is_stored(weight, 1, node) and value(weight).shape == value(node).shape[-1:]
    ):
        return *norm, node.kwargs.get("offset", 0.0)
    return ()


def _is_live_call(node: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_method" and node.target == "__call__"


def _is_update(node: Any) -> bool:
    return _is_live_call(node) and node.args[0].target == "update_cache"


def _is_state(node: Any) -> bool:
    return _is_live_call(node) and node.args[0].target == "held_state"


def _attention(node: Node) -> None:
    if not _is_live_call(node) or _is_update(node) or _is_state(node):
        return
    arguments: tuple[Any, ...] = node.args
    _, _, q, keys, values, *rest = arguments
    if len(rest) != 1 or any(node.kwargs.get(name) for name in _options_of_sdpa()):
        raise Refused("its attention has dropout, a bias or the like")
    (output,) = node.users
    new, v = [q], None
    update: Any = keys.args[0] if calls(keys, operator.getitem) else None
    if _is_update(update) and [keys.args, values.args] == [(update, 0), (update, 1)]:
        _, cache, k, v, index, *_ = update.args
        new.append(k)
    elif keys.op != "placeholder" or values.op != "placeholder":
        raise Refused("its attention reads something other than the cache")

    new, options = _peel(new)
    weightless = _norm_operands(_untransposed(v))
    if "norm" in options and weightless[1:3] == (None, options["norm"][2]):
        v, options["norm_v"] = _untransposed(weightless[0]), True
    scale = node.kwargs.get("scaling")
    fused = _call(
        node,
        "attend",
        *(new[0], new[1] if v else None, v, keys, values, rest[0]),
        value(q).shape[-1] ** -0.5 if scale is None else scale,  # type: ignore[operator]
        like=value(output),
        **options,
    )
    replace(output, fused)
    _erase(node)
    if v is not None:  # The kernel does the writing.
        update.target = "buffers"
        _rewire(update, (cache, index), {})


def _options_of_sdpa() -> set[str]:
    """It ignores the keywords that it does not name."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return inspect.signature(sdpa_attention_forward).parameters.keys() - {"scaling", "is_causal"}


def _untransposed(heads: Any) -> Any:
    """With one token, heads before tokens and tokens before heads are the same memory."""
    while calls(heads, aten.transpose.int) and heads.args[1:] == (1, 2):
        heads = heads.args[0]
    return heads


def _peel(heads: list[Any]) -> tuple[list[Node], dict[str, Any]]:
    """q and k as they were before the steps that the kernel can do itself, and those steps."""
    options: dict[str, Any] = {}
    heads = [_untransposed(each) for each in heads]
    turns = [operands(each, references.rotary) for each in heads]
    if all(
        turn
        and turn[1:] == turns[0][1:]
        and value(turn[0]) == value(each)
        and value(turn[1]) == value(turn[2])
        and value(turn[1]).shape[-2] == 1
        for turn, each in zip(turns, heads, strict=True)
    ):
        options["tables"] = turns[0][1:]
        heads = [_untransposed(turn[0]) for turn in turns]
    norms = [_norm_operands(each) for each in heads]
    if all(norm and norm[2:] == norms[0][2:] for norm in norms):
        options["norm"] = norms[0][1], norms[1][1] if norms[1:] else None, *norms[0][2:]
        heads = [_untransposed(norm[0]) for norm in norms]
    return heads, options


def _touches_states(node: Node) -> bool:
    methods = ("advance", "mix", "update_conv_state", "update_recurrent_state")
    return node.op == "call_method" and node.target in methods


def _erase(node: Node) -> None:
    _rewire(node, (), {})
    node.graph.erase_node(node)


def _convolution(node: Node) -> None:
    if node.op != "call_method" or node.target != "advance":
        return
    names = ("x", "conv_state", "weight", "bias", "activation")
    given: Any = dict.fromkeys(names) | dict(zip(names, node.args[1:], strict=False)) | node.kwargs
    x, slots, weight, bias, activation = given.values()
    if activation in ACTIVATED and value(x).shape[1] == 1:
        options = {"like": value(node), "activated": ACTIVATED[activation]}
        node.replace_all_uses_with(_call(node, "conv_step", x, weight, bias, slots, **options))  # type: ignore[arg-type]
        _erase(node)


def _delta_rule(node: Node) -> None:
    """The kernel writes the state, and so the model's own update of the cache goes."""
    slots: Any = node.kwargs.get("initial_state")
    if node.target != "mix" or not _is_state(slots) or len(node.users) != 2:
        return
    output, final = results(node)
    updates = [(user.target, user.args[2:], user.kwargs) for user in final.users]
    is_stored = updates == [("update_recurrent_state", (slots.args[2],), {})]
    if not is_stored or slots.args[4] != 0 or not node.kwargs.get("use_qk_l2norm_in_kernel"):
        return
    share_heads(node)
    q, k, v, *gates = node.args[1:]
    g, beta, *parameters = _gate_operands(*gates) or gates
    replace(
        output, _call(node, "delta_step", q, k, v, g, beta, slots, *parameters, like=value(output))
    )
    update = next(iter(final.users))
    _erase(update)
    _erase(node)


def _gate_operands(g: Any, beta: Any) -> tuple[Node, ...]:
    """The a, b, c and d of `-exp(c) * softplus(a + d)`, all in float32, and `sigmoid(b)`."""
    for negated, softened in either_way(g, aten.mul.Tensor):
        speed = operands(next(iter(operands(negated, aten.neg.default)), None), aten.exp.default)
        softplus, rate = (
            operands(softened, aten.softplus.default),
            operands(beta, aten.sigmoid.default),
        )
        if not (speed and rate and softplus[1:] == (1, 20)):
            continue
        for a, bias in either_way(softplus[0], aten.add.Tensor):
            per_head = narrow(speed[0]), bias
            if (
                all(is_tensor(x) and value(x) == value(g) for x in (a, softened))
                and value(g).dtype == value(speed[0]).dtype == torch.float32
                and all(is_tensor(x) and value(x).shape == value(g).shape[-1:] for x in per_head)
            ):
                return narrow(a), rate[0], *per_head
    return ()


def _is_projection(node: Any) -> bool:
    if not (linear := operands(node, aten.linear.default)):
        return False
    x, weight, bias = linear
    return (
        value(node).dtype in KERNEL_DTYPES
        and value(x).dtype == value(node).dtype
        and _is_stored(weight, 2, node)
        and 0 not in value(weight).shape
        and (bias is None or _is_stored(bias, 1, node))
        and (bias is None or value(bias).shape == value(weight).shape[:1])
    )


def _project(before: Node, linears: list[Node], like: Value, **options: Any) -> Node:
    weights, biases = ([each.args[index] for each in linears] for index in (1, 2))
    return _call(before, "project", linears[0].args[0], weights, biases, like=like, **options)


def _gated(node: Node) -> None:
    parts = [each for each in operands(node, references.swiglu, references.geglu) if each]
    if parts and all(
        _is_projection(part)
        and len(part.users) == 1
        and (part.args[0], value(part)) == (parts[0].args[0], value(parts[0]))
        for part in parts
    ):
        approximate: Any = node.kwargs.get("approximate", "none")
        gate = SILU if calls(node, references.swiglu) else GELU[approximate]
        replace(node, _project(node, parts, value(node), gate=gate))


def _projections(node: Node) -> None:
    if not _is_projection(node):
        return
    x: Any = node.args[0]
    group = [each for each in sorted(x.users) if _is_projection(each) and each.args[0] is x]
    group = group[:_MOST_WEIGHTS]
    widths: list[Any] = [value(each).shape[-1] for each in group]
    whole = value(node)._replace(shape=(*value(node).shape[:-1], sum(widths)))
    results = [_project(node, group, whole)]
    if len(group) > 1:
        split = insert(node, aten.split_with_sizes.default, results[0], widths, -1, like=None)
        results = [
            insert(node, operator.getitem, split, index, like=value(each))
            for index, each in enumerate(group)
        ]
    for each, result in zip(group, results, strict=True):
        replace(each, result)


def _residual(node: Node) -> None:
    for product, residual in either_way(node, aten.add.Tensor):
        if (
            is_tensor(product)
            and product.target == "project"
            and len(product.users) == 1
            and "residual" not in product.kwargs
            and is_tensor(residual)
            and residual is not product
            and value(residual) == value(product)
        ):
            node.prepend(product)
            product.update_kwarg("residual", residual)
            replace(node, product)
            return


def _norm(node: Node) -> None:
    if (norm := _norm_operands(node)) and all(
        user.target == "project" and not {"norm", "residual"} & user.kwargs.keys()
        for user in node.users
    ):
        for user in list(node.users):
            user.update_arg(1, norm[0])
            user.update_kwarg("norm", norm[1:])
            if "rounding" in node.kwargs:
                user.update_kwarg("rounding", node.kwargs["rounding"])
        prune(node)
