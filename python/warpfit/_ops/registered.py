"""Makes an op of a template that `warpfit check` has registered."""

import functools
from inspect import Parameter, Signature
from typing import Any

from torch import Tensor

from warpfit._core import ledger, reference_file, registry
from warpfit._core.contract import Contract, gradient_of
from warpfit._ops.spec import Gradients, Kernels, Needs, OpSpec, no_kernels
from warpfit._ops.user_template import UserTemplate

PREFIX = "registered:"


@functools.cache
def find(name: str) -> OpSpec:
    """Returns its spec, whose operands are the input tensors and then the numbers."""
    entry = registry.entries()[name]
    terms = Contract(*(entry.contract[field] for field in Contract._fields))
    function = reference_file.load(entry.folder / registry.REFERENCE)
    passes = UserTemplate(entry.template, function, terms, entry.backward)
    kinds = dict.fromkeys(terms.inputs, Tensor) | dict.fromkeys(terms.numbers, float)
    (result,) = terms.results

    def body(**operands: Any) -> Any:
        return passes.reference(dict(zip(kinds, operands.values(), strict=True)))[0]

    def forward(kernels: Kernels, *args: Any) -> Any:
        operands = dict(zip(kinds, args, strict=True))
        if kernels is no_kernels:
            return passes.empty_results(operands)[0]
        (y,) = passes.forward(operands)
        ledger.replaced(f"the steps of {name}", "the registered template").calls += 1
        return y

    def backward(kernels: Kernels, _: Needs, dy: Tensor, *saved: Any) -> Gradients:
        known = dict(zip((*kinds, result), saved, strict=False)) | {gradient_of(result): dy}
        if kernels is no_kernels:
            return tuple(map(passes.empty_gradients(known).get, terms.inputs))
        gradients = passes.backward(known)
        ledger.replaced(f"the gradients of {name}", "the registered template").calls += 1
        return tuple(map(gradients.get, terms.inputs))

    # A template's own names may be Python's keywords.
    aliases = {own: f"operand{index}" for index, own in enumerate(kinds)}
    parameters = [
        Parameter(aliases[own], Parameter.KEYWORD_ONLY, annotation=kind)
        for own, kind in kinds.items()
    ]
    body.__name__, body.__signature__ = PREFIX + name, Signature(parameters)  # type: ignore[attr-defined]
    if entry.backward is None:
        return OpSpec(body, forward, beats_generated=True)
    takes, differentiates = passes.backward_terms
    return OpSpec(
        body,
        forward,
        backward,
        saved_result=0 if result in takes else None,
        constants=tuple(aliases[own] for own in terms.inputs if own not in differentiates),
        beats_generated=True,
    )
