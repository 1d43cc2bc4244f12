"""Writes formulas as CUDA C++, in the words that templates/lib/fused defines."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from warpfit._codegen import sizes
from warpfit._codegen.indices import Atom, Axis, Index, Lookup
from warpfit._codegen.loop_nests import LoopNest, Store
from warpfit._codegen.loop_order import LoopOrder
from warpfit._codegen.scalars import ALWAYS, Scalar
from warpfit._codegen.sizes import Size, Unknown, hint, product
from warpfit._codegen.tensors import Buffer

_LONGEST_INLINE = 44
_MOST_UNROLLED_TAPS = 32
# How tightly an expression binds, for those that C++ readers need no parentheses to follow.
_ATOM, _PRODUCT, _SUM, _LOOSE = range(4)
_BINDING = {"*": _PRODUCT, "/": _PRODUCT, "+": _SUM, "-": _SUM}


class Statements:
    """Collects a kernel's body. Values that vary along the vector axis are Lanes."""

    def __init__(self, nest: LoopNest, order: LoopOrder, buffers: dict[Buffer, str]) -> None:
        self.lines: list[str] = []
        self.unknowns: set[Unknown] = set()
        self.axes = {
            axis: f"{letter}{place}"
            for letter, axes in (("i", order.kept), ("r", order.reduced))
            for place, axis in enumerate(axes)
        }
        self._order, self._buffers = order, buffers
        self._uses = Counter(operand for each in nest.scalars() for operand in each.args)
        self._uses.update(store.value for store in nest.stores.values())
        self._scopes: list[dict[Scalar, str]] = [{}]
        self._lane_scope: int | None = None  # From this scope inwards, code is for one lane.
        self._counts: dict[str, Iterator[int]] = {}

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._scopes) + text)

    @contextlib.contextmanager
    def block(self, opening: str, closing: str | None = "}") -> Iterator[None]:
        self.line(opening)
        self._scopes.append({})
        yield
        self._scopes.pop()
        if closing is not None:
            self.line(closing)

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._counts.setdefault(stem, itertools.count()))}"

    def bind(self, scalar: Scalar, name: str) -> None:
        self._scopes[-1][scalar] = name

    def define(self, scalar: Scalar, stem: str, text: str) -> str:
        """Gives a value a name of its own, for the rest of this scope."""
        name = self._scopes[-1][scalar] = self.fresh(stem)
        self.line(f"const auto {name} = {text};")
        return name

    def size(self, size: Size) -> str:
        self.unknowns |= sizes.unknowns_in(size)
        return sizes.text(size)

    def flat_name(self, axes: Sequence[Axis], otherwise: str) -> str:
        """Names the number that runs through these axes."""
        return self.axes[axes[0]] if len(axes) == 1 else otherwise

    def counters(self, flat: str, axes: Sequence[Axis]) -> None:
        """Defines the axes from one number that runs through them all."""
        parts = []
        for place, axis in enumerate(axes):
            inner = self._order.count(axes[place + 1 :])
            text = flat if inner == 1 else f"{flat} / {self._divisor(inner)}"
            text += f" % {self._divisor(self._order.sizes[axis])}" if place else ""
            parts.append(f"{self.axes[axis]} = {text}")
        if axes and flat != self.axes[axes[0]]:
            self.line(f"const Index {', '.join(parts)};")

    def store(self, stores: Iterable[Store]) -> None:
        for store in stores:
            name, index, value = self._buffers[store.buffer], store.address, self.value(store.value)
            if not self._varies(index):
                self.line(f"write({self.pointer(name, index)}, {value});")
            elif self._order.is_packed(index):
                self.line(f"write<VEC>({self.pointer(name, index)}, {value});")
            else:
                with self._for_one_lane():
                    offset = self.index(index)
                self.line(f"scatter<VEC>({name}, {value}, [&](int lane) {{ return {offset}; }});")

    def value(self, scalar: Scalar, *, named: bool = False) -> str:
        return self._operand(scalar, named)[0]

    # ---- Values ----

    def _varies(self, value: Scalar | Index) -> bool:
        return self._lane_scope is None and self._order.vector in value.axes

    def _operand(self, scalar: Scalar, named: bool = False) -> tuple[str, int]:
        for level in reversed(range(len(self._scopes))):
            if (name := self._scopes[level].get(scalar)) is not None:
                is_outside = self._lane_scope is not None and level < self._lane_scope
                is_wide = is_outside and self._order.vector in scalar.axes
                return f"{name}.of[lane]" if is_wide else name, _ATOM
        if scalar.op == "constant":
            return scalar.detail, _ATOM
        if self._needs_lanes_apart(scalar):
            name = self._by_lane(scalar)
        elif scalar.op in ("choose", "fold"):
            name = self._choice(scalar) if scalar.op == "choose" else self._fold(scalar)
        else:
            text, binding = self._expression(scalar)
            is_brief = len(text) <= _LONGEST_INLINE and scalar.op != "load"
            if is_brief and self._uses[scalar] == 1 and not named:
                return text, binding
            name = self.define(scalar, "x" if scalar.op == "load" else "t", text)
        self.bind(scalar, name)
        return name, _ATOM

    def _needs_lanes_apart(self, scalar: Scalar) -> bool:
        if scalar.op in ("choose", "fold"):
            condition = scalar.args[0]
            return self._varies(condition) and not (
                scalar.op == "choose" and self._is_shared(condition)
            )
        if scalar.op == "load" and scalar.indices[0].is_linear_in(self._order.vector):
            return False
        return any(map(self._varies, scalar.indices))

    def _is_shared(self, condition: Scalar) -> bool:
        """Tells whether it is a bounds check whose edges never fall between the lanes of a pack."""
        if condition.op == "infix" and condition.detail == "&&":
            return all(self._is_shared(each) for each in condition.args if self._varies(each))
        if condition.op not in ("below", "from_zero"):
            return False
        index, *limit = condition.indices
        return self._order.is_packed(index - limit[0] if limit else index)

    def _of_first_lane(self, condition: Scalar) -> str:
        """Writes a shared condition as a single value."""
        if not self._varies(condition):
            return self.value(condition)
        if condition.op == "infix":
            return " && ".join(f"({self._of_first_lane(each)})" for each in condition.args)
        return self._expression(condition)[0]

    def _expression(self, scalar: Scalar) -> tuple[str, int]:
        if scalar.op == "call":
            return f"{scalar.detail}({', '.join(map(self.value, scalar.args))})", _ATOM
        if scalar.op == "infix":
            binding = _BINDING.get(scalar.detail, _LOOSE)
            (a, of_a), (b, of_b) = map(self._operand, scalar.args)
            a = f"({a})" if of_a > binding or of_a == _LOOSE else a
            return f"{a} {scalar.detail} {f'({b})' if of_b >= binding else b}", binding
        if scalar.op == "load":
            return self._load(scalar.detail, scalar.indices[0]), _ATOM
        texts = [self.index(index) for index in scalar.indices]
        if scalar.op == "number":
            return f"i64{{{texts[0]}}}", _ATOM
        return f"{texts[0]} >= 0" if scalar.op == "from_zero" else " < ".join(texts), _LOOSE

    def _load(self, buffer: Buffer, index: Index) -> str:
        pointer = self.pointer(self._buffers[buffer], index)
        if not self._varies(index):
            return f"read({pointer})"
        if self._order.is_packed(index):
            return f"read<VEC>({pointer})"
        return f"gather<VEC>({pointer}, {self.size(index.step(self._order.vector))})"

    @contextlib.contextmanager
    def _for_one_lane(self) -> Iterator[None]:
        self._lane_scope = len(self._scopes)
        yield
        self._lane_scope = None

    def _by_lane(self, scalar: Scalar) -> str:
        name = self.fresh("t")
        opening = f"const auto {name} = by_lane<VEC>([&](int lane) {{"
        with self._for_one_lane(), self.block(opening, "});"):
            self.line(f"return {self.value(scalar)};")
        return name

    def _declared(self, scalar: Scalar, single: str) -> str:
        return f"Lanes<{single}, VEC>" if self._varies(scalar) else single

    def _choice(self, scalar: Scalar) -> str:
        condition, name = self._of_first_lane(scalar.args[0]), self.fresh("t")
        self.line(f"{self._declared(scalar, scalar.kind)} {name};")
        with self.block(f"if ({condition}) {{", None):
            self.line(f"{name} = {self.value(scalar.args[1])};")
        with self.block("} else {"):
            self.line(f"{name} = {self.value(scalar.args[2])};")
        return name

    def _fold(self, scalar: Scalar) -> str:
        (reducer, axes), (condition, *terms) = scalar.detail, scalar.args
        name = self.fresh("total")
        self.line(f"{self._declared(scalar, f'{reducer}<{scalar.kind}>')} {name};")
        with contextlib.ExitStack() as loops:
            for place, axis in enumerate(axes):
                tap = self.axes[axis] = self.fresh("k")
                if product(each.size for each in axes[place:]) <= _MOST_UNROLLED_TAPS:
                    self.line("WF_UNROLL")
                loop = f"for (int {tap} = 0; {tap} < {axis.size}; ++{tap}) {{"
                loops.enter_context(self.block(loop))
            if condition is not ALWAYS:
                loops.enter_context(self.block(f"if ({self.value(condition)}) {{"))
            self.line(f"add({name}, {', '.join(map(self.value, terms))});")
        return name

    # ---- Indices ----

    def pointer(self, name: str, index: Index) -> str:
        """Writes the address of that element of the named tensor."""
        text = self.index(index)
        return name if text == "0" else f"{name} + ({text})" if " " in text else f"{name} + {text}"

    def index(self, index: Index) -> str:
        terms = [
            (-abs(hint(step)), self._atom(atom), step)
            for atom, step in index.ordered
            if atom not in self._order.dropped
        ]
        parts = [
            atom if step == 1 else f"{atom} * {self.size(step)}"
            for _, atom, step in sorted(terms, key=lambda term: term[:2])
        ]
        if index.offset != 0 or not parts:
            parts.append(self.size(index.offset))
        return " + ".join(parts).replace("+ -", "- ")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            is_apart = self._lane_scope is not None and atom is self._order.vector
            return f"({self.axes[atom]} + lane)" if is_apart else self.axes[atom]
        if isinstance(atom, Lookup):
            from_zero = f"maximum({self.value(atom.value)}, i64{{0}})"
            return f"Index(minimum({from_zero}, i64{{{self.size(atom.size)} - 1}}))"
        inner = self.index(atom.of)
        inner = inner if inner.isidentifier() else f"({inner})"
        return f"{inner} {atom.symbol} {self._divisor(atom.by)}"

    def _divisor(self, size: Size) -> str:
        """Writes it as the right operand of `/` or `%`."""
        written = self.size(size)
        return f"({written})" if " " in written and size.is_Mul | size.is_Pow else written
