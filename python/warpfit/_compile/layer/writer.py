"""Writes the plan of a layer as source that a later process can run."""

from typing import Any

from warpfit._compat.tensors import plain_linear
from warpfit._compile.layer import segments
from warpfit._ir.calls import LiveCall
from warpfit._ir.emitter import Emitter
from warpfit._ir.graph import Symbolic
from warpfit._ir.literals import is_name
from warpfit._ir.plan import Buffer, Plan, Step, Variable, leaves
from warpfit._ops import catalog, contests
from warpfit._ops.linear import linear
from warpfit._ops.spec import OpSpec


def lengths_in(plan: Plan) -> list[str]:
    """Returns the names of the symbols that the plan's source may read. Its guards bind them."""
    traced = [step for step in plan.steps if not isinstance(step.target, LiveCall)]
    shapes = [x.shape for step in traced for x in step.reads if isinstance(x, Buffer)]
    sizes = leaves((plan.steps, plan.outputs, shapes), Symbolic)
    return sorted({str(symbol) for size in sizes for symbol in size.expression.free_symbols})


class Writer(Emitter):
    """Collects in `definitions` the imports and the classes that its lines need."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.inputs)
        self.definitions: list[str] = []
        self.lengths = lengths_in(plan)
        self._known: dict[Any, str] = {}

    def function(self, plan: Plan) -> list[str]:
        """Writes the body of a function that has the plan's inputs in scope."""
        kept = {*plan.inputs, *leaves(plan.outputs, Variable)}
        return [*self.body(plan.steps, kept), f"return {self.text(plan.outputs)}"]

    def refer(self, thing: Any) -> str:
        if thing not in self._known:
            name = f"{thing.__name__ if is_name(thing.__name__) else 'op'}_{len(self._known)}"
            self._known[thing] = name
            line = f"from {thing.__module__} import {thing.__name__} as {name}"
            if isinstance(thing, OpSpec):
                # With its own file imported, the catalog need not import all the others.
                self.definitions.append(f"import {thing.body.__module__}")
                line = f"{name} = {self.refer(catalog.op_named)}({thing.name!r})"
            self.definitions.append(line)
        return self._known[thing]

    def statement(self, step: Step) -> list[str]:
        if isinstance(step.target, Plan):
            return segments.write(self, step)
        if step.target is linear and len(step.args[1]) == 1 and not (step.args[3] or step.kwargs):
            x, (weight,), (bias,), _ = step.args
            if isinstance(weight, Buffer) and not contests.are_open(weight):
                step = Step(plain_linear, (x, weight, bias), results=step.results)
        if not isinstance(step.target, OpSpec):
            return super().statement(step)
        op, arguments = self.refer(step.target), self.arguments(step.args, {})
        first, again = (
            self.assignment(step.results, f"{each}({arguments})")
            for each in (f"{op}.run", f"failed(error, {op})")
        )
        return [f"try: {first}", f"except Error as error: {again}"]
