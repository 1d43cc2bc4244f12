"""Takes one call from its trace to a program. Importing this imports SymPy, so it is done late."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn

from warpfit._compat.schemas import is_mutable, is_random, is_view
from warpfit._compile import pipelines
from warpfit._compile.layer import segments
from warpfit._compile.layer.program import DROPOUT, Program
from warpfit._compile.layer.writer import Writer, lengths_in
from warpfit._core import ledger
from warpfit._core.errors import Declined
from warpfit._ir.calls import OPAQUE, LiveCall
from warpfit._ir.graph import aten, is_tensor, value
from warpfit._ir.plan import Buffer, Plan, Step, leaves, plan_of
from warpfit._ops.dropout import draw_seed
from warpfit._ops.expert_lists import listed_experts
from warpfit._ops.experts import experts
from warpfit._ops.experts_decoding import decode_experts, decode_mixture
from warpfit._ops.gated_mlp import activation_of, gated_mlp
from warpfit._ops.layout import laid_out
from warpfit._ops.linear import linear
from warpfit._ops.spec import OpSpec
from warpfit._replay import core
from warpfit._trace.adapters import Adapters
from warpfit._trace.sizes import History
from warpfit._trace.tracer import Lessons, trace

# Fewer launches cost less than the copies into and out of a CUDA Graph.
_FEWEST_REPLAYED = 16
_DROPOUTS = aten.dropout.default, aten.native_dropout.default


class Builder:
    """Builds the programs of one function, and learns from each trace for the next."""

    def __init__(self, function: Callable[..., Any], adapters: Adapters, decodes: bool) -> None:
        self._function, self._adapters, self._decodes = function, adapters, decodes
        self._used_numbers: set[str] = set()
        # Another model's widths must not count as varying, or its kernels could not be fused.
        self._histories: defaultdict[str, History] = defaultdict(History)

    def build(
        self, topic: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Program, bool]:
        """Returns the program, and whether another process would come to the same one.

        Calls have the same `topic` if their modules' parameters have the same shapes.
        """
        lessons = Lessons(self._histories[topic], self._used_numbers)
        found = trace(self._function, args, kwargs, lessons, self._adapters)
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
        trains = torch.is_grad_enabled()
        copies, prologue = dict(_own_arguments(graph)) if trains else {}, []
        plan = plan_of(graph)
        ops = dict.fromkeys(op for step in plan.steps for op in _ops_of(step))
        if not (ops or self._decodes):
            raise Declined("it holds no op that a kernel would speed up")
        writer = Writer(plan)
        saved = [*map(writer.text, _saved_results(plan))] if trains else []
        is_replayable = is_method and not (saved or self._decodes) and _is_replayable(plan, graph)
        if is_replayable:  # A graph is given each step's new seeds, as it is given x.
            draws = [step for step in plan.steps if step.target is draw_seed]
            prologue = [line for step in draws for line in writer.statement(step)]
            inputs = {**plan.inputs, **{x.results: writer.text(x.results) for x in draws}}
            plan = Plan(inputs, [step for step in plan.steps if step not in draws], plan.outputs)
        body = writer.function(segments.joined(plan) if trains else plan)
        body[:0] = [f"leave({node.meta['reason']!r})" for node in opaque[:1]]
        body[-1:-1] = [f"{each} = apart(args, {each!r}, {each})" for each in saved]
        graph_inputs = _read_by(plan) if is_replayable else []
        return writer.definitions, body, ", ".join(ops), graph_inputs, prologue, copies


def _own_arguments(graph: fx.Graph) -> Iterator[tuple[str, str]]:
    """Gives the traced steps tensors in place of the caller's, and yields both their names.

    A live call and the result keep the caller's own, to which they may write.
    """
    for given in graph.find_nodes(op="placeholder"):
        steps = [x for x in given.users if x.op != "output" and not isinstance(x.target, LiveCall)]
        is_float = is_tensor(given) and value(given).dtype.is_floating_point
        if steps and is_float and given.meta["is_argument"]:
            with graph.inserting_after(given):
                own = graph.placeholder(f"own_{given.target}")
            own.meta = given.meta
            for step in steps:
                step.replace_input_with(given, own)
            yield str(own.target), str(given.target)


def _saved_results(plan: Plan) -> list[Buffer]:
    """Returns the results that share memory with a tensor that one of the steps may save."""
    bases: dict[Any, Any] = {}
    saved = set()
    for step in plan.steps:
        if is_view(step.target) or step.target is laid_out:
            bases |= dict.fromkeys(step.writes, bases.get(step.args[0], step.args[0]))
        elif not isinstance(step.target, LiveCall):
            saved |= {bases.get(x, x) for x in step.reads}
        if getattr(step.target, "saved_result", None):  # Stock saves a lone result too.
            saved.add(step.results[step.target.saved_result])
    results = dict.fromkeys(leaves(plan.outputs, Buffer))
    return [x for x in results if bases.get(x, x) in saved and x not in plan.inputs]


def _ops_of(step: Step) -> Iterator[str]:
    """Yields the names by which the report knows the step, if it is warpfit's."""
    if isinstance(step.target, OpSpec):
        yield step.target.name.partition(":")[0]
    elif step.target is linear and "decodes" in step.kwargs:
        yield "project" if isinstance(step.args[1][0], Buffer) else "project_4bit"
        yield from ["lora"] * ("adapters" in step.kwargs)
    elif step.target is gated_mlp or (step.target is linear and not _is_dense(step)):
        yield from [activation_of(step.kwargs["form"]).name] if "form" in step.kwargs else []
        yield from ["lora"] * ("adapters" in step.kwargs)
        yield from ("expand_4bit" for each in step.args[1] if not isinstance(each, Buffer))
    elif step.target is linear and (len(step.args[1]) > 1 or step.args[3] is not None):
        yield "linears" if len(step.args[1]) > 1 else "linear_add"
    elif step.target is draw_seed:
        yield DROPOUT
    elif step.target is listed_experts:
        yield "experts"
    elif step.target in (experts, decode_experts, decode_mixture):
        yield "experts"
        yield from ["lora"] * any(each[2] is not None for each in step.args[4:6])
        yield from ["router"] * (step.target is decode_mixture)
    elif (name := step.target.__name__) in ("attend", "conv_step", "delta_step", "adapted_norms"):
        yield name


def _is_dense(step: Step) -> bool:
    return "adapters" not in step.kwargs and all(isinstance(x, Buffer) for x in step.args[1])


def _is_replayable(plan: Plan, graph: fx.Graph) -> bool:
    """Tells whether the plan is a long function of its tensors and of dropout alone, on a GPU."""
    targets = [step.target for step in plan.steps]
    return (
        isinstance(plan.outputs, Buffer)
        and getattr(plan.outputs.device, "type", None) in core.DEVICE_TYPES
        and len(graph.nodes) - len(plan.inputs) >= _FEWEST_REPLAYED
        and all(each.is_pure for each in targets if isinstance(each, LiveCall))
        and not any((is_random(x) and x not in _DROPOUTS) or is_mutable(x) for x in targets)
        and listed_experts not in targets  # It reads its routing back.
    )


def _read_by(plan: Plan) -> list[str]:
    """Returns the variables that the plan's source reads, with its first tensor first."""
    read = {each for step in plan.steps for each in step.reads}
    inputs = sorted((x for x in plan.inputs if x in read), key=lambda x: not isinstance(x, Buffer))
    return [plan.inputs[each] for each in inputs] + lengths_in(plan)
