"""The steps of a program that PyTorch runs, and the values that those are given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warpfit._codegen.products import Product
from warpfit._codegen.tensors import Buffer, Reference, next_serial
from warpfit._compat import pytree

# For each op that launches a written kernel, the same in PyTorch's ops.
PLAIN_FORMS: dict[Any, Callable[..., Any]] = {}


@dataclass(eq=False)
class Call:
    """A step that PyTorch runs. Tensors among its arguments are References."""

    target: Any
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Any = None  # a Buffer, or a list of these and None
    reason: str = ""  # why it is not fused, unless it is meant not to be
    product: Product | None = None
    serial: int = field(default_factory=next_serial)

    @property
    def references(self) -> list[Reference]:
        return list(references_in((self.args, self.kwargs)))

    @property
    def reads(self) -> set[Buffer]:
        return {each.buffer for each in self.references}

    @property
    def writes(self) -> list[Buffer]:
        return [each for each in pytree.tree_leaves(self.results) if each is not None]


@dataclass(frozen=True, eq=False)
class Constant:
    """Something that the graph holds, and that has no spelling in Python."""

    value: Any


@dataclass(frozen=True)
class Given:
    """An input that is neither a tensor nor a number, such as a random generator."""

    place: int


class Alias(NamedTuple):
    """A result whose memory the caller also gets through another tensor.

    It must be a tensor of its own, for autograd to tell the two apart, and must share the other's
    version, for autograd to notice a write.
    """

    reference: Reference


def references_in(tree: Any) -> Iterator[Reference]:
    leaves = pytree.tree_leaves(tree, is_leaf=lambda each: isinstance(each, Reference))
    return (each for each in leaves if isinstance(each, Reference))
