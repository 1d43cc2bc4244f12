"""Takes one call from its trace to a program. Importing this imports SymPy, so it is done late."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn

from warpfit._compat.schemas import is_mutable, is_random
from warpfit._compile import pipelines
from warpfit._compile.layer import segments
from warpfit._compile.layer.program import Program
from warpfit._compile.layer.writer import Writer, lengths_in
from warpfit._core import ledger
from warpfit._core.errors import Declined
from warpfit._ir.calls import OPAQUE, LiveCall
from warpfit._ir.plan import Buffer, Plan, Step, plan_of
from warpfit._ops.linear import linear
from warpfit._ops.spec import OpSpec
from warpfit._replay import core
from warpfit._trace.adapters import Adapters
from warpfit._trace.tracer import Lessons, trace

# Fewer launches cost less than the copies into and out of a CUDA Graph.
_FEWEST_REPLAYED = 16


class Builder:
    """Builds the programs of one function, and learns from each trace for the next."""

    def __init__(self, function: Callable[..., Any], adapters: Adapters, decodes: bool) -> None:
        self._function, self._adapters, self._lessons = function, adapters, Lessons()
        self._decodes = decodes

    def build(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, bool]:
        """Returns the program, and whether another process would come to the same one."""
        found = trace(self._function, args, kwargs, self._lessons, self._adapters)
        guards, reason, is_lasting = found.guards, found.refusal, found.is_lasting
        if found.graph is not None:
            try:
                code = self._compiled(found.graph, bool(args) and isinstance(args[0], nn.Module))
                return Program(guards.lines, guards.fingerprints, *code), is_lasting
            except Declined as refusal:
                reason = str(refusal)
            except Exception as error:
                reason = ledger.decline(
                    self._function.__qualname__, error, calls=0, stage="rewriting"
                )
                is_lasting = False
        return Program(guards.lines, guards.fingerprints, [], [], reason), is_lasting

    def _compiled(self, graph: fx.Graph, is_method: bool) -> tuple[Any, ...]:
        opaque = graph.find_nodes(op="call_function", target=OPAQUE)
        pipelines.run(pipelines.DECODE if self._decodes else pipelines.LAYER, graph)
        plan, trains = plan_of(graph), torch.is_grad_enabled()
        ops = dict.fromkeys(op for step in plan.steps for op in _ops_of(step))
        if not (ops or self._decodes):
            raise Declined("it holds no op that a kernel would speed up")
        writer = Writer(plan)
        body = writer.function(segments.joined(plan) if trains else plan)
        body[:0] = [f"leave({node.meta['reason']!r})" for node in opaque[:1]]
        is_replayable = trains and is_method and _is_replayable(plan, len(graph.nodes))
        return writer.definitions, body, ", ".join(ops), _read_by(plan) if is_replayable else []


def _ops_of(step: Step) -> Iterator[str]:
    """Yields the names by which the report knows the step, if it is warpfit's."""
    if isinstance(step.target, OpSpec):
        yield step.target.name.partition(":")[0]
    elif step.target is linear and "decodes" in step.kwargs:
        yield "project"
    elif step.target is linear and (len(step.args[1]) > 1 or step.args[3] is not None):
        yield "linears" if len(step.args[1]) > 1 else "linear_add"
    elif (name := step.target.__name__) in ("attend", "conv_step", "delta_step"):
        yield name


def _is_replayable(plan: Plan, nodes: int) -> bool:
    """Tells whether the plan is a long and pure function of its tensors, on a GPU."""
    targets = [step.target for step in plan.steps]
    return (
        isinstance(plan.outputs, Buffer)
        and getattr(plan.outputs.device, "type", None) in core.DEVICE_TYPES
        and nodes - len(plan.inputs) >= _FEWEST_REPLAYED
        and all(each.is_pure for each in targets if isinstance(each, LiveCall))
        and not any(is_random(each) or is_mutable(each) for each in targets)
    )


def _read_by(plan: Plan) -> list[str]:
    """Returns the variables that the plan's source reads, with its first tensor first."""
    read = {each for step in plan.steps for each in step.reads}
    inputs = sorted((x for x in plan.inputs if x in read), key=lambda x: not isinstance(x, Buffer))
    return [plan.inputs[each] for each in inputs] + lengths_in(plan)
