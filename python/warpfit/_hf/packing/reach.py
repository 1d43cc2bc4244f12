"""Finds the objects that the user's code in a model can get at, without running any of it."""

import contextlib
import functools
import gc
import inspect
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import nn

from warpfit._compat import modules
from warpfit._compile.export import provenance
from warpfit._hf import user_code

_ATOMS = frozenset((bool, bytes, float, int, str, type(None)))
_SEQUENCES = deque, list, tuple, set, frozenset
_WRAPPERS = MethodType, BuiltinMethodType, functools.partial, property, staticmethod, classmethod
_MOST_ITEMS = 4096  # A model's code may name a whole dataset.


class Reach:
    """Follows from some roots the user's functions, and the globals and attributes that they name.

    An installed library's code is not followed, unless it has supplied one of `patches`: its state
    may belong to threads and files, which no rollback reaches.
    """

    def __init__(self, roots: list[Any], patches: Iterable[Any]) -> None:
        self._packages = {
            _package(x) for x in map(inspect.unwrap, patches) if user_code.is_patch(x)
        }
        self.names: set[str] = set()
        count = None
        while count != len(self.names):  # A new name may lead further from any object.
            count = len(self.names)
            self.objects = self._walk(roots)

    def is_users(self, code: FunctionType | ModuleType | type) -> bool:
        """Tells whether the function, Python module or class counts as the user's own."""
        return _package(code) in self._packages or provenance.is_users(code)

    def _walk(self, roots: list[Any]) -> list[Any]:
        found: dict[int, Any] = {}
        waiting = roots.copy()
        for each in waiting:
            if type(each) not in _ATOMS and id(each) not in found:
                found[id(each)] = each
                waiting += self._held_by(each)
        return [*found.values()]

    def _held_by(self, value: Any) -> list[Any]:
        # `isinstance` would ask a proxy for its class, and so run its code.
        kind = type(value)
        if kind is FunctionType:
            return self._held_by_function(value)
        if issubclass(kind, ModuleType):
            return self._named(vars(value)) if self.is_users(value) else []
        if issubclass(kind, type):
            members = vars(value).values()
            methods = (x for x in members if issubclass(type(x), (FunctionType, *_WRAPPERS)))
            return [*value.__bases__, *methods, *self._named(vars(value))]
        if issubclass(kind, _WRAPPERS):
            return gc.get_referents(value)
        if kind is weakref.ref:
            return [value()]
        own = attributes(value)
        held = [kind, own.get("__wrapped__"), *self._named(own), *_last_items(value)]
        if issubclass(kind, nn.Module) and self.names:
            held += map(own.get, modules.TABLES)
        for slot in slots(kind, self.names):
            with contextlib.suppress(AttributeError):  # The slot is empty.
                held.append(slot.__get__(value))
        return held

    def _held_by_function(self, function: FunctionType) -> list[Any]:
        held = [vars(function).get("__wrapped__")]
        if not user_code.is_patch(function) or not self.is_users(function):
            return held
        self.names |= (names := provenance.names_in(function.__code__))
        held += map(function.__globals__.get, names)
        held += map(sys.modules.get, function.__code__.co_names)  # It may import them itself.
        held += function.__defaults__, function.__kwdefaults__, *self._named(vars(function))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                held.append(cell.cell_contents)
        return held

    def _named(self, table: Any) -> list[Any]:
        return [table[name] for name in table.keys() & self.names]


def attributes(value: Any) -> dict[str, Any]:
    """Returns an instance's live table of attributes, or an empty one if it has none."""
    with contextlib.suppress(AttributeError):
        own: dict[str, Any] = object.__getattribute__(value, "__dict__")
        return own
    return {}


def slots(kind: type, names: set[str]) -> list[MemberDescriptorType]:
    """Returns the descriptors of those of a class's `__slots__` that are among the names."""
    tables = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    members = (table[name] for table in tables for name in table.keys() & names)
    return [each for each in members if type(each) is MemberDescriptorType]


def _last_items(value: Any) -> Iterable[Any]:
    """Reads through the built-in base class, since a subclass may load what it is asked for."""
    if issubclass(type(value), dict):
        return [*itertools.islice(reversed(dict.values(value)), _MOST_ITEMS)]
    bases: Iterable[Any] = (base for base in _SEQUENCES if issubclass(type(value), base))
    return next((deque(base.__iter__(value), _MOST_ITEMS) for base in bases), ())


def _package(code: Any) -> str:
    if type(code) is FunctionType:
        name = code.__globals__.get("__name__")
    else:
        name = getattr(code, "__name__" if issubclass(type(code), ModuleType) else "__module__", "")
    return str(name).partition(".")[0]
