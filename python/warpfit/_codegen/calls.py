"""Defines the steps of a program that PyTorch runs, and the values that those are given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warpfit._codegen.products import Product
from warpfit._codegen.tensors import Reference, next_serial
from warpfit._ir.plan import Step, leaves

# For each op that launches a written kernel, the same in PyTorch's ops.
PLAIN_FORMS: dict[Any, Callable[..., Any]] = {}


@dataclass(eq=False)
class Call(Step):
    """Is a step that PyTorch runs. Tensors among its arguments are References."""

    reason: str = ""  # why it is not fused, unless it is meant not to be
    product: Product | None = None
    serial: int = field(default_factory=next_serial)

    @property
    def references(self) -> list[Reference]:
        return references_in((self.args, self.kwargs))


@dataclass(frozen=True, eq=False)
class Constant:
    """Is something that the graph holds, and that has no spelling in Python."""

    value: Any


@dataclass(frozen=True)
class Given:
    """Is an input that is neither a tensor nor a number, such as a random generator."""

    place: int


class Alias(NamedTuple):
    """Is a result whose memory the caller also gets through another tensor.

    It must be a tensor of its own, for autograd to tell the two apart, and must share the other's
    version, for autograd to notice a write.
    """

    reference: Reference


def references_in(operand: Any) -> list[Reference]:
    """Returns the References in an operand, however deep they lie."""
    return list(leaves(operand, Reference))
