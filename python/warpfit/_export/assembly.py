"""Makes a plan of a trace: its fused steps become macros, and the rest generated kernels."""

from typing import Any

import sympy
import torch

from warpfit._codegen import kernels
from warpfit._codegen.calls import Call, has_libraries
from warpfit._codegen.loop_nests import LoopNest
from warpfit._codegen.lowering import Lowering
from warpfit._codegen.schedule import Contest, schedule
from warpfit._codegen.sizes import Size, tidy
from warpfit._codegen.sources import MOST_NARROW_INDEX, Source
from warpfit._codegen.tensors import Buffer, Reference
from warpfit._compat.symbolic import as_made, assumptions_of
from warpfit._compat.tensors import DTYPE_NAMES
from warpfit._core.context import scoped
from warpfit._core.errors import ArgumentError, Declined
from warpfit._export import fusion, macros
from warpfit._export.blame import Unsupported
from warpfit._export.plan import Plan, View
from warpfit._export.retracing import retraced
from warpfit._export.tracing import Trace
from warpfit._ir.graph import aten


def plan_of(trace: Trace) -> Plan:
    """Returns the plan, or raises Unsupported for the first op that has no template."""
    module = retraced(trace, fusion.fused(trace.graph))
    try:
        with scoped(has_libraries, False):
            return _Assembler(trace, Lowering(module, "inference")).assemble()
    except Declined as error:
        raise ArgumentError(f"it cannot be exported: {error}") from error


class _Assembler:
    def __init__(self, trace: Trace, lowering: Lowering) -> None:
        self._trace, self._lowering = trace, lowering
        named = {name: sympy.Symbol(name, integer=True, positive=True) for name in trace.lengths}
        self._plan = Plan(list(named.values()))
        self._symbols = {as_made(size): named[name] for name, size in trace.lengths.items()}
        self._unknowns = {
            unknown: expression.xreplace(self._symbols)
            for (expression, _), unknown in lowering.unknowns.all.items()
        }
        self._views: dict[Any, View] = {}
        self._stored: dict[Any, tuple[str, torch.Tensor]] = {}

    def assemble(self) -> Plan:
        self._add_ports()
        for step in schedule(self._lowering):
            if isinstance(step, Contest):
                assert step.call.product is not None
                self._add_kernel(step.call.product.write(step.template))
            elif isinstance(step, LoopNest):
                self._add_kernel(kernels.write(step))
            else:
                self._add_call(step)
        self._add_requirements()
        return self._plan

    def _add_ports(self) -> None:
        trace, plan, lowering = self._trace, self._plan, self._lowering
        buffers = iter(lowering.inputs)
        for (name, given), buffer in zip(trace.inputs.items(), buffers, strict=False):
            shape = [plan.lengths[x] if isinstance(x, str) else x for x in given.axes]
            self._views[buffer] = plan.buffer("input", name, _storable(given.dtype), shape)
        self._stored |= zip(buffers, trace.weights.items(), strict=True)
        for place, (buffer, tensor) in enumerate(lowering.constants.items()):
            self._stored[buffer] = f"folded.{place}", tensor
        for name, output in zip(trace.outputs, lowering.outputs, strict=True):
            shape = [*map(self._size, output.shape)]
            self._views[output.buffer] = plan.buffer(
                "output", name, _storable(output.buffer.dtype), shape
            )

    def _size(self, size: Size) -> Size:
        return size if isinstance(size, int) else tidy(size.xreplace(self._unknowns))

    def _view(self, reference: Reference) -> View:
        buffer: Buffer = reference.buffer
        if buffer in self._stored and buffer not in self._views:
            self._views[buffer] = self._plan.weight(*self._stored[buffer])
        elif buffer not in self._views:
            self._views[buffer] = self._plan.scratch(buffer.dtype, self._size(buffer.extent))
        shape, strides = (tuple(map(self._size, each)) for each in reference[1:3])
        return self._views[buffer]._replace(
            shape=shape, strides=strides, offset=self._size(reference.offset)
        )

    def _add_kernel(self, source: Source) -> None:
        flat = (self._view(Reference(each, (each.extent,), (1,))) for each in source.buffers)
        args: dict[str, Any] = dict(zip(source.names, flat, strict=True))
        args |= {each.name: self._size(each) for each in source.lengths}
        if source.extents:
            is_wide = (sympy.Ge(self._size(each), MOST_NARROW_INDEX) for each in source.extents)
            args["WIDE"] = sympy.Or(*is_wide)
        self._plan.files |= source.texts
        self._plan.add_step(source.stem, True, args)

    def _add_call(self, call: Call) -> None:
        if call.target is macros.OPERATOR:
            operands = [each and self._view(each) for each in call.args[0]]
            results = [self._view(Reference.to(each)) for each in call.results]
            macros.at(call.args[1]).emit(self._plan, results, *operands)
        elif call.target is aten.full.default and _is_constant(*call.args):
            tensor = torch.full(*call.args, dtype=call.results.dtype)
            self._stored[call.results] = f"folded.{len(self._stored)}", tensor
        elif call.target is aten._foreach_copy_.default:
            raise ArgumentError("it changes an input or a buffer. Is the model in eval mode?")
        else:
            raise Unsupported(call.target, call.reason or "only a library has it")

    def _add_requirements(self) -> None:
        conditions = assumptions_of(self._trace.mode.shape_env)
        found = [each.xreplace(self._symbols) for each in conditions]
        found += [each.xreplace(self._unknowns) for each in self._lowering.unknowns.conditions()]
        self._plan.requirements = [each for each in dict.fromkeys(found) if not _is_sure(each)]


def _is_sure(condition: sympy.Basic) -> bool:
    if isinstance(condition, sympy.Ge):  # SymPy does not use that both sides are integers.
        return bool((condition.lhs - condition.rhs + 1).is_positive)
    return condition is sympy.true


def _storable(dtype: torch.dtype) -> torch.dtype:
    if dtype not in DTYPE_NAMES:
        raise ArgumentError(f"a plan cannot take or return a tensor of {dtype}")
    return dtype


def _is_constant(shape: Any, number: Any) -> bool:
    return isinstance(number, int | float) and all(isinstance(size, int) for size in shape)
