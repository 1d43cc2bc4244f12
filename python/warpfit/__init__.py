"""Fits CUDA kernels to the shapes that a program really uses."""

import importlib as _importlib
import typing as _typing

from warpfit._core.errors import Error
from warpfit._core.report import report, stats
from warpfit._core.switch import disabled
from warpfit._core.template import Template
from warpfit._native import version as _version

if _typing.TYPE_CHECKING:
    from warpfit import ops, optim, pack
    from warpfit._ops.custom import custom_op
    from warpfit._replay.step import graphed
    from warpfit._tools.export.api import export

__all__ = [
    "Error",
    "Template",
    "custom_op",
    "disabled",
    "export",
    "graphed",
    "ops",
    "optim",
    "pack",
    "report",
    "stats",
]
__version__ = _version()

# A pickle names a class by its module, and only this one's name will last.
Error.__module__ = Template.__module__ = __name__

# These need PyTorch, which a user of Template or of the command may not have.
_SUBMODULES = ("ops", "optim", "pack")
_FUNCTIONS = {"custom_op": "_ops.custom", "export": "_tools.export.api", "graphed": "_replay.step"}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"warpfit.{name}")
    if name in _FUNCTIONS:
        return getattr(_importlib.import_module(f"warpfit.{_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module 'warpfit' has no attribute {name!r}")
