"""Decides which graphs and which calls in them are fit for kernels. The rest stay PyTorch's."""

import math
import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from warpfit._codegen.scalars import C_TYPES, kind_of
from warpfit._codegen.tensors import Unsupported
from warpfit._compat.schemas import OpOverload, schema
from warpfit._core.errors import Declined

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LIBRARY = re.compile(r"convolution|attention|mm$|mv$|^dot$|^lstm$|^gru$|rnn")
_NUMBER_TYPES = ("number", "Optional[number]", "Tensor")
# For each kind of operand, the ops that eager PyTorch may refuse it to, though a trace does not.
_REFUSED = {
    "f32": re.compile(r"^bitwise_"),
    "i64": re.compile(r"softmax|pool|norm|^var|^std"),
    "bool": re.compile(r"softmax|pool|norm|^var|^std|^abs|^addc|^arg|clamp|relu|sub$|^threshold$"),
}


def arguments_of(node: Node) -> list[Any]:
    """Lists all of a call's arguments, in the schema's order."""
    target: Any = node.target
    omitted = schema(target).arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in omitted)]


def aten_name(target: Any) -> str:
    """Returns an op's name without its overload, or "" if it is neither ATen's nor a prim."""
    is_aten = isinstance(target, OpOverload) and target.namespace in ("aten", "prims")
    return target.overloadpacket.__name__ if is_aten else ""


def is_empty(traced: Any) -> bool:
    """Tells whether it is a tensor that has no elements in any call."""
    return isinstance(traced, torch.Tensor) and any(type(n) is int and n == 0 for n in traced.shape)


def require_plain(traced: Iterable[Any]) -> None:
    """Refuses a graph with a value that a buffer and its sizes cannot describe."""
    for each in traced:
        if isinstance(each, torch.Tensor) and (each.layout != torch.strided or each.is_nested):
            raise Declined("it has a sparse or nested tensor")
        if isinstance(each, torch.Tensor) and (each.is_neg() or each.is_conj()):
            raise Declined("it has a tensor whose sign is not in its memory, as after conj()")
        if isinstance(each, (torch.Tensor, *SYMBOLIC)) and free_unbacked_symbols(each):
            raise Declined("a size or a number in it depends on the data")
        sizes = each.shape if isinstance(each, torch.Tensor) else ()
        if any(isinstance(size, torch.SymInt) and size.node.hint == 0 for size in sizes):
            raise Declined("a length in it varies, and is 0")


def require_kernels(traced: Iterable[Any], device: torch.device) -> None:
    """Refuses a call unless a kernel can take each of these operands and results."""
    for each in traced:
        if isinstance(each, torch.SymFloat | torch.SymBool):
            raise Unsupported("it takes a number that varies")
        if not isinstance(each, torch.Tensor):
            continue
        if each.dtype not in C_TYPES:
            raise Unsupported(f"kernels do not take {_name(each.dtype)}")
        if each.device != device:
            raise Unsupported(f"it uses a tensor on {each.device}")
        if is_empty(each):
            raise Unsupported("it has an empty tensor")


def require_accepted(node: Node, name: str) -> None:
    """Refuses a call that eager PyTorch may raise for, because of its operands' dtypes."""
    for operand in node.args[: 2 if name.endswith("sub") else 1]:
        x = operand.meta.get("val") if isinstance(operand, Node) else None
        if isinstance(x, torch.Tensor) and _REFUSED[kind_of(x.dtype)].search(name):
            raise Unsupported(f"it is not covered for {_name(x.dtype)}")


def require_numbers_in_range(
    node: Node, dtype: torch.dtype, known: dict[Node, Any], exempt: Collection[Node]
) -> None:
    """Refuses a call with a number that its result's dtype may not hold.

    PyTorch wraps such a number, widens the op or raises, by op and by device.
    """
    target: Any = node.target
    is_narrow = dtype.itemsize < 4 and dtype != torch.bfloat16
    is_mixed = torch.Tag.pointwise in target.tags and len(node.all_input_nodes) > 1
    for parameter, value in zip(schema(target).arguments, arguments_of(node), strict=True):
        if dtype == torch.bool or str(parameter.type) not in _NUMBER_TYPES:
            continue
        if not isinstance(value, Node) or value in known:
            fits = holds(dtype, known[value] if isinstance(value, Node) else value)
        elif isinstance(traced := value.meta.get("val"), torch.Tensor):
            is_wider = not traced.shape and traced.itemsize > 2 and value not in exempt
            fits = not (is_wider and is_mixed and dtype == torch.float16)
        else:
            fits = not is_narrow or value in exempt
        if not fits:
            raise Unsupported(f"it takes a number that {_name(dtype)} may not hold")


def holds(dtype: torch.dtype, number: Any) -> bool:
    """Tells whether the number is within the dtype's range."""
    if not isinstance(number, int | float) or dtype == torch.bool:
        return True
    if dtype.is_floating_point:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def is_meant_for_pytorch(node: Node, device: torch.device) -> bool:
    """Tells whether a call counts as no fallback: a library's, a written kernel's or the host's."""
    is_ours = getattr(node.target, "namespace", "") == "warpfit"
    if is_ours or _LIBRARY.search(aten_name(node.target)):
        return True
    # Dynamo does arithmetic on Python's floats in tensors.
    traced = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    tensors = [each for each in traced if isinstance(each, torch.Tensor)]
    is_foreign = device.type != "cpu" or any(each.dtype == torch.float64 for each in tensors)
    return bool(tensors) and is_foreign and all(each.is_cpu and not each.shape for each in tensors)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
