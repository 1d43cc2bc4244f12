"""Writes a run of steps as one autograd node, with a straight-line backward.

At short lengths a training step waits for the host, and much of the host's time goes to autograd's
work for each node. A layer's thirty become one before its attention and one after.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from warpfit._compile import adjoints
from warpfit._compile.rows import GEMMS, padding_of
from warpfit._ir import spelling
from warpfit._ir.graph import Symbolic, aten, calls, is_tensor, results, value

_FEWEST_STEPS = 3
_VIEWS = (aten.reshape.default, aten.transpose.int, aten.contiguous.default)


def partition(graph: fx.Graph) -> Iterator[tuple[list[Node], bool]]:
    """The graph's steps in order, in runs, and whether each run is a segment."""
    steps = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    # Checkpointing stops its recomputation at the last saved tensor. PyTorch's own node saves
    # before it computes, and so spares it a final GEMM.
    last = next((node for node in reversed(steps) if not calls(node, *_VIEWS)), None)
    end = steps.index(last) if calls(last, *GEMMS) and is_tensor(last) else len(steps)
    run: list[Node] = []
    for node in steps[:end]:
        is_item = calls(node, operator.getitem) and node.args[0] in run
        if is_item or adjoints.rule_for(node) is not None:
            run.append(node)
        else:
            yield from ((run, _is_segment(run)), ([node], False))
            run = []
    yield from ((run, _is_segment(run)), (steps[end:], False))


def _is_segment(run: list[Node]) -> bool:
    work = [node for node in run if not calls(node, operator.getitem)]
    return (
        len(work) >= _FEWEST_STEPS
        and any(calls(node, *GEMMS) for node in work)
        and any(adjoints.is_kernel(node) for node in work)
        and all(result in run for node in work for result in results(node))
    )


class Segment:
    """A gradient is None until a step gives it one, and is computed only if an input wants it."""

    def __init__(self, name: str, run: list[Node], names: dict[Node, str]) -> None:
        self._name, self._names = name, names
        self.inputs = list(dict.fromkeys(x for n in run for x in n.all_input_nodes if x not in run))
        self.outputs = [node for node in run if any(user not in run for user in node.users)]
        self._sources = {node: {index} for index, node in enumerate(self.inputs)}
        self.forward: list[str] = []
        self._backward: list[str] = []
        self._saved: dict[str, set[int]] = {}
        self._frames: list[str] = []
        self._casts = itertools.count()
        self._constants: set[int] = set()
        # For each gradient that some line sets, whether the backward may add to it in place.
        self._is_owned = dict.fromkeys(self.outputs, False)
        self._symbols = sorted(
            {
                str(symbol)
                for node in (*self.inputs, *filter(is_tensor, run))
                for size in value(node).shape
                if isinstance(size, Symbolic)
                for symbol in size.expression.free_symbols
            }
        )
        # What it takes beside tensors: sizes, and the padding that its GEMMs may skip.
        self._symbols += sorted({*filter(None, map(padding_of, run))})
        for node in run:
            self._sources[node] = set().union(*(self._sources[x] for x in node.all_input_nodes))
        self._write(run)

    def call(self, method: str) -> str:
        """The line that runs it as one node, by `record`, or else `one_by_one`."""
        arguments = ", ".join([*map(self.text, self.inputs), *self._symbols])
        return f"{_targets(map(self.text, self.outputs))} = {self._name}.{method}({arguments})"

    def obstacles(self) -> list[str]:
        """Conditions under which the steps must run one by one."""
        return [f"{self.text(self.inputs[i])}.requires_grad" for i in sorted(self._constants)]

    def definition(self, one_by_one: list[str]) -> list[str]:
        inputs, outputs = ([*map(self.text, nodes)] for nodes in (self.inputs, self.outputs))
        parameters, grads = ", ".join(inputs + self._symbols), map(self.grad, self.outputs)
        gradients = ", ".join(grads)
        # Only `plain_gradients` needs all the inputs. Stock, or a step here, keeps most anyway.
        saved = {name: sources for name, sources in self._saved.items() if name not in inputs}
        kept = inputs + [f"{name} if {_wanted(saved[name])} else None" for name in saved]
        state = _targets([*self._frames, *self._symbols])
        forward = [
            "need = ctx.needs_input_grad",
            *self.forward,
            f"stash(ctx, [{', '.join(kept)}], [{', '.join(self._frames)}])",
            f"ctx.state = {state}",
            *(line for node in self.outputs for line in self._released(node)),
            f"return {_targets(outputs)}",
        ]
        unpack = [
            f"need, saved, {state} = ctx.needs_input_grad, ctx.saved_tensors, ctx.state",
            f"{_targets([*inputs, *saved])} = saved[:{len(kept)}]",
        ]
        unset = [self.grad(node) for node in self._sources if node not in self.outputs]
        backward = [
            f"{' = '.join(unset)} = None",
            *self._backward,
            f"return {_targets([*map(self.grad, self.inputs), *['None'] * len(self._symbols)])}",
        ]
        again = f"return vjp({self._name}.as_traced, ({parameters},), need, {gradients})"
        kind = value(self.inputs[0]).device.type
        autocast = f"{kind!r}, {torch.get_autocast_dtype(kind)}, {torch.is_autocast_enabled(kind)}"
        methods = {
            f"forward(ctx, {parameters})": forward,
            f"gradients(ctx, {gradients})": unpack + backward,
            f"plain_gradients(ctx, {gradients})": [*unpack, again],
            f"one_by_one({parameters})": [*one_by_one, f"return {_targets(outputs)}"],
            "as_traced(*inputs)": [
                f"with torch.autocast({autocast}): return {self._name}.one_by_one(*inputs)"
            ],
        }
        lines = [f"class {self._name}(Op):"]
        for signature, body in methods.items():
            lines += ["    @staticmethod", f"    def {signature}:", *(f"        {x}" for x in body)]
        return lines

    def text(self, operand: Any) -> str:
        return spelling.text(operand, self._names)

    def grad(self, node: Node) -> str:
        return f"d{self._names[node]}"

    def grad_or_zeros(self, node: Node) -> str:
        shape, dtype, device = map(self.text, value(node))
        zeros = f"torch.zeros({shape}, dtype={dtype}, device={device})"
        return f"{zeros} if {self.grad(node)} is None else {self.grad(node)}"

    def as_traced(self, node: Node) -> None:
        self.forward.append(spelling.assignment(node, self._names))

    def cast(self, node: Node | None, dtype: torch.dtype) -> str:
        """The operand as autocast would pass it."""
        if node is None or value(node).dtype == dtype:
            return self.text(node)
        name = f"cast{next(self._casts)}"
        self.forward.append(f"{name} = {self.text(node)}.to(dtype={dtype})")
        return name

    def save(self, operand: Node | str, when: Any) -> str:
        """Keeps an operand for the backward, if the gradient of `when` will be wanted."""
        name = operand if isinstance(operand, str) else self.text(operand)
        self._saved.setdefault(name, set()).update(self._sources[when])
        return name

    def require_constant(self, node: Node) -> None:
        self._constants |= self._sources[node]

    def frame(self, inputs: list[Any]) -> str:
        """What an op's own node takes for its `ctx`."""
        name = f"frame{len(self._frames)}"
        self._frames.append(name)
        needs = (_wanted(self._sources[x]) if isinstance(x, Node) else "False" for x in inputs)
        self.forward += [f"{name} = Frame()", f"{name}.needs_input_grad = {_targets(needs)}"]
        return name

    def step_back(self, line: str) -> None:
        self._backward.append(f"    {line}")

    def give(
        self, node: Any, gradient: str, dtype: torch.dtype | None = None, source: str | None = None
    ) -> None:
        """Adds `gradient`, of that dtype, to the node's. It is left out if `source` is None."""
        if node is None:
            return
        if dtype not in (None, value(node).dtype):
            gradient += f".to(dtype={value(node).dtype})"
        self._accumulate(node, gradient, f"{self.grad(node)}.add({gradient})", source)
        self._is_owned[node] = False

    def give_optional(self, node: Node, gradient: str, dtype: torch.dtype) -> None:
        """As `give`, for an expression that may come to None."""
        self.step_back(f"found = {gradient} if {_wanted(self._sources[node])} else None")
        self.give(node, "found", dtype, source="found")
        self.step_back("del found")

    def give_product(
        self, node: Node, left: str, right: str, dtype: torch.dtype, padding: str | None
    ) -> None:
        name, is_owned = self.grad(node), self._is_owned.get(node)
        product = f"{left}.mm({right})"
        total = f"{name}.{'addmm_' if is_owned else 'addmm'}({left}, {right})"
        if padding is not None:
            operands = f"{padding}, {left}, {right}"
            product = f"live_input_gradient({operands})"
            total = f"live_input_gradient({operands}, {name}{'' if is_owned else '.clone()'})"
        if dtype != value(node).dtype:
            self.give(node, product, dtype, left)
            return
        self._accumulate(node, product, total, left)
        self._is_owned.setdefault(node, True)

    def _accumulate(self, node: Node, first: str, total: str, source: str | None) -> None:
        name, condition = self.grad(node), _wanted(self._sources[node])
        if source is not None:
            condition = f"{source} is not None and ({condition})"
        result = f"{first} if {name} is None else {total}" if node in self._is_owned else first
        self.step_back(f"if {condition}: {name} = {result}")

    def _write(self, run: list[Node]) -> None:
        blocks: list[list[str]] = []
        for node in reversed([node for node in run if not calls(node, operator.getitem)]):
            gradients = [self.grad(result) for result in results(node)]
            self._backward.append(f"if {' or '.join(f'{g} is not None' for g in gradients)}:")
            rule = adjoints.rule_for(node)
            assert rule is not None
            self.forward = []
            rule(self, node)
            blocks.append(self.forward)
            self.step_back(f"del {', '.join(gradients)}")
        self.forward = [line for block in reversed(blocks) for line in block]

    def _released(self, node: Node) -> list[str]:
        name = self.text(node)
        unwanted = f"if not ({_wanted(self._sources[node])}): ctx.mark_non_differentiable({name})"
        # PyTorch would forbid the caller to change a view that was made inside a node.
        is_view = calls(node, *_VIEWS, operator.getitem)
        return [f"{name} = {name}.detach()", unwanted] if is_view else [unwanted]


def _wanted(sources: set[int]) -> str:
    return " or ".join(f"need[{index}]" for index in sorted(sources))


def _targets(names: Any) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"
