"""For each step that a segment may hold, the lines of its forward and of its backward."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.fx import Node

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._compile import kernels
from warpfit._compile.rows import padding_of
from warpfit._ir.graph import aten, calls, is_tensor, results, value
from warpfit._ops import references
from warpfit._ops.activation import GELU, SILU
from warpfit._ops.rms_norm import ROUNDS_FIRST
from warpfit._ops.rope import fits_one_kernel

if TYPE_CHECKING:
    from warpfit._compile.segments import Segment

Rule = Callable[["Segment", Node], None]


def rule_for(node: Node) -> Rule | None:
    if node.op != "call_function" or not all(map(_is_float, node.all_input_nodes)):
        return None
    if not all(map(_is_float, results(node))):
        return None
    if calls(node, aten.add.Tensor, aten.mul.Tensor):
        return _arithmetic_rule(node)
    if calls(node, aten.to.dtype):
        return _cast if not node.kwargs and not any(node.args[2:]) else None
    if calls(node, aten.split_with_sizes.default):
        return _split if len(node.users) == len(node.args[1]) else None  # type: ignore[arg-type]
    if calls(node, aten.linear.default, kernels.linears, kernels.linear_add):
        x, weights, biases = _gemm_operands(node)
        ranks = [len(value(each).shape) for each in (x, *weights, *filter(None, biases))]
        return _gemms if ranks == [2] * (1 + len(weights)) + [1] * sum(map(bool, biases)) else None
    if node.target in _VIEWS:
        return _VIEWS[node.target]
    return _kernel if is_kernel(node) else None


def is_kernel(node: Node) -> bool:
    return kernel_call(node) is not None


def _is_float(node: Node) -> bool:
    return is_tensor(node) and value(node).dtype in KERNEL_DTYPES


def _reshape(segment: "Segment", node: Node) -> None:
    x: Any = node.args[0]
    segment.as_traced(node)
    segment.give(x, f"{segment.grad(node)}.reshape({segment.text(value(x).shape)})")


def _transpose(segment: "Segment", node: Node) -> None:
    segment.as_traced(node)
    segment.give(node.args[0], f"{segment.grad(node)}.transpose{tuple(node.args[1:])}")


def _contiguous(segment: "Segment", node: Node) -> None:
    segment.as_traced(node)
    segment.give(node.args[0], segment.grad(node))


_VIEWS: dict[Any, Rule] = {
    aten.reshape.default: _reshape,
    aten.transpose.int: _transpose,
    aten.contiguous.default: _contiguous,
}


def _cast(segment: "Segment", node: Node) -> None:
    segment.as_traced(node)
    segment.give(node.args[0], segment.grad(node), dtype=value(node).dtype)


def _split(segment: "Segment", node: Node) -> None:
    segment.as_traced(node)
    parts = ", ".join(map(segment.grad_or_zeros, results(node)))
    segment.give(node.args[0], f"torch.cat([{parts}], {node.args[2]})")


def _arithmetic_rule(node: Node) -> Rule | None:
    x, y = node.args
    if node.kwargs or not is_tensor(x) or value(x).shape != value(node).shape:
        return None
    if node.target is aten.add.Tensor:
        return _add if is_tensor(y) and value(y).shape == value(x).shape else None
    is_number = type(y) in (int, float) or (is_tensor(y) and value(y).shape in ((), (1,)))
    return _scale if is_number and value(x) == value(node) else None


def _add(segment: "Segment", node: Node) -> None:
    segment.as_traced(node)
    for term in node.args:
        segment.give(term, segment.grad(node), dtype=value(node).dtype)


def _scale(segment: "Segment", node: Node) -> None:
    x, factor = node.args
    segment.as_traced(node)
    if isinstance(factor, Node):
        segment.require_constant(factor)
    factor_text = segment.save(factor, when=x) if isinstance(factor, Node) else segment.text(factor)
    segment.give(x, f"{segment.grad(node)}.mul({factor_text})")


def _gemm_operands(node: Node) -> tuple[Any, list[Any], list[Any]]:
    x, weight, bias = node.args[:3]
    is_several = node.target is kernels.linears
    return (x, list(weight), list(bias)) if is_several else (x, [weight], [bias])  # type: ignore[arg-type]


def _gemms(segment: "Segment", node: Node) -> None:
    (x, weights, biases), padding = _gemm_operands(node), padding_of(node)
    for result in results(node):
        index: Any = result.args[1] if result is not node else 0
        weight, bias, dtype = weights[index], biases[index], value(result).dtype
        operands = [segment.cast(each, dtype) for each in (x, weight, bias)]
        product, dy = f"linear({', '.join(operands)})", segment.grad(result)
        if node.target is kernels.linear_add:
            residual = segment.text(node.args[3])
            folded = f"{residual}.addmm({operands[0]}, {operands[1]}.t())"
            product = folded if bias is None else f"{product}.add_({residual})"
            segment.give(node.args[3], dy)
            operands.append(residual)
        if padding is not None:
            product = f"live_linear({padding}, {', '.join(operands)})"
        segment.forward.append(f"{segment.text(result)} = {product}")
        rows, matrix = segment.save(operands[0], when=weight), segment.save(operands[1], when=x)
        segment.give_product(x, dy, matrix, dtype, padding)
        factors = (each if padding is None else f"{padding}.live({each})" for each in (dy, rows))
        segment.give_optional(weight, f"weight_gradient({matrix}, {', '.join(factors)})", dtype)
        segment.give(bias, f"{dy}.sum(0)", dtype=dtype, source=dy)


def kernel_call(node: Node) -> tuple[str, tuple[Any, ...]] | None:
    """The name in `kernels.NODES` of the op's autograd node, and the arguments of its `forward`."""
    op, options = node.target, node.kwargs
    args: tuple[Any, ...] = tuple(node.args)

    def norm() -> tuple[Any, ...]:
        rounding = str(options.get("rounding", "before_weight"))
        return args[-1], options.get("offset", 0.0), ROUNDS_FIRST[rounding]

    heads_first = options.get("unsqueeze_dim") == 1
    if op in (references.rms_norm, kernels.rms_norm_passing):
        return "RmsNorm" if is_tensor(node) else "RmsNormOfSum", (*args[:2], None, norm())
    if op in (references.rms_norm_add, references.add_rms_norm):
        return "RmsNorm" if is_tensor(node) else "RmsNormOfSum", (args[0], args[2], args[1], norm())
    if op is references.rms_norm_rotary:
        widths: list[Any] = [value(each).shape[-1] for each in (args[0], args[2])]
        fits = all(type(width) is int for width in widths) and fits_one_kernel(*widths)
        return ("RmsNormRope", (*args[:4], norm(), heads_first)) if fits else None
    if op is references.gated_rms_norm:
        return "GatedRmsNorm", args
    if op is references.rope:
        return "Rope", (*args, heads_first)
    if op is references.rotary:
        return "Rope", (args[0], None, *args[1:], heads_first)
    if op in (references.swiglu, references.geglu):
        gelu = GELU[str(options.get("approximate", "none"))]
        return "Glu", (*(*args, None)[:2], SILU if op is references.swiglu else gelu)
    return None


def _kernel(segment: "Segment", node: Node) -> None:
    call = kernel_call(node)
    assert call is not None
    name, args = call
    outputs: list[Node | None] = [node]
    if name in ("Rope", "RmsNormOfSum"):
        by_index = {0 if each is node else each.args[1]: each for each in results(node)}
        outputs = [by_index.get(0), by_index.get(1)]
    inputs = list(args)
    if "Rope" in name:
        for table in args[2:4]:
            segment.require_constant(table)
        inputs[2:4] = None, None
    frame = segment.frame(inputs)
    targets = ", ".join("_" if each is None else segment.text(each) for each in outputs)
    operands = ", ".join(map(segment.text, args))
    segment.forward.append(f"{targets} = {name}.forward({frame}, {operands})")
    gradient = segment.grad_or_zeros if name == "Rope" else segment.grad
    gradients = ", ".join("None" if each is None else gradient(each) for each in outputs)
    segment.step_back(f"{frame}.saved_tensors = [saved[place] for place in {frame}.places]")
    segment.step_back(f"found = {name}.first_order_gradients({frame}, {gradients})")
    segment.step_back(f"del {frame}.saved_tensors")
    is_mixed = len({value(each).dtype for each in (*node.all_input_nodes, *results(node))}) > 1
    for index, each in enumerate(inputs):
        if isinstance(each, Node):
            found = f"found[{index}]"
            cast = f".to(dtype={value(each).dtype})" if is_mixed else ""
            segment.give(each, found + cast, source=found)
    segment.step_back("del found")
