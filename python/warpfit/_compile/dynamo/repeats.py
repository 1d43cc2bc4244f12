"""Eliminates common subexpressions, such as the mask that each layer of a model makes again."""

import operator

from torch import fx

from warpfit._codegen.eager_layouts import storages
from warpfit._compat.schemas import OpOverload, is_mutable, is_random


def merge_repeats(graph: fx.Graph) -> None:
    """Drops each op that repeats an earlier one. Results keep memory of their own."""
    returned = storages([each.meta.get("val") for each in graph.output_node().all_input_nodes])
    earlier: dict[tuple[object, str], fx.Node] = {}
    for node in [*graph.nodes]:
        made = storages(node.meta.get("val"))
        if is_mutable(node.target):
            earlier.clear()
        elif _is_pure(node) and made and made.isdisjoint(returned):
            # Unlike `==`, the text tells 1 from 1.0, and 0.0 from -0.0.
            first = earlier.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _is_pure(node: fx.Node) -> bool:
    """Nothing says whether a custom op draws random numbers, or counts its calls."""
    target = node.target
    is_known = isinstance(target, OpOverload) and target.namespace in ("aten", "prims")
    return target is operator.getitem or (is_known and not is_random(target))
