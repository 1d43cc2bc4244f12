"""Whether a program's body is a pure function of its tensors, which a CUDA Graph can stand for."""

import ast
import re
import textwrap

import torch
from torch import fx

from warpfit._compat.schemas import OpOverload, schema
from warpfit._ir.graph import is_tensor, value

# Fewer launches cost less than the copies into and out of a graph.
_FEWEST_STEPS = 16


def graph_inputs(graph: fx.Graph, body: list[str]) -> list[str]:
    """The guards' variables that the body reads, its first tensor first; none if it is not pure."""
    output = graph.output_node().args[0]
    if not (
        torch.is_grad_enabled()
        and is_tensor(output)
        and value(output).device.type == "cuda"
        and len(graph.nodes) - len(graph.find_nodes(op="placeholder")) >= _FEWEST_STEPS
        and all(map(_is_pure, graph.nodes))
    ):
        return []
    tree = ast.parse("def body():\n" + textwrap.indent("\n".join(body), "    "))
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    inputs = graph.find_nodes(op="placeholder")
    tensors = [str(node.target) for node in inputs if is_tensor(node) and node.users]
    # Variables that the guards fetched, and the sizes that they bound.
    return list(dict.fromkeys(tensors + sorted(filter(re.compile(r"[vs]\d+").fullmatch, names))))


def _is_pure(node: fx.Node) -> bool:
    if node.op == "call_method":  # Attention, whose function is looked at when it is known.
        return node.target in ("__call__", "mix") and not node.kwargs.get("dropout")
    if isinstance(node.target, OpOverload):
        is_random = torch.Tag.nondeterministic_seeded in node.target.tags
        return not (is_random or schema(node.target).is_mutable)
    return node.op != "call_function" or bool(node.users)
