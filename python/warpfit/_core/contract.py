"""Works out how a template's arguments relate to those of its reference and its backward pass."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from warpfit._core import reference_file
from warpfit._core.errors import ArgumentError
from warpfit._core.template import IN, INOUT, OUT, Parameter

Declaration = Mapping[str, Parameter]


class Contract(NamedTuple):
    """Names the template's arguments by what the reference makes of them."""

    pairs: dict[str, str]  # for each of the reference's parameters, the template's
    inputs: list[str]  # the tensors that the reference takes
    results: list[str]
    numbers: list[str]  # all scalars and options


class Backward(NamedTuple):
    """Names the arguments of a backward template."""

    takes: list[str]  # the forward pass's operands and results, and the results' gradients
    differentiates: list[str]  # the inputs whose gradients it gives


def gradient_of(name: str) -> str:
    """Returns what a backward template calls a tensor's gradient."""
    return f"d{name}"


def between(declaration: Declaration, function: Callable[..., Any]) -> Contract:
    """Pairs a template with its reference, or raises ArgumentError."""
    tensors = {name: line for name, line in declaration.items() if line.role <= INOUT}
    if listed := [line.name for line in tensors.values() if line.is_list]:
        raise ArgumentError(f"{listed[0]!r} is a list of tensors, which a reference cannot take")
    declared = [name for name, line in declaration.items() if line.role != OUT]
    required = [name for name in declared if name in tensors and not tensors[name].optional]
    pairs = reference_file.match_parameters(function, declared, required)
    inputs = [name for name in declared if name in tensors and name in pairs.values()]
    results = [
        name
        for name, line in tensors.items()
        if line.is_allocated or (line.role == INOUT and name in inputs)
    ]
    if not inputs or not results:
        raise ArgumentError("a template needs an input and a result to have a reference")
    return Contract(pairs, inputs, results, [name for name in declaration if name not in tensors])


def backward_of(forward: Contract, declaration: Declaration) -> Backward:
    """Matches a backward template's arguments by their names, or raises ArgumentError."""
    given = [*forward.inputs, *forward.results, *map(gradient_of, forward.results)]
    given += forward.numbers
    wanted = {gradient_of(name): name for name in forward.inputs}
    takes, differentiates = [], []
    for name, line in declaration.items():
        if line.role == OUT and name in wanted:
            differentiates.append(wanted[name])
        elif line.role not in (OUT, INOUT) and name in given:
            takes.append(name)
        elif not line.optional:
            raise ArgumentError(
                f"the backward template's {name!r} means nothing to the forward one. It may read "
                f"({', '.join(given)}), and write ({', '.join(wanted)})"
            )
    if not differentiates or not any(declaration[name].role == IN for name in takes):
        raise ArgumentError(
            f"the backward template must read a tensor, and write one of ({', '.join(wanted)})"
        )
    return Backward(takes, differentiates)
