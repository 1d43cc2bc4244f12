"""Reaches PyTorch's symbolic sizes. Importing this imports SymPy and Dynamo, so it is done late."""

import math
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter


class Environment(ShapeEnv):
    """Holds the symbols of one trace, and what it has assumed of them."""

    def _get_user_frame(self) -> None:
        """Only PyTorch's debug logs use it, and it imports half of the compiler to find one."""

    def new_size(self, name: str, hint: int) -> Any:
        """Makes a SymInt that is `hint` in the traced call."""
        source = ConstantSource(name)
        symbol = self.create_symbol(hint, source, DimDynamic.DYNAMIC)
        return self.create_symintnode(symbol, hint=hint, source=source)


def as_made(size: torch.SymInt) -> sympy.Expr:
    """Returns a size's expression as it was before any guard simplified it."""
    return size.node._expr


def as_python(expression: sympy.Basic) -> str:
    """Writes an expression of sizes as Python."""
    return str(PythonPrinter().doprint(expression))


def evaluated(expression: sympy.Basic | str, lengths: Mapping[str, Any]) -> Any:
    """Computes an expression of sizes, or its Python, from numbers or SymInts by their names."""
    names = {"math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}
    return eval(
        expression if isinstance(expression, str) else as_python(expression), names, dict(lengths)
    )


def assumptions_of(environment: Any) -> list[sympy.Basic]:
    """Returns what a trace has assumed of its sizes, but for what only chose strides."""

    def is_routine(guard: sympy.Basic) -> bool:
        is_unequal = isinstance(guard, sympy.Ne) and guard.rhs in (-1, 0, 1)
        return is_unequal and not guard.lhs.atoms(sympy.Function)

    guards = dict.fromkeys(guard.expr for guard in environment.guards)
    return [each for each in guards if each.free_symbols and not is_routine(each)]
