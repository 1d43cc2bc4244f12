"""Describes the steps in which models write an op out, as data for the rule engine in `_ir`.

A pattern is written like the code that it matches: `x * x.pow(2).mean().rsqrt()`, with `|` between
alternatives. A method names an ATen operator, and may leave out its last arguments. Sums and
products match in either order.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any


class Pattern:
    """Stands for a value in a graph."""

    def __getattr__(self, name: str) -> Callable[..., "Pattern"]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(call, name, self)

    def __add__(self, other: Any) -> "Pattern":
        return call("add", self, other)

    def __mul__(self, other: Any) -> "Pattern":
        return call("mul", self, other)

    def __truediv__(self, other: Any) -> "Pattern":
        return call("div", self, other)

    def __neg__(self) -> "Pattern":
        return call("neg", self)

    def __or__(self, other: Any) -> "Pattern":
        return Either((self, other))

    def given(self, **settings: Any) -> "Pattern":
        """Returns the same pattern, whose matches also have these settings."""
        return Given(self, settings)


@dataclass(eq=False)
class Call(Pattern):
    """Matches a step. "columns" stands for any way to take a range of the last axis."""

    op: Any  # an ATen operator's name, or a node's target
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(eq=False)
class Either(Pattern):
    """Matches what any of its options does, the earlier ones first."""

    options: Iterable[Any]


@dataclass(eq=False)
class Given(Pattern):
    """Matches what `inner` does, and binds the settings too."""

    inner: Pattern
    settings: Mapping[str, Any]


@dataclass(eq=False)
class Capture(Pattern):
    """Binds its name to what passes `test` and matches `inner`. A name has one value in a match.

    `test` sees a tensor as its shape, dtype and device.
    """

    name: str | None
    test: Callable[[Any], bool] = lambda _: True
    inner: Pattern | None = None


ANY = Capture(None)


def call(op: Any, *args: Any, **kwargs: Any) -> Pattern:
    """Returns the pattern for a call of an ATen operator, of an op, or of another target."""
    return Call(getattr(op, "spec", op), args, kwargs)


def tensors(names: str) -> list[Pattern]:
    """Returns a capture of a tensor for each word."""
    return [Capture(name, lambda found: hasattr(found, "dtype")) for name in names.split()]


def settings(names: str) -> list[Pattern]:
    """Returns a capture of a number or a string for each word."""
    return [Capture(name, lambda found: type(found) in (int, float, str)) for name in names.split()]


def depth(pattern: Any) -> int:
    """Counts the steps on the longest way through a pattern."""
    if isinstance(pattern, Call):
        return 1 + depth(pattern.args)
    if isinstance(pattern, Given | Capture):
        return depth(pattern.inner)
    parts = pattern.options if isinstance(pattern, Either) else pattern
    return max(map(depth, parts), default=0) if isinstance(parts, list | tuple) else 0
