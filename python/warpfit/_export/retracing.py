"""Traces a fused graph again, into ops that are generated kernels or macros."""

import contextlib
from typing import Any

import torch
from torch import Tensor, fx

from warpfit._compat.aot import aot_function
from warpfit._compat.symbolic import evaluated
from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._compile.dynamo import overrides
from warpfit._export import decompositions, macros
from warpfit._export.attention import scaled_dot_product_attention
from warpfit._export.linear import linear
from warpfit._export.tracing import Input, Trace, without_convolution_libraries
from warpfit._ir.graph import Symbolic, aten
from warpfit._ops import linear as linear_node
from warpfit._ops.spec import OpSpec

# No card's kernels or layouts may shape the plan.
_CPU = torch.device("cpu")


class _Traced(BaseException):
    """Ends AOTAutograd's work once it has made the graph."""


def retraced(trace: Trace, fused: fx.Graph) -> fx.GraphModule:
    """Returns a graph in which no op writes to a tensor, and whose outputs are new and dense."""
    made: list[fx.GraphModule] = []

    def keep(module: fx.GraphModule, _: Any) -> Any:
        made.append(module)
        raise _Traced

    def run(*tensors: Tensor) -> list[Tensor]:
        with overrides.OverrideMode():
            results = _interpreted(trace, fused, tensors)
        return [each.clone(memory_format=torch.contiguous_format) for each in results]

    weights = (Input(x.dtype, x.device, x.shape) for x in trace.weights.values())
    fakes = [trace.fake(each, _CPU) for each in (*trace.inputs.values(), *weights)]
    options: Any = {
        "fw_compiler": keep,
        "decompositions": decompositions.table(),
        "keep_inference_input_mutations": True,
    }
    with torch.no_grad(), without_convolution_libraries(), contextlib.suppress(_Traced):
        aot_function(run, dynamic=True, **options)(*fakes)
    return made[0]


def _interpreted(trace: Trace, fused: fx.Graph, tensors: Any) -> Any:
    # By name, since fusing drops an input that it leaves unread.
    names = (each.target for each in trace.graph.find_nodes(op="placeholder"))
    named = dict(zip(names, tensors, strict=True))
    values: dict[fx.Node, Any] = {x: named[x.target] for x in fused.find_nodes(op="placeholder")}
    # The sizes of this trace's own inputs, so that it can follow what is computed from them.
    lengths = {
        str(trace.lengths[axis].node.expr): x.shape[place]
        for given, x in zip(trace.inputs.values(), tensors, strict=False)
        for place, axis in enumerate(given.axes)
        if isinstance(axis, str)
    }

    def operand(each: Any) -> Any:
        if isinstance(each, Symbolic):
            return evaluated(each.expression, lengths)
        if isinstance(each, torch.device):
            return _CPU
        return values[each] if isinstance(each, fx.Node) else each

    for node in fused.nodes:
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), operand)
        if node.op == "call_function":
            values[node] = _call(node, args, kwargs)
    return args[0]


def _call(node: Any, args: Any, kwargs: Any) -> Any:
    target = node.target
    if isinstance(target, OpSpec):
        return target.reference(*args)
    if target is linear_node.linear:
        return linear(*args, **kwargs)
    if target is macros.OPERATOR:
        return target([x if x is None else macros.by_rows(x) for x in args[0]], args[1])
    if target is aten.linear.default and _is_usual_linear(*args, **kwargs):
        is_stored = all(x.op == "placeholder" for x in node.all_input_nodes[1:])
        return linear(args[0], [args[1]], [*args[2:], kwargs.get("bias")][:1], decodes=is_stored)
    if target is aten.scaled_dot_product_attention.default and args[0].dtype in KERNEL_DTYPES:
        result = scaled_dot_product_attention(*args, **kwargs)
        if result is not NotImplemented:
            return result
    if target is aten.view.default:  # A macro may lay its result out otherwise than stock does.
        target = aten.reshape.default
    return target(*args, **kwargs)


def _is_usual_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_matrix = weight.dim() == 2 and (bias is None or bias.dim() == 1)
    return is_matrix and x.dtype in KERNEL_DTYPES and all(type(n) is int for n in weight.shape)
