"""Checks a match by running the traced steps and the op's reference on the same small tensors.

It runs on the CPU, so it is safe during a capture, and compiles or records no shape that the model
does not have. That kernels agree with their references is for their own tests and the tuner.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._ir.graph import Symbolic, aten, calls, is_tensor, value
from warpfit._ops.spec import OpSpec

_LEADING_SIZES = (3, 4, 5)
_SYMBOLIC_WIDTH = 24
# Small rows show a misplaced epsilon, and large ones a limit.
_ROW_SCALES = (1.0, 1e-3, 20.0)


def confirms(result: Node, spec: OpSpec, args: list[Any]) -> bool:
    """Tells whether the op, given these arguments, computes what the result does."""
    leaves = [each for each in args if isinstance(each, Node)]
    if not all(_has_kernel(each, result) for each in (*leaves, result)):
        return False
    generator = torch.Generator().manual_seed(0)
    small: dict[Any, int] = {1: 1}
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        known: dict[Node, Any] = {leaf: _sample(leaf, small, generator) for leaf in leaves}
        try:
            actual = spec.reference(*fx.map_arg(args, known.__getitem__))
            expected = _evaluate(result, known)
        except (RuntimeError, TypeError, ValueError, LookupError):
            return False
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    # The same roundings give the same bits, but two spellings of a root may differ in one.
    coarsest = max(torch.finfo(each.dtype).eps for each in (actual, known[leaves[0]]))
    error = (actual.double() - expected.double()).abs().sum(-1) / expected.double().abs().sum(-1)
    return bool(error.nan_to_num().mean() <= max(coarsest / 32, 1e-6) and actual.isfinite().all())


def _has_kernel(node: Node, result: Node) -> bool:
    if not is_tensor(node):
        return False
    shape, dtype, device = value(node)
    return dtype in KERNEL_DTYPES and device == value(result).device and len(shape) > 0


def _sample(leaf: Node, small: dict[Any, int], generator: torch.Generator) -> Tensor:
    """Widths stay as they are. Other sizes shrink, and those that were equal stay equal."""
    *leading, width = value(leaf).shape
    shape = [small.setdefault(size, _LEADING_SIZES[len(small) % 3]) for size in leading]
    shape.append(_SYMBOLIC_WIDTH if isinstance(width, Symbolic) else width)
    sample = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    for index, scale in enumerate(_ROW_SCALES):
        sample.view(-1, shape[-1])[index :: len(_ROW_SCALES)] *= scale
    return sample.to(value(leaf).dtype)


def _evaluate(node: Node, known: dict[Node, Any]) -> Any:
    if node not in known:
        if node.op != "call_function":
            raise LookupError(f"{node} is not among the match's operands")
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: _evaluate(each, known))
        if calls(node, aten.reshape.default):  # Its leading sizes have shrunk with the operand's.
            x, (*leading, width) = known[node.all_input_nodes[0]], value(node).shape
            args = x, [*x.shape[: len(leading)], width]  # type: ignore[list-item]
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        # Autocast may have chosen another dtype.
        known[node] = result.to(value(node).dtype) if is_tensor(node) else result
    return known[node]
