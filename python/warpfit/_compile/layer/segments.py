"""Joins a run of steps into one autograd node, with a straight-line backward.

At short lengths a training step waits for the host, and much of the host's time goes to autograd's
work for each node. A layer's thirty become one before its attention and one after.
"""

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from warpfit._compile.layer import adjoints
from warpfit._ir.literals import as_tuple
from warpfit._ir.plan import Buffer, Plan, Step, Variable, leaves
from warpfit._ops.linear import linear
from warpfit._ops.routing import Op, vjp
from warpfit._ops.spec import OpSpec

if TYPE_CHECKING:
    from warpfit._compile.layer.writer import Writer

_FEWEST_STEPS = 3


def joined(plan: Plan) -> Plan:
    """Returns the plan with one step for each segment. Its target is the segment's own plan."""
    # Checkpointing stops its recomputation at the last saved tensor. PyTorch's own node saves
    # before it computes, and so spares it a final GEMM.
    last = next((each for each in reversed(plan.steps) if each.target not in adjoints.VIEWS), None)
    is_spared = last is not None and last.target is linear and isinstance(last.results, Buffer)
    tail = plan.steps[plan.steps.index(last) :] if is_spared else []
    steps: list[Step] = []
    for has_rules, group in itertools.groupby(
        plan.steps, lambda step: step not in tail and adjoints.rule_for(step) is not None
    ):
        run = list(group)
        targets = [step.target for step in run]
        fused = (isinstance(each, OpSpec) and not each.is_one_stock_kernel for each in targets)
        is_worth_it = linear in targets and any(fused)
        if not (has_rules and is_worth_it and len(run) >= _FEWEST_STEPS):
            steps += run
            continue
        made = [each for step in run for each in step.writes]
        inputs = list(dict.fromkeys(x for step in run for x in step.reads if x not in made))
        later = {*leaves(([x for x in plan.steps if x not in run], plan.outputs), Variable)}
        outputs = [each for each in made if each in later]
        steps.append(
            Step(Plan(dict.fromkeys(inputs, ""), run, tuple(outputs)), inputs, {}, outputs)
        )
    return plan._replace(steps=steps)


def write(writer: "Writer", step: Step) -> list[str]:
    """Defines a segment's autograd node, and returns the lines that call it."""
    name = f"Segment{sum(line.startswith('class ') for line in writer.definitions)}"
    segment = Segment(writer, step.target)
    methods = segment.methods(name)
    writer.definitions.append(f"class {name}({writer.refer(Op)}):")
    for signature, body in methods.items():
        writer.definitions += ["    @staticmethod", f"    def {signature}:"]
        writer.definitions += (f"        {line}" for line in body)
    results, arguments = writer.text(tuple(step.results)), ", ".join(segment.parameters)
    return [
        "try:",
        *(f"    if {segment.parameters[i]}.requires_grad: raise Error" for i in segment.constants),
        f"    {results} = {name}.record({arguments})",
        "except Error:",  # A segment has no effects, so its steps can start over.
        f"    {results} = {name}.one_by_one({arguments})",
    ]


class Segment:
    """Writes both passes. A gradient is None until a step gives it one that an input wants."""

    def __init__(self, writer: "Writer", plan: Plan) -> None:
        self.writer, self._plan, self.text = writer, plan, writer.text
        self.parameters = [*map(self.text, plan.inputs), *writer.lengths]
        self.constants: set[int] = set()  # the inputs that must need no gradient
        self.forward: list[str] = []
        self._backward: list[str] = []
        self._saved: dict[Buffer, set[int]] = {}
        self._state = [self.text(x) for x in plan.inputs if not isinstance(x, Buffer)]
        self._state += writer.lengths
        # For each gradient that some line sets, whether the backward may add to it in place.
        self._is_owned = dict.fromkeys(plan.outputs, False)
        # For each tensor, the places of the inputs that it depends on.
        self._sources = {x: {i} for i, x in enumerate(plan.inputs) if isinstance(x, Buffer)}
        for step in plan.steps:
            for result, operands in adjoints.dependencies(step):
                self._sources[result] = self._sources_of(operands)
        for step in reversed(plan.steps):
            gradients = [self.grad(result) for result in step.writes]
            self._backward.append(f"if {' or '.join(f'{g} is not None' for g in gradients)}:")
            later, self.forward = self.forward, []
            adjoints.rule_for(step)(self, step)  # type: ignore[misc]
            self.forward += later
            self.step_back(f"del {', '.join(gradients)}")

    def methods(self, name: str) -> dict[str, list[str]]:
        """Returns the bodies of the node's methods, by their signatures."""
        plan, parameters = self._plan, ", ".join(self.parameters)
        gradients, state = ", ".join(map(self.grad, plan.outputs)), as_tuple(self._state)
        # Only `plain_gradients` needs all the inputs. Stock, or a step here, keeps most anyway.
        kept = {self.text(x): "" for x in plan.inputs if isinstance(x, Buffer)}
        for each, sources in self._saved.items():
            kept.setdefault(self.text(each), f" if {_wanted(sources)} else None")
        unwanted = (f"*[] if {self.wanted(x)} else [{self.text(x)}]" for x in plan.outputs)
        forward = [
            "need = ctx.needs_input_grad",
            *self.forward,
            f"ctx.save_for_backward({', '.join(map(''.join, kept.items()))})",
            "ctx.set_materialize_grads(False)",
            f"ctx.state = {state}",
            *(
                f"{self.text(x)} = {self.text(x)}.detach()"
                for x in plan.outputs
                if self._is_view(x)
            ),
            f"ctx.mark_non_differentiable({', '.join(unwanted)})",  # A second call would undo it.
            f"return {self.text(plan.outputs)}",
        ]
        unpack = (
            f"need, {as_tuple(kept)}, {state} = ctx.needs_input_grad, ctx.saved_tensors, ctx.state"
        )
        found = [self.grad(x) if x in self._sources else "None" for x in plan.inputs]
        backward = [
            " = ".join([*(self.grad(x) for x in self._sources if x not in plan.outputs), "None"]),
            *self._backward,
            f"return {as_tuple([*found, *['None'] * len(self.writer.lengths)])}",
        ]
        again = f"{self.text(vjp)}({name}.as_traced, ({parameters},), need, {gradients})"
        kind = plan.outputs[0].device.type
        autocast = f"{kind!r}, {torch.get_autocast_dtype(kind)}, {torch.is_autocast_enabled(kind)}"
        return {
            f"forward(ctx, {parameters})": forward,
            f"gradients(ctx, {gradients})": [unpack, *backward],
            f"plain_gradients(ctx, {gradients})": [unpack, f"return {again}"],
            f"one_by_one({parameters})": self.writer.function(plan),
            "as_traced(*inputs)": [
                f"with torch.autocast({autocast}): return {name}.one_by_one(*inputs)"
            ],
        }

    def grad(self, x: Buffer | None) -> str:
        """Names a tensor's gradient."""
        return "None" if x is None else f"d{self.text(x)}"

    def wanted(self, *tensors: Any) -> str:
        """Writes the condition under which any of these needs a gradient."""
        return _wanted(self._sources_of(tensors))

    def run(self, results: Any, expression: str) -> None:
        """Adds a statement to the forward pass."""
        self.forward.append(self.writer.assignment(results, expression))

    def save(self, x: Any, *when: Any) -> str:
        """Keeps a tensor for the backward, if the gradient of one of the others will be wanted."""
        if isinstance(x, Buffer):
            self._saved.setdefault(x, set()).update(self._sources_of(when))
        return self.text(x)

    def remember(self, expression: str) -> Variable:
        """Keeps something other than a tensor for the backward."""
        self.run(variable := Variable(), expression)
        self._state.append(self.text(variable))
        return variable

    def require_constant(self, *tensors: Any) -> None:
        """Makes the steps run one by one whenever one of these needs a gradient."""
        self.constants |= self._sources_of(tensors)

    def step_back(self, line: str) -> None:
        """Adds a line to the backward of the current step."""
        self._backward.append(f"    {line}")

    def give(self, x: Any, gradient: str, source: str = "", dtype: Any = None) -> None:
        """Adds `gradient`, which has that dtype, to x's. It is left out if `source` is None."""
        if x is not None:
            gradient += "" if dtype in (None, x.dtype) else f".to(dtype={x.dtype})"
            total = f"{gradient} if {self.grad(x)} is None else {self.grad(x)}.add({gradient})"
            self.set_gradient(x, total if x in self._is_owned else gradient, source)
            self._is_owned[x] = False

    def set_gradient(self, x: Buffer, expression: str, source: str) -> None:
        """Replaces x's gradient, if that is wanted and `source` is not None."""
        condition = f"{source} is not None and ({self.wanted(x)})" if source else self.wanted(x)
        self.step_back(f"if {condition}: {self.grad(x)} = {expression}")

    def owns_gradient(self, x: Buffer) -> bool:
        """Tells whether a GEMM may add to x's gradient in place, as it is about to make one."""
        return self._is_owned.setdefault(x, True)

    def _sources_of(self, operands: Iterable[Any]) -> set[int]:
        return set().union(*(self._sources[x] for x in leaves(list(operands), Buffer)))

    def _is_view(self, x: Buffer) -> bool:
        """PyTorch would forbid the caller to change a view that was made inside a node."""
        (step,) = (each for each in self._plan.steps if x in each.writes)
        return step.target in adjoints.VIEWS or step.results is not x


def _wanted(sources: set[int]) -> str:
    return " or ".join(f"need[{index}]" for index in sorted(sources)) or "False"
