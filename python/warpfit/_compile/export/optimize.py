"""Fuses a module for example arguments, so that it can be called and delivered without Dynamo."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from warpfit._codegen.calls import Call
from warpfit._compat import module_hooks
from warpfit._compile.dynamo.programs import Program, op_name
from warpfit._compile.export.module_tracing import trace
from warpfit._compile.export.modules import Signature, Specialised, described, state_of
from warpfit._compile.export.settings import Settings, attribute_names
from warpfit._core.errors import ArgumentError, Error
from warpfit._ir.running import allows_tf32, twin


@dataclass
class Step:
    """Describes one step of a program."""

    name: str  # the template's, or the op's
    ops: tuple[str, ...]
    is_generated: bool  # Otherwise PyTorch runs it.
    reason: str  # why PyTorch does; "" for a library's product, attention, or the last copies


class Optimized(Specialised):
    """Keeps the program too, to be shown and written out."""

    program: Program

    def steps(self) -> list[Step]:
        return [
            Step(op_name(step.target), (op_name(step.target),), False, step.reason)
            if isinstance(step, Call)
            else Step(step.source.stem, step.source.ops, True, "")
            for step in self.program.steps
        ]


def optimize(
    model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any] | None = None
) -> Optimized:
    """Compiles, tunes and runs it once, on copies of what it changes. Raises Error if it cannot."""
    kwargs = kwargs or {}
    state = {name: holder[key] for name, holder, key in state_of(model)}
    inputs = [*state.values(), *args, *kwargs.values()]
    for each in inputs:
        if type(described(each)) is object:
            raise ArgumentError(
                f"it takes a {type(each).__name__}, which is no plain tensor, number or string"
            )
    hooked = "every module" if module_hooks.are_on_all_modules() else Settings(model, ()).hooked
    if hooked:
        raise Error(f"{hooked} has a hook, which a program could not call")
    traced = trace(model, list(state), inputs, list(kwargs))
    program = Program(traced.graph, "inference", type(model).__name__)
    if not program.refusal:
        updated = program.updated
        devices = [program.lowering.device] * (program.lowering.device.type == "cuda")
        with torch.no_grad(), torch.random.fork_rng(devices):
            program([twin(x) if place in updated else x for place, x in enumerate(inputs)])
    if program.refusal:
        raise Error(f"{type(model).__name__} cannot be fused: {program.refusal}")
    # A number may also have been read by a name that the code has put together.
    names = tuple(sorted({"forward", *traced.names, *attribute_names(model, (int, float))}))
    signature = Signature(
        state=tuple(state),
        rebound=traced.rebound,
        keywords=tuple(kwargs),
        inputs=tuple(map(described, inputs)),
        training=tuple(each.training for each in model.modules()),
        uses_tf32=allows_tf32("matmul"),
        names=names,
        settings=Settings(model, names).described,
    )
    optimized = Optimized(model, program.__call__, signature, traced.results)
    optimized.program = program
    return optimized
