"""The cheapest Python for each step of a graph."""

import operator
from typing import Any

import torch
from torch.fx import Node

from warpfit._compile import kernels
from warpfit._compile.rows import padding_of
from warpfit._ir.graph import Symbolic, aten, calls, is_tensor, results, value
from warpfit._ops.layout import laid_out
from warpfit._trace.guards import is_name, literal
from warpfit._trace.sizes import as_python

# These have a tensor method with the same arguments, which costs half of what `torch.ops` does.
_METHODS = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.neg.default),
    *(aten.matmul.default, aten.sigmoid.default, aten.tanh.default, aten.softmax.int),
    *(aten.reshape.default, aten.transpose.int, aten.permute.default, aten.unsqueeze.default),
    *(aten.expand.default, aten.split_with_sizes.default, aten.contiguous.default),
}
_FUNCTIONS: dict[Any, str] = {
    aten.linear.default: "linear",
    laid_out: "laid_out",
    aten.cat.default: "torch.cat",
    aten.dropout.default: "torch.dropout",
    aten.layer_norm.default: "torch.layer_norm",
    aten.silu.default: "torch._C._nn.silu",
    aten.gelu.default: "torch._C._nn.gelu",
    **{op: name for name, op in kernels.REFERENCES.items()},
}


def is_unpacked(node: Node) -> bool:
    """Whether the node is an item that gets its name in the assignment of the whole."""
    return calls(node, operator.getitem) and _count(node.args[0]) is not None


def assignment(node: Node, names: dict[Node, str], function: str | None = None) -> str:
    """`function` is called in place of the node's own."""
    target = names[node]
    if (count := _count(node)) is not None:
        items = {item.args[1]: names[item] for item in results(node)}
        target = "".join(f"{items.get(index, '_')}, " for index in range(count)).rstrip()
    return f"{target} = {_call(node, names, function)}"


def text(operand: Any, names: dict[Node, str]) -> str:
    if isinstance(operand, Node):
        return names[operand]
    if isinstance(operand, Symbolic):
        return as_python(operand.expression)
    if isinstance(operand, torch.Size):
        return f"torch.Size({literal(operand)})"
    if isinstance(operand, list):
        return f"[{', '.join(text(each, names) for each in operand)}]"
    if isinstance(operand, tuple):
        return f"({''.join(text(each, names) + ', ' for each in operand)})"
    if isinstance(operand, dict):
        items = (f"{literal(key)}: {text(each, names)}" for key, each in operand.items())
        return f"{{{', '.join(items)}}}"
    return literal(operand)


def _count(node: Any) -> int | None:
    """How many tensors the step returns, if that is a known number of several."""
    if calls(node, kernels.linears, aten.split_with_sizes.default):
        return len(node.args[1])  # type: ignore[arg-type]
    return 2 if calls(node, *kernels.REFERENCES.values()) and not is_tensor(node) else None


def _call(node: Node, names: dict[Node, str], function: str | None) -> str:
    target: Any = node.target
    args = [text(each, names) for each in node.args]
    keywords = [
        f"{key}={text(each, names)}" if is_name(key) else f"**{{{key!r}: {text(each, names)}}}"
        for key, each in node.kwargs.items()
    ]
    everything, rest = ", ".join(args + keywords), ", ".join(args[1:] + keywords)
    if function is not None:
        return f"{function}({everything})"
    if node.op == "call_method":
        return f"{args[0]}({rest})" if target == "__call__" else f"{args[0]}.{target}({rest})"
    if target is operator.getitem:
        return f"{args[0]}[{args[1]}]"
    if target is aten.to.dtype and not keywords and not any(node.args[2:]):
        return f"{args[0]}.to(dtype={args[1]})"
    if (padding := padding_of(node)) is not None and target is not kernels.linears:
        return f"padded_linear({padding}, {everything})"
    if target is kernels.linear_add and node.args[2] is None and len(value(node).shape) == 2:
        return f"add_projection({args[3]}, {args[0]}, {args[1]})"
    if target in _METHODS and isinstance(node.args[0], Node):
        return f"{args[0]}.{target.overloadpacket.__name__}({rest})"
    return f"{_FUNCTIONS.get(target, f'torch.ops.{target}')}({everything})"
