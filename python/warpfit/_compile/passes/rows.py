"""Keeps activations as matrices from one GEMM to the next, which saves a view around each step."""

import math
import operator
from typing import Any

from torch import fx
from torch.fx import Node

from warpfit._compat.schemas import is_erased
from warpfit._ir.graph import (
    Symbolic,
    Value,
    aten,
    calls,
    insert,
    is_last_dim,
    is_tensor,
    live,
    prune,
    value,
)
from warpfit._ops.linear import linear
from warpfit._ops.rms_norm import rms_norm_passing
from warpfit._ops.spec import spec_of

# The operands that have a row for each token. An OpSpec says it of itself.
_ROWS: dict[Any, tuple[int, ...]] = {
    linear: (0, 3),
    aten.add.Tensor: (0, 1),
    aten.mul.Tensor: (0, 1),
    aten.to.dtype: (0,),
    aten.dropout.default: (0,),
    aten.split_with_sizes.default: (0,),
}


def flatten(graph: fx.Graph) -> None:
    """Gives matrices to the GEMMs, and to the steps after them that treat each row alike."""
    matrices: dict[Node, Node] = {}
    for node in live(graph):
        rows = _row_operands(node)
        if rows and (calls(node, linear, spec_of(rms_norm_passing)) or any(map(_unflattens, rows))):
            for operand in rows:
                if operand not in matrices or is_erased(matrices[operand]):
                    matrices[operand] = _as_matrix(operand, node)
                node.replace_input_with(operand, matrices[operand])
                prune(operand)
            if calls(node, aten.split_with_sizes.default):
                node.update_arg(2, -1)
            for result in [node] if is_tensor(node) else list(node.users):
                _restore(result)


def skip_padding(graph: fx.Graph) -> None:
    """Gives the padding to the GEMMs that have a row for each token of a sorted padded batch."""
    inputs = graph.find_nodes(op="placeholder")
    padding = next((node for node in inputs if node.meta.get("is_padding")), None)
    states = next((node for node in inputs if node.meta.get("is_first_argument")), None)
    if padding is None or states is None:
        return
    *leading, _ = value(states).shape
    if len(leading) == 2 and leading[0] == 1 and isinstance(leading[1], Symbolic):
        for node in graph.find_nodes(op="call_function", target=linear):
            if value(node.args[0]).shape[:-1] == (leading[1],):
                node.update_kwarg("padding", padding)


def _row_operands(node: Node) -> list[Node]:
    """Gives nothing, unless the step treats each row alike and alone."""
    places = _ROWS.get(node.target) or range(getattr(node.target, "rows", 0))
    given = [each for index, each in enumerate(node.args) if index in places]
    if any(isinstance(each, Node) and not is_tensor(each) for each in given):
        return []
    # A single number, such as a layer's scale, broadcasts over a matrix as well.
    rows = [each for each in given if is_tensor(each) and value(each).shape not in ((), (1,))]
    leading = {value(each).shape[:-1] for each in rows}
    if len(leading) != 1 or len(leading.pop()) < 2 or any(0 in value(each).shape for each in rows):
        return []
    if calls(node, aten.split_with_sizes.default) and not is_last_dim(node.args[2], rows[0]):
        return []
    is_whole = is_tensor(node) or all(calls(user, operator.getitem) for user in node.users)
    return list(dict.fromkeys(rows)) if is_whole else []


def _matrix(of: Value) -> Value:
    *leading, width = of.shape
    rows = math.prod(size.expression if isinstance(size, Symbolic) else size for size in leading)
    return of._replace(shape=(rows if isinstance(rows, int) else Symbolic(rows), width))


def _unflattens(node: Node) -> bool:
    source: Any = node.args[0] if calls(node, aten.reshape.default) else None
    return is_tensor(source) and value(source) == _matrix(value(node))


def _as_matrix(node: Node, user: Node) -> Node:
    source: Any = node.args[0] if calls(node, aten.reshape.default) else node
    if _unflattens(node):
        return source  # type: ignore[no-any-return]
    matrix = _matrix(value(node))
    return insert(user, aten.reshape.default, source, list(matrix.shape), like=matrix)


def _restore(result: Node) -> None:
    """The result has become a matrix. Its users get the old shape until they are flattened too."""
    whole = value(result)
    result.meta["value"] = _matrix(whole)
    restored = insert(result.next, aten.reshape.default, result, list(whole.shape), like=whole)
    result.replace_all_uses_with(restored, lambda user: user is not restored)
