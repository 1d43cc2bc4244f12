"""Writes Python that fetches what a trace read, and checks that it still is what it was."""

import enum
import functools
import hashlib
import importlib
import inspect
import math
import sys
import weakref
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from warpfit._compat.module_hooks import any_is_busy
from warpfit._ir.literals import Devices, literal
from warpfit._ops.layout import stride_order

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}
# Weak, since PEFT may make a class for each call.
_of_classes: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()

# What each of our wrappers stands in front of. A trace looks through them.
STOCKS: dict[Any, Any] = {}
MISS: Any = object()  # What a program returns if a guard fails.
# The names that guards may use, besides `args`, `kwargs`, `stock` and `adopt`.
SCOPE = {
    **{each.__name__: each for each in (torch, math, torch.Tensor, stride_order, any_is_busy)},
    **{each.__name__: each for each in (importlib.import_module, inspect.getattr_static)},
    **{each.__name__: each for each in (torch.get_default_dtype, torch.is_grad_enabled)},
    **{each.__name__: each for each in (torch.is_autocast_enabled, torch.get_autocast_dtype)},
    **{"MISS": MISS, "stock_of": STOCKS.get, "devices": Devices()},
}


class Source(NamedTuple):
    """Says where a traced value came from."""

    variable: str
    label: str  # as the report names it


class Guards:
    """Collects the lines that decide whether a program serves a call."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.fingerprints: dict[str, str] = {}
        self._variables: dict[str, str] = {}
        self._conditions: set[str] = set()

    def fetch(self, expression: str) -> str:
        """Returns a variable with the expression's value. If that raises, the guards fail."""
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = variable = f"v{len(self._variables)}"
            self.lines.append(f"{variable} = {expression}")
        return self._variables[expression]

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.lines.append(f"if not ({condition}): return MISS")

    def outcome(self, condition: str, holds: bool) -> bool:
        self.require(condition if holds else f"not ({condition})")
        return holds

    def equal(self, expression: str, value: Any) -> None:
        is_unique = value is None or isinstance(value, bool | torch.dtype)
        self.require(f"{expression} {'is' if is_unique else '=='} {literal(value)}")

    def same(self, expression: str, value: Any) -> None:
        """Requires a class, a code object or the like. Another process knows it by fingerprint."""
        mark = fingerprint(value)
        name = f"known_{mark[:12]}"
        self.fingerprints[name] = mark
        self.require(f"{expression} is {name} or adopt({name!r}, {expression})")


def is_check(line: str) -> bool:
    """Tells a line that checks from one that only fetches."""
    return line.endswith(": return MISS")


def spelled_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Writes literal arguments as they stand in a call."""
    return f"*{literal(args)}, **dict({literal(tuple(kwargs.items()))})"


def is_library(module_name: str | None) -> bool:
    """Tells whether the module's code is taken on trust, as depending only on its arguments."""
    return (module_name or "").partition(".")[0] in _LIBRARIES


def fingerprint(value: Any) -> str:
    """Returns a hash by which another process knows the same class, code or constant."""
    if isinstance(value, CodeType):
        return _code_fingerprint(value, id(value))
    if isinstance(value, type):
        return _of_classes.get(value) or _of_classes.setdefault(value, _class_fingerprint(value))
    if isinstance(value, FunctionType):
        return _digest(value.__qualname__, fingerprint(value.__code__))
    if isinstance(value, enum.Enum):
        return _digest(fingerprint(type(value)), value.name, repr(value.value))
    if isinstance(value, ModuleType):
        return _digest(value.__name__)
    names = (getattr(value, name, None) for name in ("__module__", "__qualname__", "__name__"))
    return _digest(type(value).__qualname__, *map(str, names))


@functools.lru_cache(maxsize=4096)
def _code_fingerprint(code: CodeType, _identity: int) -> str:
    constants = [
        fingerprint(constant) if isinstance(constant, CodeType) else _stable_repr(constant)
        for constant in code.co_consts
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    names = code.co_names, code.co_varnames, code.co_freevars
    handlers = getattr(code, "co_exceptiontable", None)
    return _digest(code.co_code, constants, counts, names, code.co_flags, handlers)


def _class_fingerprint(value: type) -> str:
    parts: list[Any] = []
    for base in value.__mro__:
        parts.append((base.__module__, base.__qualname__))
        if not is_library(base.__module__):
            members = map(function_behind, vars(base).values())
            functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
            parts += [fingerprint(getattr(function, "__code__", None)) for function in functions]
    return _digest(*parts)


def function_behind(member: Any) -> Any:
    """Unwraps a class's property, class method or static method."""
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _stable_repr(constant: Any) -> str:
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
