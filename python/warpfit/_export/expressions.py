"""Writes SymPy's expressions of lengths as a declaration's integer arithmetic."""

import functools
from typing import Any

import sympy

from warpfit._core.errors import ArgumentError

_INFIX = {
    **{"Add": "+", "Mul": "*", "And": "&&", "Or": "||", "Equality": "==", "Unequality": "!="},
    **{"StrictLessThan": "<", "LessThan": "<=", "StrictGreaterThan": ">", "GreaterThan": ">="},
}
_QUOTIENTS, _REMAINDERS = ("FloorDiv", "CleanDiv"), ("Mod", "PythonMod")


def as_operand(size: Any) -> int | str:
    """Returns a constant as itself, and anything else as text."""
    size = sympy.sympify(size)
    if size.is_Integer or size in (sympy.true, sympy.false):
        return int(size) if size.is_Integer else int(bool(size))
    text = _text(size)
    return text[1:-1] if type(size).__name__ in _INFIX else text


@functools.lru_cache(4096)
def _text(expression: Any) -> str:
    kind = type(expression).__name__
    if expression.is_Integer or expression.is_Symbol:
        return str(expression)
    parts = [*map(_text, expression.args)]
    if kind in _INFIX:
        return f"({f' {_INFIX[kind]} '.join(parts)})"
    if kind in ("Max", "Min"):
        return functools.reduce(lambda a, b: f"{kind.lower()}({a}, {b})", parts)
    if kind in _QUOTIENTS or kind in _REMAINDERS:
        a, b = parts
        # C rounds towards zero, and Python down.
        is_plain = all(each.is_nonnegative for each in expression.args)
        remainder = f"({a} % {b})" if is_plain else f"(({a} % {b} + {b}) % {b})"
        quotient = f"({a} / {b})" if is_plain else f"(({a} - {remainder}) / {b})"
        return remainder if kind in _REMAINDERS else quotient
    if kind == "Not":
        return f"!{parts[0]}"
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return f"({' * '.join(parts[:1] * int(expression.exp))})"
    raise ArgumentError(f"a plan cannot compute the size {expression}")
