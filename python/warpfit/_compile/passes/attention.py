"""Holds the rules for attention that a model writes out itself, and for its rotation."""

from typing import Any

from torch.fx import Node

from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._ir.calls import ATTENTION
from warpfit._ir.graph import aten, calls, columns, insert, replace, results, value
from warpfit._ir.rules import rule
from warpfit._ops.patterns import Capture, call, settings, tensors
from warpfit._ops.rope import rotary
from warpfit._ops.spec import spec_of

_x, _cos, _sin, _axis = *tensors("x cos sin"), *settings("axis")
_low, _high = (Capture(name, inner=_x.columns()) for name in ("low", "high"))
_c, _s = _cos.unsqueeze(_axis), _sin.unsqueeze(_axis)


@rule(call(ATTENTION))
def spare_weights(node: Node) -> bool:
    """Tells eager attention that nothing reads its weights, so that it need not make them."""
    is_unread = all(item.args[1] == 0 or not item.users for item in results(node))
    if is_unread and node.meta.get("is_eager"):
        node.update_kwarg("needs_weights", False)
    return True


@rule(call("cat", [(_low * _c).sub(_high * _s), _high * _c + _low * _s], Capture("dim")))
def rotate_by_half_tables(node: Node, /, **found: Any) -> bool:
    """Recognises RoPE by halves whose tables have a column for each pair, and doubles those."""
    x, cos, sin, axis = (found[name] for name in ("x", "cos", "sin", "axis"))
    half = value(cos).shape[-1]
    if type(half) is not int or found["dim"] not in (-1, 3) or value(node).shape != value(x).shape:
        return False
    halves = [columns(found[name]) for name in ("low", "high")]
    table, spec = value(cos)._replace(shape=(*value(cos).shape[:-1], 2 * half)), spec_of(rotary)
    is_usual = value(cos) == value(sin) and {table.dtype, value(x).dtype} <= {*KERNEL_DTYPES}
    if not (is_usual and halves == [(x, 0, half), (x, half, 2 * half)]):
        return False
    if value(x).shape[-1] != 2 * half or not spec.accepts(value(x), table, table, axis):
        return False

    def doubled(each: Node) -> Node:
        made = (user for user in each.users if user < node and undoubled(user) is each)
        return next(made, None) or insert(node, aten.cat.default, [each, each], -1, like=table)

    replace(node, insert(node, spec, x, doubled(cos), doubled(sin), axis, like=value(node)))
    return True


def undoubled(table: Any) -> Node | None:
    """Returns the tensor that a table holds twice, side by side, or None."""
    if not calls(table, aten.cat.default):
        return None
    parts, dim = table.args
    return parts[0] if dim == -1 and parts == [parts[0]] * 2 else None  # type: ignore[index,return-value]
