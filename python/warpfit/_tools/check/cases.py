"""Invents the calls that a template is checked on."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from warpfit import _native
from warpfit._compat.tensors import DTYPES
from warpfit._core import contract, reference_file
from warpfit._core.errors import ArgumentError, with_type
from warpfit._core.template import Parameter, declaration_of

# These stand in where a declaration allows any dtype.
_USUAL_DTYPES = "f32 f16 bf16"
_FLOAT_SCALAR, _INTEGER_SCALAR = 0.75, 2

# Each changes the floating-point inputs that declare no range of their own.
EXTREMES: dict[str, Callable[[Tensor], Tensor]] = {
    "zeros": torch.zeros_like,
    "equal values": lambda x: torch.full_like(x, 0.5),
    "tiny values": lambda x: x * 1e-4,
    "large values": lambda x: x * 200,
    "large negative values": lambda x: -200 - 100 * x.abs(),
    "one outlier": lambda x: _with_one(x, 1e4),
}
NOT_FINITE: dict[str, Callable[[Tensor], Tensor]] = {
    "an infinity": lambda x: _with_one(x, -math.inf),
    "a NaN": lambda x: _with_one(x, math.nan),
}


def _with_one(x: Tensor, value: float) -> Tensor:
    x.view(-1)[x.numel() // 2 :][:1] = value
    return x


class Failure(Exception):
    """Says that the template is wrong."""


class Skipped(Exception):
    """Says that the declaration or the reference does not take this case."""


@dataclass(frozen=True)
class Case:
    """Is one call that a template is checked on."""

    sizes: dict[str, int]
    numbers: dict[str, Any] = field(default_factory=dict)
    dtype: str = "f32"  # for each type variable that allows it
    values: str = ""  # a key of EXTREMES or NOT_FINITE
    extra_axes: int = 0  # of size 2, in front of each dimension that takes many
    layout: str = ""  # "misaligned" or "strided"
    configuration: str | None = None
    seed: int = 0

    def sized(self, **sizes: int) -> "Case":
        """Returns the case with some dimensions changed."""
        return replace(self, sizes=self.sizes | sizes)

    def __str__(self) -> str:
        settings = [f"{name}={value}" for name, value in (self.sizes | self.numbers).items()]
        axes = f"{self.extra_axes} more leading axes" if self.extra_axes else ""
        parts = " ".join(settings), self.dtype, self.values, axes, self.layout, self.configuration
        return ", ".join(filter(None, parts))


def allowed_dtypes(line: Parameter) -> list[str]:
    """Returns the dtypes to try a tensor in."""
    return list(dict.fromkeys(line.dtypes.replace("*", _USUAL_DTYPES).split()))


class Inventor:
    """Knows which of a template's arguments its reference takes, and makes values for them."""

    def __init__(
        self, kernel: _native.Kernel, function: Callable[..., Any], settings: Mapping[str, float]
    ) -> None:
        self._kernel, self._function = kernel, function
        self.parameters = declaration_of(kernel)
        self.terms = contract.between(self.parameters, function)
        _, self.inputs, self.results, numbers = self.terms
        lines = [self.parameters[name] for name in self.inputs + self.results]
        axes = dict.fromkeys(axis for line in lines for axis in line.axes)
        # Those that a caller is free to choose.
        self.dimensions = [axis for axis in axes if axis.isidentifier() and axis not in numbers]
        if unknown := settings.keys() - {*self.dimensions, *numbers}:
            names = ", ".join([*self.dimensions, *numbers])
            raise ArgumentError(f"--set {min(unknown)}: the template has only {names}")
        self.given_sizes = {name: int(n) for name, n in settings.items() if name not in numbers}
        self.numbers = {name: self._number(name, settings.get(name)) for name in numbers}
        kinds = [allowed_dtypes(self.parameters[name]) for name in self.inputs]
        varying = [dtype for allowed in kinds if len(allowed) > 1 for dtype in allowed]
        self.dtypes = list(dict.fromkeys(varying)) or kinds[0]  # those that inputs are tried in

    def call(self, values: Mapping[str, Any]) -> Any:
        """Runs the reference on the template's arguments."""
        return reference_file.call(self._function, self.terms.pairs, values)

    def expected(self, values: Mapping[str, Any]) -> list[Tensor]:
        """Returns the reference's results, in the order of the template's."""
        try:
            returned = self.call(values)
        except Exception as error:
            raise Skipped(f"the reference raises {with_type(error)}") from error
        given = list(returned) if isinstance(returned, tuple | list) else [returned]
        given = [each for each in given if each is not None]
        names = self.results
        if len(given) < len(names):  # It has changed the others in place.
            names = [name for name in names if name not in self.inputs]
        if len(given) != len(names) or not all(isinstance(each, Tensor) for each in given):
            raise Failure(f"the reference must return tensors for ({', '.join(self.results)})")
        found = {**values, **dict(zip(names, given, strict=True))}
        return [found[name] for name in self.results]

    def elements(self, case: Case) -> int:
        """Returns a measure of the case's cost, which is mostly the size of its largest input."""
        lines = (self.parameters[name] for name in self.inputs)
        return max(
            math.prod(case.sizes.values()) // 64, *(math.prod(self._shape(x, case)) for x in lines)
        )

    def _evaluate(self, expressions: list[str], case: Case) -> list[int]:
        """A declaration's expressions hold only integers."""
        known = {n: x for n, x in (case.numbers | case.sizes).items() if isinstance(x, int)}
        return [self._kernel.evaluate(each, known) for each in expressions]

    def _shape(self, line: Parameter, case: Case) -> list[int]:
        sizes = [max(size, 0) for size in self._evaluate(line.axes, case)]
        return [2] * case.extra_axes * line.folds + sizes

    def arguments(self, case: Case) -> dict[str, Any]:
        """Returns the inputs and numbers, on the CPU and the same for the same case."""
        chance = torch.Generator().manual_seed(case.seed)
        lines = (self.parameters[name] for name in self.inputs)
        return case.numbers | {line.name: self._tensor(line, case, chance) for line in lines}

    def _tensor(self, line: Parameter, case: Case, chance: torch.Generator) -> Tensor:
        shape, allowed = self._shape(line, case), allowed_dtypes(line)
        dtype = DTYPES[case.dtype if case.dtype in allowed else allowed[0]]
        if dtype is torch.bool:
            return torch.rand(shape, generator=chance) < 0.5
        if not line.values:
            if not dtype.is_floating_point:
                raise ArgumentError(f"{line.name!r} holds integers, so it needs values(low, high)")
            data = torch.randn(shape, generator=chance, dtype=torch.float64)
            return ((EXTREMES | NOT_FINITE)[case.values](data) if case.values else data).to(dtype)
        low, high = self._evaluate(line.values, case)
        data = low + (high - low) * torch.rand(shape, generator=chance, dtype=torch.float64)
        if line.sorted and data.numel():
            data = data.flatten().sort().values
            data[0], data[-1] = low, high
        return torch.reshape(data if dtype.is_floating_point else data.floor(), shape).to(dtype)

    def _number(self, name: str, given: float | None) -> Any:
        line = self.parameters[name]
        parameters = inspect.signature(self._function).parameters
        pairs = self.terms.pairs.items()
        own = next((parameters[key].default for key, paired in pairs if paired == name), None)
        is_float = DTYPES[line.dtypes].is_floating_point
        usual = _FLOAT_SCALAR if is_float else _INTEGER_SCALAR
        value = next(x for x in (given, own, line.default, usual) if isinstance(x, int | float))
        return float(value) if is_float else int(value)
