"""Describes tensors as formulas for their elements. Only those with a buffer ever exist."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from warpfit._codegen import scalars
from warpfit._codegen.indices import Axis, Index, Position, flattened, reshaped
from warpfit._codegen.scalars import ALWAYS, Scalar
from warpfit._codegen.sizes import Shape, Size, dense_strides, extent, hint, product
from warpfit._ir import plan

Read = Callable[["Tensor", Position], Scalar]
Formula = Callable[[Read, Position], Scalar]

# Up to this many terms, one thread sums them as a part of its element's formula.
_MOST_SERIAL_TERMS = 4

next_serial = itertools.count().__next__


class Unsupported(Exception):
    """Leaves one op to PyTorch, where `Declined` leaves the whole graph. The message says why."""


class Buffer(plan.Buffer):
    """Is a plan's buffer whose strides are known."""

    @property
    def extent(self) -> Size:
        return extent(self.shape, self.strides)

    @property
    def bytes(self) -> int:
        return hint(self.extent) * self.dtype.itemsize

    def has_strides(self, strides: Shape) -> bool:
        triples = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or own == other for size, own, other in triples)

    @property
    def is_contiguous(self) -> bool:
        return self.has_strides(dense_strides(self.shape))


# Holds 1 in a real call. In the data that is invented for a search it holds 0, which lets
# positions that are computed from that data be out of range without ending the process.
CHECKS = Buffer((), torch.int32, ())


class Reference(NamedTuple):
    """Is a buffer, or a view of one, as PyTorch is given it."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def to(buffer: Buffer) -> "Reference":
        return Reference(buffer, buffer.shape, buffer.strides)


class Alias(Reference):
    """Is a result whose memory the caller also gets through another tensor.

    It must be a tensor of its own, for autograd to tell the two apart, and must share the other's
    version, for autograd to notice a write.
    """


class Reduction(NamedTuple):
    """Describes one result of a reduction over the last axes of `source`."""

    source: "Tensor"
    reducer: str
    which: str  # "first", "second", or "running" for the result up to each term
    order: tuple[int, ...]  # of the source's axes, as they came before they were moved


@dataclass(eq=False)
class Tensor:
    """Has a formula or a reduction if a kernel computes it, and a buffer if it is stored."""

    shape: Shape
    dtype: torch.dtype
    inputs: tuple["Tensor", ...] = ()
    formula: Formula | None = None
    reduction: Reduction | None = None
    buffer: Buffer | None = None
    is_view: bool = False
    window: int = 1  # how many times the formula reads its inputs
    origin: str = ""  # the op that it is part of
    serial: int = field(default_factory=next_serial)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def is_scan(self) -> bool:
        return self.reduction is not None and self.reduction.which == "running"

    @property
    def is_computed(self) -> bool:
        return self.formula is not None or self.reduction is not None


def load(buffer: Buffer, index: Index) -> Scalar:
    """Returns the formula that reads a buffer's element."""
    return scalars.make("load", scalars.kind_of(buffer.dtype), (), buffer, [index])


def view(x: Tensor, shape: Sequence[Size], locate: Callable[[Position], Sequence[Index]]) -> Tensor:
    """Makes a view, for which `locate` gives an element's position in x."""
    return Tensor(
        tuple(shape), x.dtype, (x,), lambda read, at: read(x, tuple(locate(at))), is_view=True
    )


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Views x in another shape."""
    return x if x.shape == tuple(shape) else view(x, shape, lambda at: reshaped(at, shape, x.shape))


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    """Views x with its axes in another order."""
    back = _inverse(order)
    return view(x, [x.shape[axis] for axis in order], lambda at: [at[axis] for axis in back])


def _inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def by_channel(values: Tensor | None, x: Tensor) -> Any:
    """Reshapes one value for each channel, if there is one, so that it broadcasts against x."""
    return values and reshape(values, [x.shape[1], *[1] * (len(x.shape) - 2)])


def broadcast_position(x: Tensor | Reference, at: Position) -> Position:
    """Returns the position in x that broadcasting brings to `at`."""
    own = at[len(at) - len(x.shape) :]
    return tuple(Index() if size == 1 else index for size, index in zip(x.shape, own, strict=True))


def pointwise(
    formula: Callable[..., Scalar], *operands: Any, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Applies a formula to an element of each tensor, and to the other operands as they are."""
    inputs = tuple(each for each in operands if isinstance(each, Tensor))
    columns = itertools.zip_longest(*(reversed(x.shape) for x in inputs), fillvalue=1)
    shape = tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]

    def element(read: Read, at: Position) -> Scalar:
        values = (read(x, broadcast_position(x, at)) if x in inputs else x for x in operands)
        return formula(*values)

    return Tensor(shape, dtype, inputs, element)


def retyped(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns x in that dtype, as a copy only if it has another."""
    return x if x.dtype == dtype else copied(x, dtype)


def copied(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a copy of x, which a kernel may store."""
    return pointwise(lambda value: value, x, dtype=dtype or x.dtype)


def as_stored(x: Tensor) -> Tensor:
    """Rounds it, for an op whose result would jump with its operand's last digit."""
    return pointwise(lambda v: v.held_in(x.dtype), x, dtype=x.dtype)


def filled(shape: Sequence[Size], value: Any, dtype: torch.dtype) -> Tensor:
    """Returns a tensor whose elements are all that value."""
    element = scalars.constant(value, scalars.kind_of(dtype)).held_in(dtype)
    return Tensor(tuple(shape), dtype, (), lambda read, at: element)


def reduce(x: Tensor, axes: Sequence[int], reducer: str) -> tuple[Tensor, Tensor]:
    """Returns both results of a reducer of lib/fused/totals.cuh. Reduced axes get the size 1."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    order = [*kept, *sorted(axes)]
    source = permute(retyped(x, torch.int64) if x.dtype == torch.bool else x, order)
    shape, terms = source.shape[: len(kept)], source.shape[len(kept) :]
    count = product(terms)

    def part(which: str) -> Tensor:
        is_integer = which == "second" and reducer.startswith("Arg")
        dtype = torch.float32 if x.dtype.is_floating_point and not is_integer else torch.int64
        if isinstance(count, int) and count <= _MOST_SERIAL_TERMS:
            made = Tensor(shape, dtype, (source,), serially(which), window=count)
        else:
            reduction = Reduction(source, reducer, which, _inverse(order))
            made = Tensor(shape, dtype, (source,), None, reduction)
        return reshape(made, [1 if axis in axes else size for axis, size in enumerate(x.shape)])

    def serially(which: str) -> Formula:
        def element(read: Read, at: Position) -> Scalar:
            within = reshaped([Index.of(counter)], [count], terms)
            values = terms_of(reducer, read(source, (*at, *within)), flattened(within, terms))
            return scalars.result(scalars.fold(reducer, [counter], ALWAYS, *values), which)

        return element

    counter = Axis(count)
    return part("first"), part("second")


def scan(x: Tensor, axis: int, reducer: str) -> Tensor:
    """Returns the inclusive scan along an axis that has several terms."""
    order = [*(each for each in range(len(x.shape)) if each != axis), axis]
    back = _inverse(order)
    source, dtype = permute(x, order), torch.float32 if x.dtype.is_floating_point else torch.int64
    running = Reduction(source, reducer, "running", back)
    return permute(Tensor(source.shape, dtype, (source,), None, running), back)


def terms_of(reducer: str, value: Scalar, position: Index) -> tuple[Scalar, ...]:
    """Returns what a reducer is given for one element."""
    return (value, scalars.constant(position, "i64")) if reducer.startswith("Arg") else (value,)
