"""Puts the written kernels in place of the steps that the pipeline's matcher knows.

That happens before autograd takes the graph apart, so that each brings its own backward kernel.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from warpfit._compat.schemas import SET_GRAD_ENABLED, OpOverload, is_mutable
from warpfit._compile import adjoints
from warpfit._compile.dynamo import known_ops
from warpfit._compile.rewrite import rewrite
from warpfit._core import ledger, runtime
from warpfit._ir.canonical import canonicalise
from warpfit._ir.graph import Symbolic, calls, is_tensor
from warpfit._trace.sizes import as_python
from warpfit._trace.tracer import Refused


def with_known_ops(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo's graph itself, unless one is found in it."""
    has_number = any(each.target == "item" for each in module.graph.nodes)
    # A graph of its own, or a Python float that Dynamo has made an input, cannot be traced here.
    if has_number or module.graph.find_nodes(op="get_attr"):
        return module
    inputs = [each.meta["example_value"] for each in module.graph.find_nodes(op="placeholder")]
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    is_plain = all(type(each).__name__ == "FakeTensor" for each in tensors)
    if not is_plain or any(runtime.unavailable(each.device) for each in tensors):
        return module
    try:
        return _rewritten(module, inputs, tensors[0].fake_mode)  # type: ignore[attr-defined]
    except Refused:
        return module
    except Exception as error:  # Generated kernels can do the same work.
        ledger.decline("the search for known ops", error)
        return module


def _rewritten(module: fx.GraphModule, inputs: Sequence[Any], fake_mode: Any) -> fx.GraphModule:
    with_gradients = torch.is_grad_enabled()
    with (
        torch._guards.tracing(None),
        fake_mode,
        fake_mode.shape_env.suppress_guards(),  # Dynamo has already run these ops on these sizes.
        torch.set_grad_enabled(with_gradients),
    ):
        traced = make_fx(module, pre_dispatch=True)(*map(_stand_in, inputs))
    originals = dict(zip(_inputs(traced.graph), _inputs(module.graph), strict=True))
    hidden = _hide_foreign(traced.graph, with_gradients)
    canonicalise(traced.graph)
    rewrite(traced.graph)
    for node, (op, target) in hidden.items():
        node.op, node.target = op, target
    if not any(map(_kernel_call, traced.graph.nodes)):
        return module
    rebuilt = fx.GraphModule(traced, _rebuilt(traced.graph, originals))
    # From these AOTAutograd learns which inputs Dynamo can guard against aliasing.
    for ours, theirs in zip(_inputs(rebuilt.graph), _inputs(module.graph), strict=True):
        ours._dynamo_source = theirs._dynamo_source  # type: ignore[attr-defined]
    rebuilt.meta, rebuilt._param_name_to_source = module.meta, module._param_name_to_source
    return rebuilt


def _inputs(graph: fx.Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def _stand_in(example: Any) -> Any:
    """Of its own, since the trace may change it in place."""
    if not isinstance(example, Tensor):
        return example
    made = example.new_empty_strided(example.shape, example.stride())
    return made.requires_grad_(example.requires_grad)


def _hide_foreign(graph: fx.Graph, with_gradients: bool) -> dict[Node, tuple[str, Any]]:
    """The matcher leaves alone what it takes for calls to live objects."""
    hidden, now = {}, with_gradients
    for node in graph.nodes:
        if calls(node, SET_GRAD_ENABLED):
            now = bool(node.args[0])
        is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
        is_item = getattr(node.target, "__name__", "") == "getitem"
        if node.op in ("placeholder", "output") or is_item:
            continue
        if not is_aten or now != with_gradients:
            if is_mutable(node.target):
                raise Refused("it changes a tensor in place, out of the matcher's sight")
            hidden[node] = node.op, node.target
            node.op, node.target = "call_method", "hidden"
    return hidden


def _kernel_call(node: Node) -> tuple[str, tuple[Any, ...]] | None:
    call = adjoints.kernel_call(node)
    return call if call is not None and call[0] in known_ops.TENSORS else None


def _rebuilt(canonical: fx.Graph, originals: dict[Node, Node]) -> fx.Graph:
    """With Dynamo's own inputs, and with lengths computed from those again."""
    graph = fx.Graph()
    made: dict[Node, Node] = {node: graph.node_copy(each) for node, each in originals.items()}
    symbols = {
        str(example.node.expr): node
        for node in made.values()
        if isinstance(example := node.meta["example_value"], torch.SymInt)
    }

    def operand(each: Any) -> Any:
        if not isinstance(each, Symbolic):
            return made[each] if isinstance(each, Node) else each
        lengths = {str(symbol): symbols[str(symbol)] for symbol in each.expression.free_symbols}
        return graph.call_function(_evaluated, (as_python(each.expression), lengths))

    for node in canonical.nodes:
        if node.op == "placeholder":
            continue
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), operand)
        if (call := _kernel_call(node)) is None:
            made[node] = graph.create_node(node.op, node.target, args, kwargs)
            continue
        stock = node.target.__name__, args, dict(kwargs)
        ours = call[0], fx.node.map_aggregate(call[1], operand), is_tensor(node)
        made[node] = graph.call_function(known_ops.call, (*ours, *stock))
    return graph


def _evaluated(expression: str, lengths: dict[str, Any]) -> Any:
    names = {"math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}
    return eval(expression, names, dict(lengths))
