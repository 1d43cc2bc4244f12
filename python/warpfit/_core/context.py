"""Gives a context variable a value for the length of a `with` block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def scoped(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Sets the variable for this thread, and restores it when the block ends."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
