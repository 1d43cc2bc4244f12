"""Runs a user's template, its backward template and its reference on operands that go by name."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from warpfit._compat.modes import without_autocast
from warpfit._core import contract, reference_file, runtime
from warpfit._core.contract import Contract, gradient_of
from warpfit._core.errors import ArgumentError
from warpfit._core.template import Parameter, Template, declaration_of

Operands = Mapping[str, Any]


def read_declaration(path: Path) -> dict[str, Parameter]:
    """Returns the arguments of the template in a file."""
    return declaration_of(runtime.shared().open(os.fsencode(path)))


class UserTemplate:
    """Holds the passes of one op."""

    def __init__(
        self, path: Path, function: Callable[..., Any], terms: Contract, backward: Path | None
    ) -> None:
        self._forward, self._function, self.terms = Template(path), function, terms
        lines = read_declaration(path).values()
        self._folded = [x for x in lines if x.folds and x.name in terms.inputs]
        self.backward_terms = contract.Backward([], [])
        if backward is not None:
            self._backward = Template(backward)
            self.backward_terms = contract.backward_of(terms, read_declaration(backward))

    def reference(self, operands: Operands) -> tuple[Tensor, ...]:
        """Returns the results in PyTorch."""
        return _tupled(reference_file.call(self._function, self.terms.pairs, operands))

    def forward(self, operands: Operands) -> tuple[Tensor, ...]:
        """Returns the results of the template."""
        self._refuse_broadcasting(operands)
        return _tupled(self._forward(**operands))

    def _refuse_broadcasting(self, operands: Operands) -> None:
        """A template compares only the products of leading axes, where PyTorch compares each."""
        firsts: dict[str, tuple[str, list[int]]] = {}
        for line in self._folded:
            if (x := operands[line.name]) is None:
                continue
            leading = list(x.shape[: x.dim() + 1 - len(line.axes)])
            other, expected = firsts.setdefault(line.axes[0], (line.name, leading))
            if leading != expected:
                raise ArgumentError(
                    f"{line.axes[0]} is {expected} in {other!r} but {leading} in {line.name!r}, "
                    "and the template does not broadcast"
                )

    def empty_results(self, operands: Operands) -> tuple[Tensor, ...]:
        """Returns tensors like the template's results, for operands that have no memory."""
        with without_autocast():
            return tuple(x.new_empty(x.shape) for x in self.reference(operands))

    def empty_gradients(self, operands: Operands) -> dict[str, Tensor]:
        """Returns room for each gradient that the backward template gives, by its input's name."""
        present = (
            name for name in self.backward_terms.differentiates if operands[name] is not None
        )
        return {name: operands[name].new_empty(operands[name].shape) for name in present}

    def backward(self, known: Operands) -> dict[str, Tensor]:
        """Fills those gradients. `known` also has the results it takes, and their gradients."""
        gradients = self.empty_gradients(known)
        taken = {name: known.get(name) for name in self.backward_terms.takes}
        self._backward(**taken, **{gradient_of(name): x for name, x in gradients.items()})
        return gradients


def _tupled(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)
