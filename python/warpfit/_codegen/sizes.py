"""Computes with sizes, which are integers or polynomials in lengths that vary at run time."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy

Size = Any  # int | sympy.Expr
Shape = tuple[Size, ...]

_USUAL_LENGTH = 256


class Unknown(sympy.Dummy):  # type: ignore[misc]
    """Stands for a run-time number. It knows its traced value, and the Python that computes it."""

    hint: int
    python: str


def tidy(size: Size) -> Size:
    """Returns the one spelling in which equal sizes compare equal."""
    return size if isinstance(size, int) else _expanded(size)


@functools.lru_cache(4096)
def _expanded(size: sympy.Expr) -> Size:
    size = size.expand()
    return int(size) if size.is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    """Multiplies sizes."""
    return tidy(math.prod(sizes))


def unknowns_in(size: Size) -> set[Unknown]:
    """Returns the run-time numbers that the size depends on."""
    return set() if isinstance(size, int) else size.free_symbols


def hint(size: Size) -> int:
    """Returns the size as it was in the traced call."""
    return size if isinstance(size, int) else _hint(size)


@functools.lru_cache(4096)
def _hint(size: sympy.Expr) -> int:
    return int(size.xreplace({each: each.hint for each in size.free_symbols}))


def generous_hint(size: Size) -> int:
    """Returns a hint for a choice that should still do when a short length has grown."""
    grown = {each: max(each.hint, _USUAL_LENGTH) for each in unknowns_in(size)}
    return int(size.xreplace(grown)) if grown else size


def at_most(a: Size, b: Size) -> bool:
    """Tells whether a <= b in every call."""
    gap = tidy(b - a)
    return gap >= 0 if isinstance(gap, int) else _is_never_negative(gap)


@functools.lru_cache(4096)
def _is_never_negative(size: sympy.Expr) -> bool:
    if not all(each.is_nonnegative for each in size.free_symbols):
        return False
    from_zero = size.xreplace({each: each + 1 for each in size.free_symbols if each.is_positive})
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


def divisor_text(size: Size) -> str:
    """Writes it as the right operand of `/` or `%`."""
    written = text(size)
    return f"({written})" if " " in written and size.is_Mul | size.is_Pow else written
