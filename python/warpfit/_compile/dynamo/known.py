"""Puts the written kernels and the registered templates into Dynamo's graph.

That happens before autograd takes the graph apart, so that each brings its own backward kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from warpfit._compat import dynamo
from warpfit._compat.schemas import SET_GRAD_ENABLED, OpOverload, is_mutable
from warpfit._compat.symbolic import as_python, evaluated
from warpfit._compile import pipelines
from warpfit._compile.dynamo import library
from warpfit._core import ledger, runtime
from warpfit._core.errors import Declined
from warpfit._ir.calls import LiveCall
from warpfit._ir.graph import Symbolic, calls
from warpfit._ops.spec import OpSpec

_FOREIGN = LiveCall("foreign")


def with_known_ops(module: fx.GraphModule) -> fx.GraphModule:
    """Returns a graph that calls them, or Dynamo's own if none is found in it."""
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
    except Declined:
        return module
    except Exception as error:  # Generated kernels can do the same work.
        ledger.decline("the search for known ops", error)
        return module


def _rewritten(module: fx.GraphModule, inputs: Sequence[Any], fake_mode: Any) -> fx.GraphModule:
    with_gradients = torch.is_grad_enabled()
    with (
        dynamo.outside_tracing(),
        fake_mode,
        fake_mode.shape_env.suppress_guards(),  # Dynamo has already run these ops on these sizes.
        torch.set_grad_enabled(with_gradients),
    ):
        traced = make_fx(module, pre_dispatch=True)(*map(_stand_in, inputs))
    placeholders = (each.graph.find_nodes(op="placeholder") for each in (traced, module))
    originals: dict[Node, Node] = dict(zip(*placeholders, strict=True))
    hidden = _hide_foreign(traced.graph, with_gradients)
    pipelines.run(pipelines.DYNAMO, traced.graph)
    for node, target in hidden.items():
        node.target = target
    if not any(getattr(node.target, "beats_generated", False) for node in traced.graph.nodes):
        return module
    rebuilt = fx.GraphModule(traced, _rebuilt(traced.graph, originals))
    dynamo.copy_sources(module, rebuilt)
    return rebuilt


def _stand_in(example: Any) -> Any:
    """Makes another fake tensor, since the trace may change it in place."""
    if not isinstance(example, Tensor):
        return example
    made = example.new_empty_strided(example.shape, example.stride())
    return made.requires_grad_(example.requires_grad)


def _hide_foreign(graph: fx.Graph, with_gradients: bool) -> dict[Node, Any]:
    """Makes live calls of the steps that the rules must leave alone, and returns their targets."""
    hidden, now = {}, with_gradients
    for node in graph.nodes:
        if calls(node, SET_GRAD_ENABLED):
            now = bool(node.args[0])
        is_aten = isinstance(node.target, OpOverload) and node.target.namespace == "aten"
        is_item = getattr(node.target, "__name__", "") == "getitem"
        if node.op != "call_function" or is_item:
            continue
        if not is_aten or now != with_gradients:
            if is_mutable(node.target):
                raise Declined("it changes a tensor in place, out of the matcher's sight")
            hidden[node], node.target = node.target, _FOREIGN
    return hidden


def _rebuilt(canonical: fx.Graph, originals: dict[Node, Node]) -> fx.Graph:
    """Copies it with Dynamo's own inputs, and with lengths computed from those again."""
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
        return graph.call_function(evaluated, (as_python(each.expression), lengths))

    for node in canonical.nodes:
        if node.op == "placeholder":
            continue
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), operand)
        if isinstance(node.target, OpSpec):
            made[node] = graph.call_function(library.call, (node.target.name, *args))
        else:
            made[node] = graph.create_node(node.op, node.target, args, kwargs)
    return graph
