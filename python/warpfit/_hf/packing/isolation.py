"""Copies a function with its globals and closure, so that a dry run leaves the user's alone."""

import contextlib
import copy
from types import CellType, FunctionType
from typing import Any

from warpfit._hf import user_code


def isolated(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Returns a twin with its own variables and containers, as have the user's functions it calls.

    What it does to another object, such as a class, is not kept from the original.
    """
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, dict | list | set):
        return copies.setdefault(id(value), copy.copy(value))
    if type(value) is not FunctionType:
        return value
    scope, originals = dict(value.__globals__), value.__closure__ or ()
    cells = tuple(CellType() for _ in originals)
    twin = FunctionType(value.__code__, scope, value.__name__, value.__defaults__, cells)
    twin.__kwdefaults__, twin.__dict__ = value.__kwdefaults__, dict(vars(value))
    copies[id(value)] = twin
    for cell, original in zip(cells, originals, strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            cell.cell_contents = isolated(original.cell_contents, copies)
    for name in scope.keys() & value.__code__.co_names:
        if user_code.wrote(value) or user_code.wrote(scope[name]):
            scope[name] = isolated(scope[name], copies)
    return twin
