"""Builds the formula for one element. Equal formulas are one object, so each is computed once."""

import math
import struct
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch

from warpfit._codegen.indices import Axis, Index, Lookup
from warpfit._codegen.sizes import Size, at_most

Kind = Literal["f32", "i64", "bool"]

C_TYPES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "bool",
}


def kind_of(dtype: torch.dtype) -> Kind:
    """Returns the type in which a dtype's elements are computed."""
    return "f32" if dtype.is_floating_point else "bool" if dtype == torch.bool else "i64"


def _infix(symbol: str, kind: Kind | None = None) -> Callable[["Scalar", Any], "Scalar"]:
    return lambda self, other: infix(symbol, self, other, kind)


def _reflected(symbol: str) -> Callable[["Scalar", Any], "Scalar"]:
    return lambda self, other: infix(symbol, other, self)


class Scalar:
    """Is one node of an element's formula. `op` is one of these, with its `detail`:

    constant: its C++ text        call: the function's name     infix: the operator
    number: none                  load: the Buffer              product: none
    from_zero, below: none        choose: none; only the chosen one of its args is computed
    fold: the reducer's name and the Axes of a serial loop; the args are a condition and the terms
    reduce: the reducer's name; the args are terms that a whole team reduces
    scan: the same, but only as far as the thread's own term
    """

    op: str
    kind: Kind
    args: tuple["Scalar", ...]
    detail: Any
    indices: tuple[Index, ...]
    axes: frozenset[Axis]  # that it depends on
    passes: int  # over a row that must come before it
    depth: int

    __add__, __radd__ = _infix("+"), _reflected("+")
    __sub__, __rsub__ = _infix("-"), _reflected("-")
    __mul__, __rmul__ = _infix("*"), _reflected("*")
    __truediv__, __rtruediv__ = _infix("/"), _reflected("/")
    __lt__, __le__ = _infix("<", "bool"), _infix("<=", "bool")
    __gt__, __ge__ = _infix(">", "bool"), _infix(">=", "bool")

    def __neg__(self) -> "Scalar":
        return call("negative", self)

    def __invert__(self) -> "Scalar":
        return call("logical_not", self)

    def __and__(self, other: "Scalar") -> "Scalar":
        if ALWAYS in (self, other):
            return other if self is ALWAYS else self
        return infix("&&", self, other)

    def __or__(self, other: "Scalar") -> "Scalar":
        return infix("||", self, other)

    def widened(self, kind: Kind) -> "Scalar":
        return self if self.kind == kind else make("call", kind, (self,), f"as<{kind}>")

    def held_in(self, dtype: torch.dtype) -> "Scalar":
        """Rounds or wraps it, as a tensor of that dtype would have it."""
        name = f"as<{C_TYPES[dtype]}>"
        if C_TYPES[dtype] == self.kind or (self.op == "load" and self.detail.dtype == dtype):
            return self
        return self if self.detail == name else make("call", kind_of(dtype), (self,), name)

    def as_result(self, dtype: torch.dtype) -> "Scalar":
        """Gives it as the next op sees it. With f32's range, bf16 can keep the extra digits."""
        return self.widened("f32") if dtype == torch.bfloat16 else self.held_in(dtype)


_made: "weakref.WeakValueDictionary[Any, Scalar]" = weakref.WeakValueDictionary()
_making = threading.Lock()  # Backward passes are lowered on autograd's threads.


def make(
    op: str,
    kind: Kind,
    args: Sequence[Scalar] = (),
    detail: Any = None,
    indices: Sequence[Index] = (),
    axes: Iterable[Axis] | None = None,
) -> Scalar:
    """Returns the one Scalar with these fields."""
    looked_up = [a.value for index in indices for a in index.atoms() if isinstance(a, Lookup)]
    args = (*args, *looked_up)
    if axes is None:
        axes = frozenset().union(*(each.axes for each in (*args, *indices)))
    key = op, kind, args, detail, tuple(indices), frozenset(axes)
    with _making:
        if (scalar := _made.get(key)) is None:
            scalar = _made[key] = Scalar()
            scalar.op, scalar.kind, scalar.args, scalar.detail, scalar.indices, scalar.axes = key
            scalar.passes = max((each.passes for each in args), default=0) + (op == "reduce")
            scalar.depth = max((each.depth for each in args), default=0) + 1
    return scalar


def walk(scalars: Iterable[Scalar], seen: set[Scalar] | None = None) -> Iterator[Scalar]:
    """Yields each scalar that they need, once, and after its operands."""
    seen = set() if seen is None else seen
    for scalar in scalars:
        if scalar not in seen:
            seen.add(scalar)
            yield from walk(scalar.args, seen)
            yield scalar


def constant(value: Any, kind: Kind) -> Scalar:
    """Converts a number, a Scalar, an Index or a Size to a Scalar of that kind."""
    if isinstance(value, Scalar):
        return value.widened(kind)
    if not isinstance(value, bool | int | float):
        index = Index.of(value)
        if index.terms or not isinstance(index.offset, int):
            return make("number", "i64", indices=[index]).widened(kind)
        value = index.offset
    if kind == "bool":
        return make("constant", kind, detail="true" if value else "false")
    if kind == "i64":
        written = "-9223372036854775807 - 1" if value == -(2**63) else int(value)
        return make("constant", kind, detail=f"i64{{{written}}}")
    return make("constant", kind, detail=_float_text(float(value)))


def _float_text(value: float) -> str:
    if math.isnan(value):
        return "WF_NAN"
    if abs(value) >= 2.0**128 - 2.0**103:  # It would round to infinity.
        return "WF_INFINITY" if value > 0 else "-WF_INFINITY"
    bits = struct.pack("f", value)
    spellings = (float(f"{struct.unpack('f', bits)[0]:.{digits}g}") for digits in range(1, 10))
    fitting = (each for each in spellings if abs(each) < 2.0**128 - 2.0**103)
    return f"{next(each for each in fitting if struct.pack('f', each) == bits)!r}f"


ALWAYS = constant(True, "bool")


def _alike(operands: Sequence[Any]) -> list[Scalar]:
    """Converts numbers to the kind of the scalars among them."""
    kinds = {each.kind for each in operands if isinstance(each, Scalar)}
    kind: Kind = "f32" if "f32" in kinds or not kinds else "i64" if "i64" in kinds else "bool"
    return [constant(each, kind) for each in operands]


def infix(symbol: str, a: Any, b: Any, kind: Kind | None = None) -> Scalar:
    """Returns the formula of a binary operator."""
    for x, number, symbols in ((a, b, ("*", "/")), (b, a, ("*",))):
        if symbol in symbols and isinstance(number, int | float) and number == 1:
            return _alike([x])[0]
    operands = _alike((a, b))
    return make("infix", kind or operands[0].kind, operands, symbol)


def call(name: str, *operands: Any) -> Scalar:
    """Calls a device function on operands that are brought to one kind."""
    alike = _alike(operands)
    return make("call", "bool" if name == "equal" else alike[0].kind, alike, name)


def where(condition: Scalar, a: Any, b: Any) -> Scalar:
    """Returns the formula that chooses between two others."""
    alike = _alike((a, b))
    return make("call", alike[0].kind, (condition.widened("bool"), *alike), "where")


def choose(condition: Scalar, a: Scalar, b: Any) -> Scalar:
    """Acts as `where`, for operands that may be read only if they are chosen."""
    return a if condition is ALWAYS else make("choose", a.kind, (condition, a, constant(b, a.kind)))


def below(index: Index, limit: Index | Size) -> Scalar:
    """Returns the condition that an index is less than a size."""
    if at_most((index - limit).bounds[1], -1):
        return ALWAYS
    return make("below", "bool", indices=[index, Index.of(limit)])


def inside(index: Index, size: Size) -> Scalar:
    """Returns the bounds check of an index, without the halves that always hold."""
    if at_most(0, index.bounds[0]):
        return below(index, size)
    return make("from_zero", "bool", indices=[index]) & below(index, size)


def fold(reducer: str, axes: Sequence[Axis], condition: Scalar, *terms: Scalar) -> Scalar:
    """Reduces in a serial loop, over the values of the axes at which the condition holds."""
    free = frozenset().union(*(each.axes for each in (condition, *terms))) - set(axes)
    return make("fold", terms[0].kind, (condition, *terms), (reducer, tuple(axes)), axes=free)


def result(reduction: Scalar, which: str) -> Scalar:
    """Returns a reduction's "first" or "second" result."""
    reducer = reduction.detail[0] if reduction.op == "fold" else reduction.detail
    is_position = which == "second" and reducer.startswith("Arg")
    return make("call", "i64" if is_position else reduction.kind, (reduction,), which)
