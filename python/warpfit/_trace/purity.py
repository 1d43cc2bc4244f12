"""Finds code whose effects, or whose sources of change, neither a graph nor a proxy would see."""

import dis
import functools
import itertools
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

# `dataclasses` and pytrees are left out, since they go by `type` and `is`, which tell a proxy.
_PURE_STANDARD_MODULES = {
    *("abc", "builtins", "collections", "copy", "enum", "functools", "inspect", "itertools"),
    *("logging", "math", "numbers", "operator", "re", "types", "typing", "warnings"),
}
_IMPURE_MODULES = ("numpy.random", "torch.utils._pytree")
_IMPURE_NAMES = {"random", "manual_seed", "set_rng_state", "checkpoint", "synchronize"}
_IMPURE_NAMES |= {"is_inference", "is_inference_mode_enabled"}  # A trace runs outside that mode.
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
    if home.startswith(_IMPURE_MODULES):
        return False
    package = home.partition(".")[0]
    return package not in sys.stdlib_module_names or package.lstrip("_") in _PURE_STANDARD_MODULES


def obstacle_in(code: CodeType, is_trusted: bool) -> str | None:
    """Says what the code, or a function inside it, does that a program would not repeat."""
    for name in code.co_names:
        if name in _IMPURE_NAMES:
            return f"uses {name}"
    if found := next((_INSTRUCTIONS[op] for op in code.co_code[::2] if op in _INSTRUCTIONS), None):
        return found
    if not is_trusted and (caught := _caught_in(code) - _foreseen_in(code)):
        return f"catches {min(caught)}"
    if not is_trusted and "__class__" in code.co_names and _reads_anothers_class(code):
        return "reads a __class__, which may be a tensor's"
    inner = (obstacle_in(each, is_trusted) for each in code.co_consts if type(each) is CodeType)
    return next(filter(None, inner), None)


def _reads_anothers_class(code: CodeType) -> bool:
    """Tells whether it reads `__class__` of anything but `self`. A fake tensor gives its own."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    owners = (a.argrepr for a, b in pairs if (b.opname, b.argval) == ("LOAD_ATTR", "__class__"))
    return any(each.rpartition(" ")[2] != "self" for each in owners)


def _foreseen_in(code: CodeType) -> set[str]:
    """Lists the errors that a trace meets just when a call does.

    Others may come only from fake tensors and proxies, or only from a program's real ones.
    """
    errors = {"ImportError", "ModuleNotFoundError", "KeyError", "StopIteration"}
    return errors | {"AttributeError"} if code.co_name == "__getattr__" else errors


@functools.cache
def _caught_in(code: CodeType) -> frozenset[str]:
    """Finds the names in its `except` clauses."""
    steps, caught = [*dis.get_instructions(code)], set()
    for at, step in enumerate(steps):
        if step.opname in ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH"):
            last = steps[at - 1]
            count = last.argval if last.opname == "BUILD_TUPLE" else 0
            caught |= {str(each.argval) for each in steps[at - 1 - count : at - 1] or [last]}
        # A bare clause starts by dropping the error. Python 3.10 drops it in three parts.
        names = [each.opname for each in steps[at : at + 3]]
        is_dropped = step.is_jump_target and names == ["POP_TOP"] * 3
        if is_dropped or names[:2] == ["PUSH_EXC_INFO", "POP_TOP"]:
            caught.add("every error")
    return frozenset(caught)
