"""Turns a trace's symbolic integers into Unknowns, and reads their values from a call's inputs."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from warpfit._codegen.eligibility import SYMBOLIC
from warpfit._codegen.sizes import Shape, Size, Unknown, text, tidy
from warpfit._compat import pytree
from warpfit._compat.symbolic import as_python
from warpfit._core.errors import Declined

_ASSUMPTIONS = {1: {"positive": True}, 0: {"nonnegative": True}, None: {}}
_Least = int | None  # of an Unknown's values, if it has one


class Unknowns:
    """Gives every size as a product of names, so that reshapes can be seen through by division.

    Indices are simplified by the signs of those names. Dynamo guards only some of the signs, so a
    program asks `guard` before each call.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.all: dict[tuple[sympy.Expr, _Least], Unknown] = {}
        self._sizes: dict[tuple[sympy.Expr, _Least], Size] = {}
        self._inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
        self._positions: list[tuple[Size, Size]] = []  # each with the size of its axis
        self._texts: dict[sympy.Symbol, str] = {}
        self._hints: dict[sympy.Symbol, sympy.Expr] = {}
        for number, read in _numbers(self._inputs):
            if isinstance(number, torch.SymInt | torch.SymFloat) and number.node.expr.is_Symbol:
                self._texts.setdefault(number.node.expr, read)
                self._hints[number.node.expr] = sympy.sympify(number.node.hint)
        traced = pytree.tree_leaves([node.meta.get("val") for node in graph.nodes])
        sizes: Any = (
            size for each in traced if isinstance(each, torch.Tensor) for size in each.shape
        )
        self._lengths = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}

    def shape(self, sizes: Iterable[int | torch.SymInt]) -> Shape:
        return tuple(self._converted(each, 1) for each in sizes)

    def position(self, number: int | torch.SymInt) -> Size:
        """Converts a number that may be 0, and is taken to keep the sign of its trace."""
        return self._converted(number, 0)

    def number(self, number: int | torch.SymInt) -> Size:
        """Converts a number that may have any sign."""
        return self._converted(number, None)

    def expect_within(self, position: int | torch.SymInt, size: int | torch.SymInt) -> None:
        """Notes a position that must lie on an axis, which a trace does not always check."""
        at, (end,) = self.position(position), self.shape([size])
        if not (isinstance(position, int) and isinstance(size, int) and -size <= position < size):
            self._positions.append((at, end))

    def conditions(self) -> list[sympy.Basic]:
        """Returns what `guard` tests, in terms of the Unknowns."""
        pairs = [(each, least) for (_, least), each in self.all.items() if least is not None]
        pairs += [pair for at, end in self._positions for pair in ((at, -end), (end - 1, at))]
        return [sympy.Ge(*pair, evaluate=False) for pair in pairs]

    def definitions(self, passed: Iterable[Any] = ()) -> list[str]:
        """Writes the lines that define every Unknown, and the symbols among `passed`."""
        used = [expression for expression, _ in self.all]
        used += [each.node.expr for each in passed if isinstance(each, SYMBOLIC)]
        needed = set().union(*(each.free_symbols for each in used))
        self._require_inputs(needed)
        lines = [f"{symbol} = {read}" for symbol, read in self._texts.items() if symbol in needed]
        return lines + [f"{each.name} = {each.python}" for each in self.all.values()]

    def guard(self) -> Callable[[list[Any]], bool] | None:
        """Makes the test of whether a call's inputs bear out what was assumed, if anything was."""
        conditions = [" >= ".join(text(tidy(x)) for x in each.args) for each in self.conditions()]
        if not conditions:
            return None
        lines = [f"[{', '.join(f'a{place}' for place in range(len(self._inputs)))}] = inputs"]
        lines += [*self.definitions(), f"return {' and '.join(conditions)}"]
        names: dict[str, Any] = {"math": math, "torch": torch}
        exec("\n    ".join(["def holds(inputs):", *lines]), names)
        holds: Callable[[list[Any]], bool] = names["holds"]
        return holds

    def _require_inputs(self, symbols: set[sympy.Symbol]) -> None:
        if not symbols <= self._texts.keys():
            raise Declined("one of its lengths is not among its inputs")

    def _converted(self, size: int | torch.SymInt, least: _Least) -> Size:
        if not isinstance(size, torch.SymInt):
            return size
        key = size.node.expr, least
        if key not in self._sizes:
            # A guard may hold a size such as `n // 2` to 1, and then it broadcasts.
            is_one = size.node.hint == 1 and statically_known_true(size == 1)
            self._sizes[key] = 1 if is_one else tidy(self._factored(*key))
        return self._sizes[key]

    def _factored(self, expression: sympy.Expr, least: _Least) -> Size:
        # Strides are written with max(1, size), and an empty tensor's strides do not matter.
        if least == 1:
            expression = expression.replace(self._is_length_or_one, lambda each: each.args[1])
        result: Size = 1
        for factor in sympy.Mul.make_args(sympy.factor(expression)):
            base, power = factor.as_base_exp()
            if factor.is_Integer:
                result *= int(factor)
            elif factor.is_Number or not (power.is_Integer and power > 0):
                return self._named(expression, least)
            else:
                result *= self._named(base, least) ** power
        return result

    def _is_length_or_one(self, expression: sympy.Basic) -> bool:
        is_max = type(expression).__name__ == "Max" and len(expression.args) == 2
        return is_max and expression.args[0] == 1 and self._hint(expression.args[1]) > 0

    def _hint(self, expression: sympy.Expr) -> int:
        self._require_inputs(expression.free_symbols)
        return int(expression.xreplace(self._hints))

    def _named(self, expression: sympy.Expr, least: _Least) -> Size:
        value, sign = self._hint(expression), 1
        if value < 0 and least is not None:
            expression, value, sign, least = -expression, -value, -1, 1
        key = expression, 1 if expression in self._lengths else least
        if key not in self.all:
            unknown = Unknown(f"n{len(self.all)}", integer=True, **_ASSUMPTIONS[key[1]])
            unknown.hint, unknown.python = value, as_python(expression)
            self.all[key] = unknown
        return sign * self.all[key]


def _numbers(inputs: list[Any]) -> Iterator[tuple[Any, str]]:
    """Yields each input, size and stride, with the Python that reads it."""
    yield from ((each, f"a{place}") for place, each in enumerate(inputs))
    for place, each in enumerate(inputs):
        if isinstance(each, torch.Tensor):
            yield from ((size, f"a{place}.size({axis})") for axis, size in enumerate(each.shape))
            yield from ((step, f"a{place}.stride({i})") for i, step in enumerate(each.stride()))
