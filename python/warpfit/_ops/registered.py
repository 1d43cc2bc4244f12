"""A registered template as an op. Its gradients are its reference's."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from warpfit._core import ledger, reference_file, registry
from warpfit._core.template import Template
from warpfit._ops.routing import BARE, RECORDED, Op, route, vjp


class Registered:
    """Its operands are the input tensors, and then the numbers."""

    def __init__(self, name: str) -> None:
        entry = registry.entries()[name]
        self.contract, self.name = entry.contract, name
        self._names = [*self.contract["inputs"], *self.contract["numbers"]]
        self._function = reference_file.load(entry.folder / registry.REFERENCE)
        self._template = Template(entry.template)

    def by_reference(self, *operands: Any) -> Tensor:
        values = dict(zip(self._names, operands, strict=True))
        result = reference_file.call(self._function, self.contract["pairs"], values)
        return result if isinstance(result, Tensor) else result[0]

    def by_template(self, *operands: Any) -> Tensor:
        result: Tensor = self._template(**dict(zip(self._names, operands, strict=True)))
        ledger.replaced(f"the reference of {self.name}", "the registered template").calls += 1
        return result

    def gradients(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[Any],
        needs: Sequence[bool],
        upstream: Tensor,
    ) -> list[Tensor | None]:
        def plain(*given: Tensor) -> Tensor:
            return self.by_reference(*given, *numbers)

        return list(vjp(plain, tensors, needs, upstream))


find = functools.cache(Registered)


def registered(name: str, *operands: Any) -> Tensor:
    op = find(name)
    how = route(*(each for each in operands if isinstance(each, Tensor)))
    if how == RECORDED:
        return _Recomputed.record(op, *operands)  # type: ignore[no-any-return]
    return op.by_template(*operands) if how == BARE else op.by_reference(*operands)


class _Recomputed(Op):
    @staticmethod
    def forward(ctx: Any, op: Registered, *operands: Any) -> Tensor:
        count = len(op.contract["inputs"])
        ctx.save_for_backward(*operands[:count])
        ctx.op, ctx.numbers = op, operands[count:]
        return op.by_template(*operands)

    @staticmethod
    def gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        needs = ctx.needs_input_grad[1 : 1 + len(tensors)]
        found = ctx.op.gradients(tensors, ctx.numbers, needs, upstream)
        return None, *found, *(None for _ in ctx.numbers)

    plain_gradients = gradients
