"""Makes an op of a template that `warpfit check` has registered."""

import functools
from inspect import Parameter, Signature
from typing import Any

from torch import Tensor

from warpfit._core import ledger, reference_file, registry
from warpfit._core.template import Template
from warpfit._ops.spec import Kernels, OpSpec, no_kernels

PREFIX = "registered:"


@functools.cache
def find(name: str) -> OpSpec:
    """Returns its spec, whose operands are the input tensors and then the numbers."""
    entry = registry.entries()[name]
    contract, template = entry.contract, Template(entry.template)
    function = reference_file.load(entry.folder / registry.REFERENCE)
    kinds = dict.fromkeys(contract["inputs"], Tensor) | dict.fromkeys(contract["numbers"], float)

    def body(**operands: Any) -> Any:
        values = dict(zip(kinds, operands.values(), strict=True))
        result = reference_file.call(function, contract["pairs"], values)
        return result if isinstance(result, Tensor) else result[0]

    def forward(kernels: Kernels, *operands: Any) -> Any:
        if kernels is no_kernels:
            like = spec.reference(*operands)
            return like.new_empty(like.shape)
        result = template(**dict(zip(kinds, operands, strict=True)))
        ledger.replaced(f"the reference of {name}", "the registered template").calls += 1
        return result

    # A template's own names may be Python's keywords.
    parameters = [
        Parameter(f"operand{index}", Parameter.KEYWORD_ONLY, annotation=kind)
        for index, kind in enumerate(kinds.values())
    ]
    body.__name__, body.__signature__ = PREFIX + name, Signature(parameters)  # type: ignore[attr-defined]
    spec = OpSpec(body, forward, beats_generated=True)
    return spec
