"""Finds every OpSpec. A new file in this folder needs no entry anywhere else."""

import functools
import importlib
import pkgutil
from pathlib import Path

from warpfit._ops import registered
from warpfit._ops.spec import SPECS, OpSpec


@functools.cache
def built_in() -> dict[str, OpSpec]:
    """Returns warpfit's own ops, by name."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return dict(sorted(SPECS.items()))


def op_named(name: str) -> OpSpec:
    """Returns a built-in op or a registered one."""
    spec = SPECS.get(name) or built_in().get(name)
    return spec or registered.find(name.removeprefix(registered.PREFIX))
