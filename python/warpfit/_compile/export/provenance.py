"""Tells a user's code from an installed library's, and says which names a piece of code reads."""

import ast
import contextlib
import functools
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from warpfit._codegen.includes import digest

_TORCH, _WARPFIT = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"
_STANDARD = sysconfig.get_path("stdlib"), "<frozen"
_TOOLS = {"sympy", "torchgen"}
_CALLING = {"module", "stateless", "_named_member_accessor"}  # in torch.nn
_PACKAGES = {"site-packages", "dist-packages"}


@functools.cache
def _is_library_file(path: str) -> bool:
    is_packaged = not _PACKAGES.isdisjoint(Path(path).parts)
    return is_packaged or path.startswith((_TORCH, _WARPFIT, *_STANDARD))


def _file_of(code: CodeType, scope: dict[str, Any]) -> str:
    """Finds where it comes from. Generated code, such as a dataclass's, has only its module."""
    file = code.co_filename
    return str(scope.get("__file__") or file) if file.startswith("<") else file


def is_users(value: Any) -> bool:
    """Tells whether a function, a class or a Python module is no part of an installed package."""
    if isinstance(value, FunctionType):
        return not _is_library_file(_file_of(value.__code__, value.__globals__))
    home = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if (file := getattr(home, "__file__", None)) is None:
        name = getattr(home, "__name__", "")
        return name.partition(".")[0] not in (*sys.stdlib_module_names, "torch")
    return not _is_library_file(file)


def is_warpfits(value: Any) -> bool:
    """Tells whether `warpfit.auto` may have put this function or object in a model."""
    if isinstance(value, FunctionType):
        return value.__code__.co_filename.startswith(_WARPFIT)
    return type(value).__module__.startswith("warpfit._hf")


def unpatched(value: Any) -> Any:
    """Finds the function behind those of `warpfit.auto`, which give the same results."""
    while is_warpfits(value) and hasattr(value, "__wrapped__"):
        value = value.__wrapped__
    return value


def names_in(code: CodeType) -> set[str]:
    """Finds the globals and attributes that it may read, `getattr(x, "name")` included."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return {name for name in names.union(*inner) if name.isidentifier() and name[:2] != "__"}


@contextlib.contextmanager
def noting(names: set[str]) -> Iterator[None]:
    """Adds the names in the model code that this thread runs. The tracer's own code is left out."""
    scopes: dict[CodeType, dict[str, Any]] = {}

    def note(frame: FrameType, *_: Any) -> None:
        scopes[frame.f_code] = frame.f_globals

    usual = sys.gettrace()
    sys.settrace(note)
    try:
        yield
    finally:
        sys.settrace(usual)
    for code, scope in scopes.items():
        file = _file_of(code, scope)
        if not _is_library_file(file):
            names.add(code.co_name)
        elif _is_machinery(file):
            continue
        names |= names_in(code)


def _is_machinery(file: str) -> bool:
    if file.startswith(_TORCH):
        return not file.startswith(f"{_TORCH}nn/") or Path(file).stem in _CALLING
    parts = Path(file).parts
    return _PACKAGES.isdisjoint(parts) or not _TOOLS.isdisjoint(parts) or file.startswith(_WARPFIT)


@functools.cache
def fingerprint(code: CodeType) -> str:
    """Hashes what it does, by its source if that is at hand: bytecode changes with Python."""
    with contextlib.suppress(OSError, SyntaxError):
        return digest(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    constants = [fingerprint(x) if isinstance(x, CodeType) else x for x in code.co_consts]
    return digest(repr((code.co_code, code.co_names, constants)))
