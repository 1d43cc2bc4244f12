"""Reaches PyTorch's symbolic sizes. Importing this imports SymPy and Dynamo, so it is done late."""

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
