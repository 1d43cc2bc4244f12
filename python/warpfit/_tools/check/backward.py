"""Invents the calls that a backward template is checked on, from those of its forward template."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from warpfit import _native
from warpfit._core import contract
from warpfit._core.contract import gradient_of
from warpfit._core.template import IN, declaration_of
from warpfit._tools.check.cases import Case, Inventor


class BackwardInventor(Inventor):
    """Holds a backward template to autograd's gradients of the reference."""

    def __init__(self, forward: Inventor, kernel: _native.Kernel) -> None:
        self._forward, self.terms = forward, forward.terms
        self.parameters = declaration_of(kernel)
        takes, self._differentiated = contract.backward_of(forward.terms, self.parameters)
        self.inputs = [name for name in takes if self.parameters[name].role == IN]
        self.results = [*map(gradient_of, self._differentiated)]
        self.dimensions, self.dtypes = forward.dimensions, forward.dtypes
        self.given_sizes, self.numbers = forward.given_sizes, forward.numbers

    def elements(self, case: Case) -> int:
        return self._forward.elements(case)

    def arguments(self, case: Case) -> dict[str, Any]:
        """Adds the reference's results, and random gradients of them."""
        arguments = self._forward.arguments(case)
        chance = torch.Generator().manual_seed(case.seed + 1)
        for name, y in zip(self.terms.results, self._forward.expected(arguments), strict=True):
            arguments[name] = y.contiguous()
            arguments[gradient_of(name)] = torch.randn(y.shape, generator=chance).to(y.dtype)
        return arguments

    def call(self, values: Mapping[str, Any]) -> list[Tensor]:
        with torch.enable_grad():
            leaves = {name: values[name].detach().requires_grad_() for name in self._differentiated}
            pairs = zip(
                self.terms.results, self._forward.expected({**values, **leaves}), strict=True
            )
            flows = {name: y for name, y in pairs if y.requires_grad}
            grads = [values[gradient_of(name)] for name in flows]
            found = torch.autograd.grad(
                [*flows.values()], [*leaves.values()], grads, materialize_grads=True
            )
        return list(found)
