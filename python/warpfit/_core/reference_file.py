"""Loads and calls the PyTorch function that says what a template must compute."""

import inspect
import itertools
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from warpfit._core.errors import ArgumentError

_numbers = itertools.count()


def load(path: Path) -> Callable[..., Any]:
    """Returns the file's function `reference`, or else its only public one."""
    scope = run_file(path)
    own = {
        name: each
        for name, each in scope.items()
        if inspect.isfunction(each) and each.__globals__ is scope and not name.startswith("_")
    }
    if callable(function := scope.get("reference")):
        return function  # type: ignore[no-any-return]
    if len(own) != 1:
        raise ArgumentError(f"{path} must define `reference`, or only one public function")
    return next(iter(own.values()))


def run_file(path: Path) -> dict[str, Any]:
    """Returns the file's globals. It stays imported, since Dynamo looks them up by module."""
    module = types.ModuleType(f"_warpfit_file_{next(_numbers)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise ArgumentError(f"loading {path} raised {type(error).__name__}: {error}") from error
    return vars(module)


def match_parameters(
    function: Callable[..., Any], declared: list[str], required: list[str]
) -> dict[str, str]:
    """Returns the template's argument for each of the function's parameters that gets a value.

    They go by name if every name is known, and otherwise in the order of the declaration.
    """
    parameters = inspect.signature(function).parameters.values()
    needed = [each.name for each in parameters if each.default is each.empty]
    if set(needed) <= set(declared):
        pairs = {each.name: each.name for each in parameters if each.name in declared}
    elif len(needed) <= len(declared):
        pairs = dict(zip((each.name for each in parameters), declared, strict=False))
    else:
        raise ArgumentError(
            f"the reference needs ({', '.join(needed)}), but the template takes "
            f"({', '.join(declared)})"
        )
    if missing := [name for name in required if name not in pairs.values()]:
        raise ArgumentError(f"the reference has no parameter for the template's {missing[0]!r}")
    return pairs


def call(function: Callable[..., Any], pairs: Mapping[str, str], values: Mapping[str, Any]) -> Any:
    """Calls the function with the template's arguments, as `match_parameters` has paired them."""
    return function(**{parameter: values[name] for parameter, name in pairs.items()})
