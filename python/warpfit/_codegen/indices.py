"""Does arithmetic on loop counters, and keeps it simple enough to show how memory is walked."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from warpfit._codegen.sizes import Size, at_most, dense_strides, divided, hint, product, tidy


@dataclass(frozen=True, eq=False)
class Axis:
    """Stands for a loop counter that runs from 0 to below `size`."""

    size: Size


@dataclass(frozen=True)
class Division:
    """Is the quotient of an index and a size, rounded down, or else their remainder."""

    of: "Index"
    symbol: Literal["/", "%"]
    by: Size


@dataclass(frozen=True)
class Lookup:
    """Stands for a computed value that serves as a position, clamped to below `size`."""

    value: Any  # a Scalar
    size: Size


Atom = Axis | Division | Lookup


@dataclass(frozen=True)
class Index:
    """Holds a sum of multiples of atoms. Where it is used, nothing that it divides is negative."""

    terms: frozenset[tuple[Atom, Size]] = frozenset()
    offset: Size = 0

    @staticmethod
    def of(value: "Index | Atom | Size") -> "Index":
        if isinstance(value, Index):
            return value
        if isinstance(value, Atom):
            return Index(frozenset({(value, 1)}))
        return Index(offset=tidy(value))

    def __add__(self, other: "Index | Size") -> "Index":
        return summed([self, Index.of(other)])

    def __sub__(self, other: "Index | Size") -> "Index":
        return self + Index.of(other) * -1

    def __mul__(self, factor: Size) -> "Index":
        if factor == 0 or factor == 1:
            return self if factor == 1 else Index()
        terms = frozenset((atom, tidy(step * factor)) for atom, step in self.terms)
        return Index(terms, tidy(self.offset * factor))

    def __floordiv__(self, divisor: Size) -> "Index":
        return self.divided_by(divisor)[0]

    def __mod__(self, divisor: Size) -> "Index":
        return self.divided_by(divisor)[1]

    def step(self, atom: Atom) -> Size:
        return next((step for each, step in self.terms if each == atom), 0)

    @cached_property
    def ordered(self) -> list[tuple[Atom, Size]]:
        """Lists the terms, outermost first. A set's order would give each process its own text."""
        ranks = {atom: (-abs(hint(step)), hint(_bounds(atom)[1])) for atom, step in self.terms}
        return sorted(self.terms, key=lambda term: ranks[term[0]])

    def nested(self) -> Iterator["Index"]:
        """Yields itself, and every index that it divides."""
        yield self
        for atom, _ in self.ordered:
            if isinstance(atom, Division):
                yield from atom.of.nested()

    def atoms(self) -> Iterator[Atom]:
        return (atom for index in self.nested() for atom, _ in index.ordered)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        looked_up = (atom.value.axes for atom in self.atoms() if isinstance(atom, Lookup))
        return frozenset(atom for atom in self.atoms() if isinstance(atom, Axis)).union(*looked_up)

    def is_linear_in(self, axis: Axis) -> bool:
        return all(atom is axis or axis not in Index.of(atom).axes for atom, _ in self.terms)

    def slope(self, axis: Axis) -> float:
        """Returns about how far it moves when the axis moves by one."""
        return sum(abs(hint(step)) * _slope(atom, axis) for atom, step in self.terms)

    def slope_key(self, axis: Axis) -> float:
        """Returns the slope as a key that sorts inner axes first, and ignored ones last."""
        return self.slope(axis) or math.inf

    @cached_property
    def bounds(self) -> tuple[Size, Size]:
        low = high = self.offset
        for atom, step in self.terms:
            ends = _bounds(atom)[:: 1 if hint(step) >= 0 else -1]
            low, high = low + step * ends[0], high + step * ends[1]
        return tidy(low), tidy(high)

    @property
    def reach(self) -> Size:
        """Says how far from 0 it can be, however its terms are summed."""
        parts = [self.offset, *(step * _bounds(atom)[1] for atom, step in self.terms)]
        return tidy(sum(-part if hint(part) < 0 else part for part in parts))

    def lies_below(self, size: Size) -> bool:
        return at_most(0, self.bounds[0]) and at_most(self.bounds[1] + 1, size)

    def counts(self, axes: Iterable[Axis]) -> bool:
        """Tells whether it takes each value from 0 up just once, as those axes run."""
        left, expected = set(axes), 1
        by_step = {-step if hint(step) < 0 else step: atom for atom, step in self.terms}
        if len(self.terms) != len(left) or self.bounds[0] != 0:
            return False
        while isinstance(axis := by_step.pop(expected, None), Axis) and axis in left:
            left.remove(axis)
            expected = tidy(expected * axis.size)
        return not left

    def split(self, divisor: Size) -> tuple["Index", "Index"]:
        """Returns the a and b of `a * divisor + b`, with as much as can be in a."""
        parts = [(atom, step, divided(step, divisor)) for atom, step in self.terms]
        whole = frozenset((atom, part) for atom, _, part in parts if part is not None)
        rest = frozenset((atom, step) for atom, step, part in parts if part is None)
        if isinstance(self.offset, int) and isinstance(divisor, int):
            offsets = divmod(self.offset, divisor)
        else:
            part = divided(self.offset, divisor)
            offsets = (0, self.offset) if part is None else (part, 0)
        return Index(whole, offsets[0]), Index(rest, offsets[1])

    def divided_by(self, divisor: Size) -> tuple["Index", "Index"]:
        """Returns the quotient and the remainder, with as few divisions in them as it can."""
        whole, rest = self.split(divisor)
        if rest.lies_below(divisor):
            return whole, rest
        if not at_most(0, rest.bounds[0]):
            return Index.of(Division(self, "/", divisor)), Index.of(Division(self, "%", divisor))
        for step in sorted({step for _, step in rest.terms}, key=hint, reverse=True):
            if hint(step) > 1 and (smaller := divided(divisor, step)) is not None:
                coarse, fine = rest.split(step)
                if fine.lies_below(step):
                    quotient, remainder = coarse.divided_by(smaller)
                    return whole + quotient, remainder * step + fine
        quotient, remainder = (Index.of(Division(rest, symbol, divisor)) for symbol in ("/", "%"))
        match _alone(rest):
            case Division(inner, "/", by):
                quotient = inner // tidy(by * divisor)
            case Division(inner, "%", by) if (smaller := divided(by, divisor)) is not None:
                quotient, remainder = inner // divisor % smaller, inner % divisor
        return whole + quotient, remainder


Position = tuple[Index, ...]


def summed(indices: Iterable[Index]) -> Index:
    """Adds indices."""
    steps: dict[Atom, Size] = {}
    offset: Size = 0
    for index in indices:
        offset += index.offset
        for atom, step in index.terms:
            steps[atom] = tidy(steps.get(atom, 0) + step)
    return _rejoined(Index(frozenset(term for term in steps.items() if term[1] != 0), tidy(offset)))


def address(position: Sequence[Index], strides: Sequence[Size]) -> Index:
    """Returns an element's offset in memory."""
    return summed(index * stride for index, stride in zip(position, strides, strict=True))


def flattened(position: Sequence[Index], shape: Sequence[Size]) -> Index:
    """Returns an element's number in row-major order."""
    return address(position, dense_strides(shape))


def reshaped(position: Sequence[Index], shape: Sequence[Size], to: Sequence[Size]) -> Position:
    """Returns the same element's position in another shape."""
    if shape and to and shape[0] == to[0]:
        return position[0], *reshaped(position[1:], shape[1:], to[1:])
    if shape and to and shape[-1] == to[-1]:
        return *reshaped(position[:-1], shape[:-1], to[:-1]), position[-1]
    flat = flattened(position, shape)
    result = []
    for axis, (size, stride) in enumerate(zip(to, dense_strides(to), strict=True)):
        is_outermost = product(to[:axis]) == 1 and size != 1
        result.append(flat // stride if is_outermost else flat // stride % size)
    return tuple(result)


def _rejoined(index: Index) -> Index:
    """Turns `x / d * d + x % d` back into x."""
    for atom, step in index.terms:
        if not isinstance(atom, Division) or atom.symbol != "%":
            continue
        quotient, outer_step = atom.of // atom.by, tidy(step * atom.by)
        for other, other_step in index.terms:
            if other_step != outer_step:
                continue
            rest = Index(index.terms - {(atom, step), (other, other_step)}, index.offset)
            if other == _alone(quotient):
                return summed([rest, atom.of * step])
            if isinstance(other, Division) and other.symbol == "%" and other.of == quotient:
                return summed([rest, atom.of % tidy(atom.by * other.by) * step])
    return index


def _alone(index: Index) -> Atom | None:
    if len(index.terms) != 1 or index.offset != 0:
        return None
    ((atom, step),) = index.terms
    return atom if step == 1 else None


def _bounds(atom: Atom) -> tuple[Size, Size]:
    if isinstance(atom, Axis | Lookup):
        return 0, atom.size - 1
    if atom.symbol == "%":
        return 0, atom.by - 1
    high = atom.of.bounds[1]
    if isinstance(high, int) and isinstance(atom.by, int):
        return 0, high // atom.by
    whole = divided(tidy(high + 1), atom.by)
    return 0, high if whole is None else whole - 1


def _slope(atom: Atom, axis: Axis) -> float:
    if isinstance(atom, Axis):
        return atom is axis
    if isinstance(atom, Lookup):
        return axis in atom.value.axes
    return atom.of.slope(axis) / (hint(atom.by) if atom.symbol == "/" else 1)
