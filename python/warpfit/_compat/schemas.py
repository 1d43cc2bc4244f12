"""Reads the schemas of PyTorch's operators, and the private state of FX's nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket

# A trace holds this where the code turns gradients on or off.
SET_GRAD_ENABLED = torch._C._set_grad_enabled
# Opens a `torch.library.Library` whose registrations end with the context.
scoped_library = torch.library._scoped_library


def schema(op: Any) -> torch.FunctionSchema:
    """Returns an operator's declared arguments and results."""
    return op._schema  # type: ignore[no-any-return]


def named_arguments(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Returns all of a call's arguments by name, in the schema's order and with its defaults."""
    named = {each.name: each.default_value for each in schema(op).arguments}
    return named | dict(zip(named, args, strict=False)) | dict(kwargs or {})


def overload_name(op: OpOverload) -> str:
    """Returns "Tensor" for `aten.add.Tensor`."""
    return str(op._overloadname)


def is_mutable(target: Any) -> bool:
    """Tells whether a node's target is an operator that writes to an operand."""
    return isinstance(target, OpOverload) and target._schema.is_mutable


def is_view(target: Any) -> bool:
    """Tells whether a node's target is an operator whose result may share an operand's memory."""
    returns = target._schema.returns if isinstance(target, OpOverload) else ()
    return any(each.alias_info is not None for each in returns)


def is_random(target: Any) -> bool:
    """Tells whether a node's target is an operator that draws random numbers."""
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def is_erased(node: torch.fx.Node) -> bool:
    """Tells whether the node has left its graph."""
    return node._erased
