"""Keeps activations as matrices from one GEMM to the next, which saves a view around each step."""

import math
import operator
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from warpfit._compat.schemas import is_erased
from warpfit._compile import kernels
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
from warpfit._ops import references

GEMMS = (aten.linear.default, kernels.linears, kernels.linear_add)

# The operands that have a row for each token.
_ROWS: dict[Any, tuple[int, ...]] = {
    aten.linear.default: (0,),
    kernels.linears: (0,),
    kernels.linear_add: (0, 3),
    kernels.rms_norm_passing: (0,),
    references.rms_norm: (0,),
    references.add_rms_norm: (0, 1),
    references.rms_norm_add: (0, 1),
    references.swiglu: (0, 1),
    references.geglu: (0, 1),
    aten.add.Tensor: (0, 1),
    aten.mul.Tensor: (0, 1),
    aten.to.dtype: (0,),
    aten.dropout.default: (0,),
    aten.split_with_sizes.default: (0,),
}


def flatten(graph: fx.Graph) -> None:
    matrices: dict[Node, Node] = {}
    for node in live(graph):
        rows = _row_operands(node)
        if rows and (calls(node, *GEMMS, kernels.rms_norm_passing) or any(map(_unflattens, rows))):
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
    """Marks the GEMMs that have a row for each token of a sorted padded batch."""
    inputs = graph.find_nodes(op="placeholder")
    padding = next((node for node in inputs if node.meta.get("is_padding")), None)
    states = next((node for node in inputs if node.meta.get("is_first_argument")), None)
    if padding is None or states is None or not torch.is_grad_enabled():
        return
    *leading, _ = value(states).shape
    if len(leading) != 2 or leading[0] != 1 or not isinstance(leading[1], Symbolic):
        return
    for node in graph.nodes:
        if calls(node, *GEMMS) and value(node.args[0]).shape[:-1] == (leading[1],):  # type: ignore[arg-type]
            node.meta["padding"] = str(padding.target)


def padding_of(node: Node) -> str | None:
    """The variable that holds the padding which this GEMM may skip."""
    return node.meta.get("padding")


def _row_operands(node: Node) -> list[Node]:
    """Nothing, unless the step treats each row alike and alone."""
    if not calls(node, *_ROWS):
        return []
    given = [each for index, each in enumerate(node.args) if index in _ROWS[node.target]]
    if any(isinstance(each, Node) and not is_tensor(each) for each in given):
        return []
    # A single number, such as a layer's scale, broadcasts over a matrix as well.
    rows = [each for each in given if is_tensor(each) and value(each).shape not in ((), (1,))]
    leading = {value(each).shape[:-1] for each in rows}
    if len(leading) != 1 or len(leading.pop()) < 2 or any(0 in value(each).shape for each in rows):
        return []
    if calls(node, aten.split_with_sizes.default) and not is_last_dim(node.args[2], rows[0]):
        return []
    if calls(node, aten.linear.default) and len(value(node).shape) != len(value(rows[0]).shape):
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
