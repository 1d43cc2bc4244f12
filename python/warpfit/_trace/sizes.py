"""Chooses which sizes a trace leaves symbolic, and writes the guards that its symbols need."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor

from warpfit._compat.symbolic import Environment, as_made, as_python
from warpfit._trace.guards import Guards
from warpfit._trace.objects import TRACED


@dataclass
class History:
    """Remembers which sizes have varied between the calls that were traced."""

    last: dict[str, tuple[int, ...]] = field(default_factory=dict)
    varied: set[tuple[str, int]] = field(default_factory=set)


@functools.cache
def _print_as_numbers() -> None:
    """Has traced code get a length's digits, and a guard, from `str`. Other code sees no change."""

    def printer(usual: Callable[[Any], str], number: type) -> Callable[[Any], str]:
        return lambda x: repr(number(x)) if TRACED in sys._getframe(1).f_globals else usual(x)

    for cls, number in (torch.SymInt, int), (torch.SymFloat, float), (torch.SymBool, bool):
        type.__setattr__(cls, "__repr__", printer(vars(cls)["__repr__"], number))


class Sizes:
    """Leaves the first argument's leading sizes symbolic, and those that were seen to vary."""

    def __init__(self, history: History) -> None:
        _print_as_numbers()
        self.environment = Environment(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.traced: dict[sympy.Symbol, int] = {}
        self._history = history
        self._leading: tuple[int, ...] | None = None
        self._symbols: dict[int, torch.SymInt] = {}
        self._read: list[tuple[str, Sequence[Any]]] = []

    def of(self, tensor: Tensor, label: str, is_argument: bool) -> list[Any]:
        shape = tuple(tensor.shape)
        if isinstance(tensor, torch.nn.Parameter):
            return list(shape)
        last, self._history.last[label] = self._history.last.get(label, shape), shape
        if len(last) == len(shape):
            self._history.varied |= {(label, d) for d, size in enumerate(shape) if size != last[d]}
        varying = {dim for dim in range(len(shape)) if (label, dim) in self._history.varied}
        if is_argument and self._leading is None:
            self._leading = shape[:-1]
        if self._leading is not None:
            # The last size of floats is a width, even where it happens to equal the length.
            dims = range(len(shape) - tensor.is_floating_point())
            varying |= {dim for dim in dims if shape[dim] in self._leading}
        return [
            self._symbol(size) if dim in varying and size > 1 else size
            for dim, size in enumerate(shape)
        ]

    def read(self, variable: str, shape: Sequence[Any]) -> None:
        self._read.append((variable, shape))

    def has_fixed_a_length(self) -> bool:
        """Tells whether the code has used the batch or the length as a number, as `range` does."""
        leading = (self._symbols.get(size) for size in self._leading or ())
        return any(size is not None and size.node.expr.is_number for size in leading)

    def guard(self, guards: Guards) -> None:
        bound: set[sympy.Symbol] = set()
        for variable, shape in self._read:
            sizes = [as_made(size) if isinstance(size, torch.SymInt) else size for size in shape]
            for dim, size in enumerate(sizes):
                if isinstance(size, sympy.Symbol) and size not in bound:
                    bound.add(size)
                    guards.lines.append(f"{size} = {guards.fetch(f'{variable}.shape')}[{dim}]")
                    guards.require(f"{size} > 1")
            has_symbols = any(isinstance(size, sympy.Symbol) for size in sizes)
            actual = guards.fetch(f"{variable}.shape") if has_symbols else f"{variable}.shape"
            guards.require(f"{actual} == ({''.join(f'{size}, ' for size in sizes)})")
        environment = self.environment
        conditions = [guard.expr for guard in environment.guards]
        conditions += [sympy.Eq(*pair) for pair in environment.replacements.items()]
        for checks in environment.deferred_runtime_asserts.values():
            conditions += [check.expr for check in checks]
        for condition in conditions:
            guards.require(as_python(condition))

    def _symbol(self, size: int) -> torch.SymInt:
        if size not in self._symbols:
            made = self._symbols[size] = self.environment.new_size(
                f"size{len(self._symbols)}", size
            )
            self.traced[as_made(made)] = size
        return self._symbols[size]
