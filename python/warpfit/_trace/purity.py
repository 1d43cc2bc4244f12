"""Finds code whose effects, or whose sources of change, neither a graph nor a proxy would see."""

import dis
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

# `dataclasses` is not among them, since it goes by `type` and `is`, which tell a proxy.
_PURE_STANDARD_MODULES = {
    *("abc", "builtins", "collections", "copy", "enum", "functools", "inspect", "itertools"),
    *("logging", "math", "numbers", "operator", "re", "types", "typing", "warnings"),
}
_IMPURE_NAMES = {"random", "manual_seed", "set_rng_state", "checkpoint", "synchronize"}
_INSTRUCTIONS = {
    dis.opmap["STORE_GLOBAL"]: "sets a global variable",
    dis.opmap["DELETE_GLOBAL"]: "deletes a global variable",
    # Such as a choice of attention kernel or of stream, which the program would run without.
    dis.opmap["WITH_EXCEPT_START"]: "opens a context",
}


def is_pure(value: Any) -> bool:
    """Rejects a module such as `time`, its functions and classes, and built-in bound methods."""
    if not isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type):
        return True
    home = value.__name__ if isinstance(value, ModuleType) else value.__module__
    if home is None or (isinstance(value, FunctionType) and value.__name__ in _IMPURE_NAMES):
        return False
    if home.startswith("numpy.random"):
        return False
    package = home.partition(".")[0]
    return package not in sys.stdlib_module_names or package.lstrip("_") in _PURE_STANDARD_MODULES


def obstacle_in(code: CodeType) -> str | None:
    """Says what the code does that a program would not repeat, if anything."""
    for name in code.co_names:
        if name in _IMPURE_NAMES:
            return f"uses {name}"
    return next((_INSTRUCTIONS[op] for op in code.co_code[::2] if op in _INSTRUCTIONS), None)
