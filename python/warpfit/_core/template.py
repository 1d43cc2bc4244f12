"""Makes a user's own .cu file a Python function."""

import os
import sys
from typing import Any, NamedTuple

from warpfit import _native
from warpfit._core import arrays, runtime

IN, OUT, INOUT, SCALAR = range(4)


class Parameter(NamedTuple):
    """Describes one argument of a template. Its fields are those of `wf_parameter` in warpfit.h."""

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
    def is_allocated(self) -> bool:
        return self.role == OUT and not self.optional and not self.is_list


def declaration_of(kernel: _native.Kernel) -> dict[str, Parameter]:
    """Returns a template's arguments by name, in their order."""
    return {row["name"]: Parameter(**row) for row in kernel.declaration()}


class Template:
    """Runs a CUDA template, compiled and tuned at the first call with each kind of argument.

    Arguments go by name, or in the order of the declaration with the `out` tensors left out. Those
    are allocated unless they are given by name. A call returns them: one, a tuple, or None.
    Results carry no gradient.

    It needs no PyTorch. CuPy arrays run on CuPy's current stream, and NumPy arrays on the CPU.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)
        if "\0" in self._path:
            raise ValueError(f"the path {self._path!r} holds a NUL character")
        self._kernel = runtime.shared().open(os.fsencode(path))
        self._parameters = list(declaration_of(self._kernel).values())
        self._positional = [p.name for p in self._parameters if p.role != OUT]

    def __repr__(self) -> str:
        return f"Template({self._path!r})"

    def __reduce__(self) -> tuple[type["Template"], tuple[str]]:
        return Template, (self._path,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self._bind(args, kwargs)
        given = [value for p, value in self._pairs(values) if p.role in (OUT, INOUT)]
        self._allocate(values)
        self._kernel(*values)
        _mark_changed(given)
        outputs = [value for p, value in self._pairs(values) if p.role == OUT]
        return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)

    def configuration(self, /, *args: Any, **kwargs: Any) -> str:
        """Returns what such a call runs, as in "THREADS=128 VEC=8"; "" before the first."""
        return self._kernel.selected(tuple(self._bind(args, kwargs)))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if len(args) > len(self._positional):
            raise TypeError(
                f"{self} takes ({', '.join(self._positional)}), but got {len(args)} arguments"
            )
        named = dict(zip(self._positional, args, strict=False))
        if repeated := sorted(named.keys() & kwargs.keys()):
            raise TypeError(f"{self} got two values for {repeated[0]!r}")
        named |= kwargs
        values = [named.pop(parameter.name, None) for parameter in self._parameters]
        if named:
            known = ", ".join(parameter.name for parameter in self._parameters)
            raise TypeError(f"{self} has no argument {next(iter(named))!r}. It has: {known}")
        pairs = list(zip(self._parameters, values, strict=True))
        for parameter, value in pairs:
            if parameter.role in (OUT, INOUT) and arrays.is_negated(value):
                raise TypeError(f"argument {parameter.name!r} must be free of a pending negation")
        return [arrays.exportable(value) if p.role == IN else value for p, value in pairs]

    def _pairs(self, values: list[Any]) -> list[tuple[Parameter, Any]]:
        return [pair for pair in zip(self._parameters, values, strict=True) if pair[1] is not None]

    def _allocate(self, values: list[Any]) -> None:
        for index, parameter in enumerate(self._parameters):
            if parameter.is_allocated and values[index] is None:
                layout = self._kernel.output(tuple(values), index)
                first, value = next(pair for pair in self._pairs(values) if pair[0].role <= INOUT)
                values[index] = arrays.empty(value[0] if first.is_list else value, *layout)


def _mark_changed(values: list[Any]) -> None:
    """Lets autograd notice if it had saved a tensor that the kernel wrote to."""
    for value in values:
        if isinstance(value, list | tuple):
            _mark_changed(list(value))
        elif arrays.is_torch(value) and not value.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(value)
