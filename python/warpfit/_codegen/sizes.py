"""Computes with sizes, which are integers or polynomials in lengths that vary at run time."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy

Size = Any  # int | sympy.Expr
Shape = tuple[Size, ...]

# SymPy is slow, and a graph has few different sizes.
_remembered = functools.lru_cache(4096, typed=True)


class Unknown(sympy.Dummy):  # type: ignore[misc]
    """Stands for a run-time number. It knows its traced value, and the Python that computes it."""

    hint: int
    python: str


@_remembered
def tidy(size: Size) -> Size:
    """Returns the one spelling in which equal sizes compare equal."""
    size = size if isinstance(size, int) else size.expand()
    return int(size) if isinstance(size, sympy.Integer) else size


def product(sizes: Iterable[Size]) -> Size:
    """Multiplies sizes."""
    return tidy(math.prod(sizes))


def unknowns_in(size: Size) -> set[Unknown]:
    """Returns the run-time numbers that the size depends on."""
    return set() if isinstance(size, int) else size.free_symbols


@_remembered
def hint(size: Size, least: float = -math.inf) -> int:
    """Returns the size as it was in the traced call, with any shorter length raised to `least`."""
    traced = {each: max(each.hint, least) for each in unknowns_in(size)}
    return int(size.xreplace(traced) if traced else size)


@_remembered
def at_most(a: Size, b: Size) -> bool:
    """Tells whether a <= b in every call."""
    if isinstance(gap := tidy(b - a), int):
        return gap >= 0
    if not all(each.is_nonnegative for each in gap.free_symbols):
        return False
    from_zero = gap.xreplace({each: each + 1 for each in gap.free_symbols if each.is_positive})
    return all(factor >= 0 for factor in from_zero.expand().as_coefficients_dict().values())


def divided(size: Size, divisor: Size) -> Size | None:
    """Returns the quotient, if it is whole in every call."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if size % divisor == 0 else None
    quotient = tidy(size / divisor)
    return quotient if isinstance(quotient, int) or quotient.is_integer else None


def divides(divisor: Size, *sizes: Size) -> bool:
    """Tells whether each size is a multiple of the divisor in every call."""
    return all(divided(size, divisor) is not None for size in sizes)


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """Returns strides without gaps. `order` lists the axes from the outermost in memory inwards."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, tidy(step * shape[axis])
    return tuple(strides)


def extent(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """Counts the elements of memory from a tensor's first to its last."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else tidy(last + 1)


def replaced(by_axis: Sequence[Any], axis: int, *others: Any) -> tuple[Any, ...]:
    """Returns a shape or a position with others in the place of one axis."""
    axis %= len(by_axis)
    return *by_axis[:axis], *others, *by_axis[axis + 1 :]


def text(size: Size) -> str:
    """Writes it as an operand of `*` or `+`, in Python, in C++ and in a declaration alike."""
    if isinstance(size, int):
        return str(size)
    terms = []
    for term, factor in size.as_coefficients_dict().items():
        powers = term.as_powers_dict().items() if term != 1 else ()
        names = sorted(base.name for base, power in powers for _ in range(power))
        terms.append(" * ".join(names + [str(factor)] * (factor != 1 or not names)))
    joined = " + ".join(sorted(terms, reverse=True))
    return joined if len(terms) == 1 else f"({joined})"
