"""Derives from each OpSpec the `torch.library` ops through which AOTAutograd sees its kernels.

A pass of an op touches memory, so a trace may see it only as an opaque call. That call returns the
tensors that the pass allocates, which running it without its kernels shows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit._codegen.calls import PLAIN_FORMS
from warpfit._core.runtime import builtin
from warpfit._ops.catalog import op_named
from warpfit._ops.spec import Gradients, Kernels, OpSpec, no_kernels

_library = torch.library.Library("warpfit", "FRAGMENT")


class _Pass(NamedTuple):
    """Is a forward or a backward pass, with all its arguments but the tensors."""

    by_kernels: Callable[..., Any]
    plain: Callable[..., Any]
    others: Sequence[Any]

    def args(self, tensors: Sequence[Any]) -> list[Any]:
        return [other if x is None else x for x, other in zip(tensors, self.others, strict=True)]

    def results(self, kernels: Kernels, tensors: Sequence[Any]) -> Sequence[Any]:
        return _listed(self.by_kernels(kernels, *self.args(tensors)))


_passes: list[_Pass] = []  # An operator is told its pass by its place here.


def call(name: str, *args: Any) -> Any:
    """Calls an op in a graph that AOTAutograd is about to trace."""
    spec = op_named(name)
    if not spec.beats_generated or spec.trains_constants(args):
        return spec.reference(*args)
    return _Traced.apply(spec, *args)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: OpSpec, *args: Any) -> Any:
        results = _opaquely(_family(spec), spec.forward, spec.reference, args)
        result = tuple(results) if spec.results > 1 else results[0]
        ctx.spec = spec
        spec.save(ctx, args, result)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        spec, needs, count = ctx.spec, ctx.needs_input_grad[1:], len(grads)

        def nested(args: Sequence[Any]) -> tuple[Any, ...]:
            return needs, args[:count] if count > 1 else args[0], *args[count:]

        def plain(*args: Any) -> Any:
            return spec.plain_gradients(*nested(args))

        def by_kernels(kernels: Kernels, *args: Any) -> Any:
            return spec.backward(kernels, *nested(args))

        args = *grads, *spec.restored(ctx)
        found: Sequence[Any] = ()
        if any(each is not None for each in grads):
            name = f"{_family(spec)}_backward"
            found = _opaquely(name, by_kernels, plain, args) if spec.backward else plain(*args)
        return None, *found, *[None] * (len(needs) - len(found))


def _family(spec: OpSpec) -> str:
    """All registered templates share one operator, since a file's name may be no identifier."""
    return spec.name.partition(":")[0]


def _opaquely(name: str, by_kernels: Any, plain: Any, args: Sequence[Any]) -> list[Any]:
    tensors = [x if isinstance(x, Tensor) else None for x in args]
    _passes.append(
        step := _Pass(by_kernels, plain, [None if isinstance(x, Tensor) else x for x in args])
    )
    results = step.results(no_kernels, tensors)
    new = _new(results, tensors)
    made = dict(zip(new, _operator(name)(tensors, _passes.index(step)), strict=True)) if new else {}
    return [made.get(id(each), each) for each in results]


def _listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple) else (result,)


def _new(results: Sequence[Any], operands: Sequence[Any]) -> dict[int, Tensor]:
    """An operator may return no operand, and no tensor twice."""
    given = {*map(id, operands), id(None)}
    return {id(each): each for each in results if id(each) not in given}


def _launched(kernels: Kernels, tensors: Sequence[Any], place: int) -> list[Tensor]:
    return list(_new(_passes[place].results(kernels, tensors), tensors).values())


def _plainly(tensors: Sequence[Any], place: int) -> list[Tensor]:
    """Stands for the operator once a kernel has failed. The results keep their layouts."""
    step = _passes[place]
    results = step.results(no_kernels, tensors)
    new = _new(results, tensors)
    for room, found in zip(results, _listed(step.plain(*step.args(tensors))), strict=False):
        if id(room) in new and found is not None:
            room.copy_(found)
    return list(new.values())


@functools.cache
def _operator(name: str) -> Any:
    _library.define(f"{name}(Tensor?[] tensors, int place) -> Tensor[]")
    _library.impl(name, functools.partial(_launched, builtin), "CompositeExplicitAutograd")
    fake = functools.partial(_launched, no_kernels)
    torch.library.register_fake(f"warpfit::{name}", fake, lib=_library)
    operator = getattr(torch.ops.warpfit, name).default
    PLAIN_FORMS[operator] = _plainly
    return operator
