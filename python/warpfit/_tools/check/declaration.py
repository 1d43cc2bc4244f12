"""Holds what it takes to invent a template's arguments, as the runtime has read it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from warpfit import _native

DTYPES = {
    **{"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64},
    **{"i64": torch.int64, "i32": torch.int32, "i16": torch.int16, "i8": torch.int8},
    **{"u8": torch.uint8, "bool": torch.bool},
}
IN, OUT, INOUT = range(3)
# These stand in where a declaration allows any dtype.
_USUAL_DTYPES = "f32 f16 bf16"


@dataclass(frozen=True)
class Parameter:
    """Describes one argument. Its fields are those of `wf_parameter` in warpfit.h."""

    name: str
    role: int
    optional: bool
    is_list: bool
    dtypes: str
    default: float | None
    axes: list[str]
    values: list[str]  # the expressions of its range, if it declares one
    folds: bool
    strided: bool
    sorted: bool

    @property
    def allowed(self) -> list[str]:
        """Returns the dtypes to try it in."""
        return list(dict.fromkeys(self.dtypes.replace("*", _USUAL_DTYPES).split()))


class Declaration:
    """Holds a template's parameters by name, in their order."""

    def __init__(self, kernel: _native.Kernel) -> None:
        self._kernel = kernel
        self.parameters = {row["name"]: Parameter(**row) for row in kernel.declaration()}
        self.tensors = {n: each for n, each in self.parameters.items() if each.role <= INOUT}
        self.numbers = {n: each for n, each in self.parameters.items() if each.role > INOUT}

    def dimensions_of(self, names: list[str]) -> list[str]:
        """Returns the dimensions of these tensors that a caller is free to choose."""
        axes = dict.fromkeys(axis for name in names for axis in self.tensors[name].axes)
        return [axis for axis in axes if axis.isidentifier() and axis not in self.numbers]

    def evaluate(self, expression: str, known: Mapping[str, Any]) -> int:
        """Returns the value of one of the declaration's expressions, which hold only integers."""
        integers = {name: value for name, value in known.items() if isinstance(value, int)}
        return self._kernel.evaluate(expression, integers)
