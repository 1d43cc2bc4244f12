"""Takes back what a dry run does to the variables and containers of the user's functions.

The run itself sees the real ones, since a copy could hide a branch that mixes tokens.
"""

import contextlib
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from warpfit._hf import user_code

_CONTAINERS = dict, list, set, defaultdict, OrderedDict  # A subclass may load what it is asked for.


@contextlib.contextmanager
def afterwards(roots: Iterable[Any]) -> Iterator[None]:
    """Covers these functions and classes, and the user's functions that they name."""
    with contextlib.ExitStack() as undo:
        waiting, seen = list(roots), set()
        for each in waiting:
            if id(each) not in seen:
                seen.add(id(each))
                waiting += _save(each, undo)
        yield


def _save(value: Any, undo: contextlib.ExitStack) -> list[Any]:
    """Returns what it holds."""
    if type(value) in _CONTAINERS:
        undo.callback(_refill, value, value.copy())
    elif isinstance(value, type) and any(map(_is_users, vars(value).values())):
        own = {name: x for name, x in vars(value).items() if not name.startswith("__")}
        for name, x in own.items():
            undo.callback(_rebind, value, name, x, type.__setattr__, vars(value))
        return [*own.values()]
    elif isinstance(value, FunctionType):
        held = [getattr(value, "__wrapped__", None)]
        if _is_users(value):
            scope = value.__globals__
            for name in scope.keys() & value.__code__.co_names:
                undo.callback(_rebind, scope, name, scope[name], operator.setitem, scope)
                held.append(scope[name])
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # The cell is empty.
                    held.append(cell.cell_contents)
                    undo.callback(setattr, cell, "cell_contents", held[-1])
        return held
    return []


def _is_users(value: Any) -> bool:
    return isinstance(value, FunctionType) and user_code.is_patch(value)


def _rebind(owner: Any, name: str, value: Any, assign: Any, now: Any) -> None:
    if now.get(name) is not value:
        assign(owner, name, value)


def _refill(container: Any, contents: Any) -> None:
    def identities(each: Any) -> list[int]:
        return [*map(id, each), *map(id, each.values() if isinstance(each, dict) else ())]

    if identities(container) != identities(contents):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)
