"""Writes a graph as straight-line Python."""

import torch
from torch import fx
from torch.fx import Node

from warpfit._compile import kernels, segments
from warpfit._ir import spelling

_OPS = {op: name for name, op in kernels.REFERENCES.items()}


def ops_in(graph: fx.Graph) -> list[str]:
    return list(dict.fromkeys(_OPS[node.target] for node in graph.nodes if node.target in _OPS))


def write(graph: fx.Graph) -> tuple[list[str], list[str]]:
    """The classes that the program needs, and its body."""
    names = {node: str(node.target) for node in graph.find_nodes(op="placeholder")}
    steps = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    names |= {node: f"t{index}" for index, node in enumerate(steps)}
    runs = segments.partition(graph) if torch.is_grad_enabled() else [(steps, False)]
    definitions: list[str] = []
    body: list[str] = []
    for index, (run, is_segment) in enumerate(runs):
        one_by_one = [line for node in run for line in _step(node, run, names, is_segment)]
        if not is_segment:
            body += one_by_one
            continue
        segment = segments.Segment(f"Segment{index}", run, names)
        definitions += segment.definition(one_by_one)
        body += [
            "try:",
            *(f"    if {obstacle}: raise Error" for obstacle in segment.obstacles()),
            f"    {segment.call('record')}",
            "except Error:",  # A segment has no effects, so its steps can start over.
            f"    {segment.call('one_by_one')}",
            *_freeing(segment.inputs, run[-1], names),
        ]
    return definitions, [*body, f"return {spelling.text(graph.output_node().args[0], names)}"]


def _step(node: Node, run: list[Node], names: dict[Node, str], keeps_inputs: bool) -> list[str]:
    if spelling.is_unpacked(node):
        return []
    lines = [spelling.assignment(node, names)]
    if node.target in _OPS:
        fallback = spelling.assignment(node, names, f"failed(error, {_OPS[node.target]!r})")
        lines = [f"try: {lines[0]}", f"except Error as error: {fallback}"]
    operands = [each for each in node.all_input_nodes if each in run or not keeps_inputs]
    return lines + _freeing(operands, node, names)


def _freeing(operands: list[Node], after: Node, names: dict[Node, str]) -> list[str]:
    """A local name would keep a tensor alive to the end of the layer."""
    spent = [
        x for x in operands if x.op != "placeholder" and all(user <= after for user in x.users)
    ]
    return [f"del {', '.join(names[each] for each in spent)}"] if spent else []
