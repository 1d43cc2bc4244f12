"""Collects a plan's buffers, templates and steps, in the form that plan.json has."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from warpfit._codegen import includes
from warpfit._codegen.sizes import Shape, Size, dense_strides, divides, replaced
from warpfit._compat.tensors import DTYPE_NAMES
from warpfit._export.expressions import as_operand

FORMAT, VERSION = "warpfit-plan", 1
# The card's compute capability, as a step's condition knows it. It is 0 on the CPU.
SM = sympy.Symbol("SM", integer=True, nonnegative=True)
ON_HOPPER = sympy.Eq(SM, 90)


class View(NamedTuple):
    """Is a part of one of the plan's buffers. Its numbers count elements."""

    buffer: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Size = 0

    def narrowed(self, axis: int, start: Size, length: Size) -> "View":
        """Returns a stretch of one axis."""
        offset = self.offset + start * self.strides[axis]
        return self._replace(shape=replaced(self.shape, axis, length), offset=offset)

    def first_of(self, axis: int) -> "View":
        """Drops an axis, for all but its first element."""
        return self._replace(shape=replaced(self.shape, axis), strides=replaced(self.strides, axis))

    def transposed(self) -> "View":
        """Swaps axes 1 and 2, which are the heads and the tokens."""
        shape, strides = ((x[0], x[2], x[1], *x[3:]) for x in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def as_dense(self, *shape: Size) -> "View":
        """Gives a dense view another shape."""
        return self._replace(shape=shape, strides=dense_strides(shape))

    @property
    def suits_tensor_cores(self) -> bool:
        """Tells whether it has 16-bit elements, and rows that lie in whole steps of 16 bytes."""
        return self.dtype.itemsize == 2 and divides(
            8, self.shape[-1], *self.strides[:-1], self.offset
        )


class Plan:
    """Holds what an export writes: the document, its weights, and its templates' files."""

    def __init__(self, lengths: Sequence[sympy.Symbol]) -> None:
        self.lengths = {symbol.name: symbol for symbol in lengths}
        self.requirements: list[sympy.Basic] = []
        self.buffers: list[dict[str, Any]] = []
        self.weights: dict[str, Tensor] = {}
        self.files: dict[str, str] = {}
        self.extras: dict[str, Any] = {}
        self._templates: list[str] = []
        self._steps: list[dict[str, Any]] = []

    def length(self, name: str) -> sympy.Symbol:
        """Returns a length that no traced tensor has, such as a cache's capacity."""
        return self.lengths.setdefault(name, sympy.Symbol(name, integer=True, nonnegative=True))

    def takes(self, sizes: Mapping[str, int]) -> bool:
        """Tells whether these lengths meet every requirement."""
        values = {self.lengths[name]: sympy.Integer(size) for name, size in sizes.items()}
        return all(each.xreplace(values) for each in self.requirements)

    def buffer(self, role: str, name: str, dtype: torch.dtype, shape: Sequence[Size]) -> View:
        """Adds a dense buffer, and returns all of it."""
        entry = {"role": role, "name": name, "dtype": DTYPE_NAMES[dtype]}
        entry = {key: text for key, text in entry.items() if text}
        self.buffers.append(entry | {"shape": [*map(as_operand, shape)]})
        return View(len(self.buffers) - 1, dtype, tuple(shape), dense_strides(shape))

    def scratch(self, dtype: torch.dtype, *shape: Size) -> View:
        """Adds a buffer that lives from its first use to its last."""
        return self.buffer("scratch", "", dtype, shape)

    def weight(self, name: str, tensor: Tensor) -> View:
        """Adds a tensor whose values are stored."""
        self.weights[name] = tensor
        return self.buffer("weight", name, tensor.dtype, tensor.shape)

    def launch(self, template: str, when: Any = True, /, **args: Any) -> None:
        """Adds a step of one of warpfit's written templates. An argument of None is left out."""
        if when not in (False, sympy.false):
            self.files |= includes.written(template)
            self.add_step(template, when, args)

    def add_step(self, template: str, when: Any, args: dict[str, Any]) -> None:
        """Adds a step of a template whose files the plan already has."""
        if template not in self._templates:
            self._templates.append(template)
        step: dict[str, Any] = {"template": self._templates.index(template)}
        if (condition := as_operand(when)) != 1:
            step["when"] = condition
        step["args"] = {name: _argument(x) for name, x in args.items() if x is not None}
        self._steps.append(step)

    def document(self) -> dict[str, Any]:
        """Returns the content of plan.json."""
        return {
            **{"format": FORMAT, "version": VERSION, "lengths": list(self.lengths)},
            **{"requires": [*map(as_operand, self.requirements)], **self.extras},
            **{"templates": self._templates, "buffers": self.buffers, "steps": self._steps},
        }


def _argument(value: Any) -> Any:
    if not isinstance(value, View):
        return value if isinstance(value, float) else as_operand(value)
    shape, strides = ([*map(as_operand, each)] for each in (value.shape, value.strides))
    offset = as_operand(value.offset)
    return {"buffer": value.buffer, "offset": offset, "shape": shape, "strides": strides}
