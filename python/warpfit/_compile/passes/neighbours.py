"""Holds the rules that spare an op's neighbours a copy or an add."""

import operator
from typing import Any

from torch.fx import Node

from warpfit._ir.calls import DELTA_RULE
from warpfit._ir.graph import aten, calls, columns, insert, replace, rewire, unpack, value
from warpfit._ir.rules import rule
from warpfit._ops.linear import linear
from warpfit._ops.patterns import ANY, Capture, call, settings, tensors
from warpfit._ops.rms_norm import add_rms_norm, rms_norm, rms_norm_add, rms_norm_passing
from warpfit._ops.rope import rotary
from warpfit._ops.spec import spec_of

_x, _q, _k, _copies = *tensors("x q k"), *settings("copies")
_SUMS = (aten.add.Tensor, spec_of(add_rms_norm), spec_of(rms_norm_add))


@rule(call(rotary, Capture("norm", inner=call(rms_norm)).transpose(1, 2)))
def rotate_before_transposing(node: Node, norm: Node) -> bool:
    """Lets the norm over each head meet the rotation that it can be fused with."""
    _, cos, sin, axis = node.args
    like = value(norm)._replace(dtype=value(node).dtype)
    turned = insert(node, spec_of(rotary), norm, cos, sin, 2 if axis == 1 else 1, like=like)
    replace(node, insert(node, aten.transpose.int, turned, 1, 2, like=value(node)))
    return True


@rule(call(DELTA_RULE, ANY, _q.repeat_interleave(_copies, 2), _k.repeat_interleave(_copies, 2)))
def share_heads(node: Node, q: Node, k: Node, copies: int) -> bool:
    """Lets the delta rule read a group's queries and keys where they are, with no copy a head."""
    rewire(node, node.args[0], q, k, *node.args[3:], **node.kwargs)
    return True


@rule(call(rms_norm, _x))
def pass_residual_through_norm(node: Node, x: Node) -> bool:
    """Lets the norm's backward kernel add the gradient that reaches x through a later sum."""
    later = [user for user in x.users if user > node and _adds(user, x)]
    if later:
        both = insert(node, spec_of(rms_norm_passing), *node.args, like=None)
        again = insert(node, operator.getitem, both, 1, like=value(x))
        for user in later:
            user.replace_input_with(x, again)
        unpack(both, [node])
    return bool(later)


def _adds(user: Node, x: Node) -> bool:
    return calls(user, *_SUMS) or (calls(user, linear) and user.args[3] is x)


@rule(_x)
def split_for_slices(_: Node, x: Node) -> bool:
    """Makes one split of slices that cover x. Each slice's backward would fill a whole tensor."""
    parts = {user: columns(user) for user in x.users if calls(user, aten.slice.Tensor)}
    ranges = sorted((part[1:], user) for user, part in parts.items() if part is not None)
    edges: list[Any] = [0, *(stop for (_, stop), _ in ranges)]
    if len(ranges) < 2 or edges != [*(start for (start, _), _ in ranges), value(x).shape[-1]]:
        return False
    sizes, users = [stop - start for (start, stop), _ in ranges], [user for _, user in ranges]
    if min(sizes) >= 0:
        unpack(insert(min(users), aten.split_with_sizes.default, x, sizes, -1, like=None), users)
    return True
