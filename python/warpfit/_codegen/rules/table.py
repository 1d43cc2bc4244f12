"""Keeps the table of lowering rules.

A rule gets the op's first result, and then all its arguments by position, with defaults filled
in. What it returns is reshaped and typed as the op's results were in the trace.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from warpfit._codegen.sizes import Shape
from warpfit._codegen.tensors import Tensor
from warpfit._compat.schemas import OpOverload, overload_name


class Result(NamedTuple):
    """Describes an op's first result, as it was traced."""

    shape: Shape
    dtype: torch.dtype


Rule = Callable[..., Tensor | Sequence[Tensor]]
_R = TypeVar("_R", bound=Rule)

# By "name.overload", or by the name alone for all its overloads. Prims are "prims.name".
RULES: dict[str, Rule] = {}
# The rules whose results share their first argument's memory in PyTorch.
VIEWS: set[Rule] = set()
# Those that read `tensors.CHECKS`.
CHECKED: set[Rule] = set()
# Those that may leave elements of an operand unread. They count a negative position from the end.
SELECTIVE: set[Rule] = set()


def rule(
    *names: str, is_view: bool = False, is_checked: bool = False, selects: bool = False
) -> Callable[[_R], _R]:
    """Registers a function as the rule of these ops, and as a member of the sets above."""

    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys(names, function))
        for group, belongs in ((VIEWS, is_view), (CHECKED, is_checked), (SELECTIVE, selects)):
            if belongs:
                group.add(function)
        return function

    return register


def rule_for(target: object) -> Rule | None:
    """Returns the rule of a node's target, if it has one."""
    if not isinstance(target, OpOverload):
        return None
    name = str(target.overloadpacket).removeprefix("aten.")
    return RULES.get(f"{name}.{overload_name(target)}") or RULES.get(name)
