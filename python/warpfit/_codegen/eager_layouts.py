"""Finds how eager lays out an op's result, by running the op on invented operands.

A trace has its own rules for that, which can be trusted only where all is row-major.
"""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from warpfit._codegen.sizes import extent
from warpfit._compat.modes import TorchDispatchMode
from warpfit._compat.schemas import is_random
from warpfit._core.errors import Declined
from warpfit._ir.graph import aten
from warpfit._ir.plan import leaves

_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"}
_OPERATORS |= {"and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor"}
_MOST_AXES = 8
_MOST_BYTES = 2**28
# Invented integers could fail their assertions on a GPU, or be pivots that LAPACK does not check.
_FRAGILE = re.compile(r"repeat_interleave|segment_reduce|assert|lu_solve|lu_unpack|ldl_solve")


def hint(size: Any) -> int:
    """Gives a size as it was traced, without a guard."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def order_of(x: Tensor) -> list[int]:
    """Lists the axes from the outermost in memory to the innermost."""
    return sorted(range(x.dim()), key=lambda axis: (-hint(x.stride(axis)), hint(x.shape[axis]) < 2))


def is_row_major(x: Tensor) -> bool:
    """Tells whether its axes lie in their own order, with gaps and broadcasts or without."""
    long = [axis for axis in order_of(x) if hint(x.shape[axis]) > 1 and hint(x.stride(axis))]
    return long == sorted(long)


def storages(values: Any) -> set[torch.UntypedStorage]:
    """Returns the memory that the tensors among the values lie in."""
    return {x.untyped_storage() for x in leaves(values, Tensor) if x.layout == torch.strided}


def layouts(graph: fx.Graph, example: Callable[[fx.Node], Any]) -> dict[fx.Node, Tensor]:
    """Gives a meta tensor that lies as eager's does, for each result that a trace may get wrong."""
    if any(torch.Tag.inplace_view in _tags(_name(node)) for node in graph.nodes):
        return {}  # The examples show only the last shape of each tensor.
    made: dict[fx.Node, Any] = {}
    answers: dict[str, Any] = {}  # A model's layers repeat each other.

    def operand(node: fx.Node) -> Any:
        return _Operand(example(node), made.get(node))

    for node in graph.nodes:
        results, inputs = [*leaves(example(node), Tensor)], node.all_input_nodes
        if not (results and inputs) or any(example(x) is None for x in inputs):
            continue
        if written := [x for x in inputs if example(x) is example(node) and _name(node)[-1] == "_"]:
            made[node] = made.get(written[0])
        elif node.target is operator.getitem and isinstance(made.get(inputs[0]), list):
            made[node] = made[inputs[0]][node.args[1]]
        elif _is_pytorchs(node) and "out" not in node.kwargs:
            given = [*leaves([*map(example, inputs)], Tensor)]
            is_view = storages(results) <= storages(given)
            is_doubtful = not (is_view or all(map(_is_plain, given + results)))
            # A decomposition may also take integers that the op itself has no kernel for.
            is_integer = given and not given[0].is_floating_point()
            is_whole = is_integer and not (is_view or _is_pointwise(node))
            if is_doubtful or is_whole or any(_differ(made.get(x), example(x)) for x in inputs):
                call = fx.map_arg((node.args, node.kwargs), operand)
                if (key := repr((node.target, call))) not in answers:
                    answers[key] = _asked(node, call, example(node), is_view)
                made[node] = answers[key]
    return {node: x for node, x in made.items() if isinstance(x, Tensor)}


class _Operand:
    """Describes an operand as it was traced, with the strides that it has in eager."""

    def __init__(self, value: Any, laid: Tensor | None) -> None:
        self.value, self.bytes = value, 0
        if isinstance(value, Tensor):
            self.shape = [*map(hint, value.shape)]
            self.strides = [*map(hint, (value if laid is None else laid).stride())]
            self.bytes = extent(self.shape, self.strides) * value.itemsize
        elif isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            self.value = value.node.hint

    def __repr__(self) -> str:
        x = self.value
        if not isinstance(x, Tensor):
            return repr(x)
        return repr((self.shape, self.strides, x.dtype, x.device, x.requires_grad))

    def invented(self, is_miniature: bool, is_view: bool, number: int) -> Any:
        """A miniature has at most two elements an axis, and strides that compare as the real do."""
        if not isinstance(x := self.value, Tensor):
            return x
        shape, strides, ranks = self.shape, self.strides, sorted({0, *self.strides})
        if is_miniature:
            shape = [min(size, 2) for size in shape]
            strides = [2 ** ranks.index(each) // 2 for each in strides]
        device, number = "meta" if is_view else x.device, x.is_floating_point() or number
        room = torch.full([extent(shape, strides)], number, dtype=x.dtype, device=device)
        return room.as_strided(shape, strides).requires_grad_(x.requires_grad)


class _Harmless(TorchDispatchMode):
    """Stops before an op that draws, that is not PyTorch's, or that needs real elements."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_random(op) or op.namespace != "aten" or _FRAGILE.search(str(op)):
            raise Declined(f"it calls {op}")
        return op(*args, **kwargs or {})


def _asked(node: fx.Node, call: Any, traced: Any, is_view: bool) -> Any:
    """Runs the op. Gives None where that fails, and the trace's own layout then stands."""
    operands = [*leaves(call, _Operand), *(_Operand(x, None) for x in leaves(traced, Tensor))]
    is_pointwise = _is_pointwise(node)
    is_miniature = not is_view and (is_pointwise or max(x.bytes for x in operands) > _MOST_BYTES)
    if any(x.dim() > _MOST_AXES or 0 in map(hint, x.shape) for x in leaves(traced, Tensor)):
        return None

    def described(found: Any, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return None
        shape = [*map(hint, like.shape)]
        if is_miniature:
            return torch.empty_permuted(shape, order_of(found), device="meta")
        return torch.empty_strided(shape, found.stride(), device="meta")

    def run(lay: Callable[[Tensor], Tensor]) -> Any:
        def invented(x: Any) -> Any:
            # As an integer, 0 is a position in any tensor, and 1 a divisor.
            x = x.invented(is_miniature, is_view, int(is_pointwise)) if type(x) is _Operand else x
            return lay(x) if isinstance(x, Tensor) else x

        function: Any = getattr(Tensor, _name(node)) if node.op == "call_method" else node.target
        with torch.no_grad():
            args, kwargs = fx.node.map_aggregate(call, invented)
            with _Harmless():
                function(*args, **kwargs)
            found = function(*args, **kwargs)  # Under a mode, some ops take another way.
        is_one = isinstance(traced, Tensor)
        return described(found, traced) if is_one else [*map(described, found, traced)]

    try:
        return run(lambda x: x)
    except (Declined, torch.OutOfMemoryError):
        return None
    except Exception as error:
        if "not implemented for '" in str(error):
            raise Declined(f"eager refuses the dtype of an operand of {_name(node)}") from error
        try:
            run(Tensor.contiguous)
        except Exception:
            return None
        raise Declined(f"eager refuses the layout of an operand of {_name(node)}") from error


def _is_plain(x: Tensor) -> bool:
    strides = [step for step in map(hint, x.stride()) if step]
    return strides == sorted(strides, reverse=True)


def _differ(laid: Any, traced: Any) -> bool:
    return isinstance(laid, Tensor) and laid.stride() != (*map(hint, traced.stride()),)


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in _tags(_name(node))


def _is_pytorchs(node: fx.Node) -> bool:
    home = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    is_known = node.op == "call_method" or home in ("torch", "_operator") or node.target is getattr
    return is_known and not _name(node).startswith("_")


@functools.cache
def _tags(name: str) -> set[Any]:
    name = _OPERATORS.get(name, name).partition(".")[0]
    op: Any = getattr(aten, name, None) if name[:1].isalpha() else None
    return {tag for each in getattr(op, "overloads", list)() for tag in getattr(op, each).tags}
