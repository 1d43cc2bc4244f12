"""Turns scheduled kernels and calls into a plan, and that into one Python function."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from warpfit._codegen import sizes
from warpfit._codegen.calls import Call, Code
from warpfit._codegen.sources import MOST_NARROW_INDEX, Source
from warpfit._codegen.tensors import Alias, Buffer, Reference
from warpfit._compat import fast_paths
from warpfit._compat.symbolic import as_python
from warpfit._ir import running
from warpfit._ir.emitter import Emitter
from warpfit._ir.graph import aten
from warpfit._ir.plan import Step, leaves


class Launch(NamedTuple):
    """Is a step that a generated template runs."""

    source: Source
    writes: Sequence[Buffer]

    @property
    def reads(self) -> set[Buffer]:
        viewed = (each.buffer for each in self.source.matrices)
        return {*self.source.buffers, *viewed} - set(self.writes)


class Script(Emitter):
    """Holds the `source` of `run(inputs)`, which empties that list to free what it has read."""

    def __init__(
        self,
        steps: Sequence[Call | Launch],
        inputs: Sequence[Buffer | None],
        outputs: Any,
        *,
        preamble: Sequence[str] = (),
        constants: dict[Buffer, torch.Tensor] | None = None,
        trusts_inputs: bool = True,
        is_replayable: bool = False,
    ) -> None:
        """The preamble defines the lengths from the inputs, which are named a0, a1 and so on."""
        self.templates: dict[str, Source] = {}
        self.constants: dict[str, Any] = {}
        held = {buffer: self.refer(each) for buffer, each in (constants or {}).items()}
        super().__init__({x: f"a{place}" for place, x in enumerate(inputs) if x is not None} | held)
        self._addressed = _addressed(steps, outputs)
        returned, last = set(leaves(outputs, Buffer)), steps[-1:]
        is_staged = is_replayable and isinstance(last[0], Launch) and returned <= {*last[0].writes}

        lines = [f"[{', '.join(f'a{i}' for i in range(len(inputs)))}] = inputs", "inputs.clear()"]
        plan = [*self._laid_out([] if trusts_inputs else filter(None, inputs))]
        plan += self._planned(steps[:-1] if is_staged else steps)
        lines += [
            *preamble,
            *self.body(plan, {*returned, *held, *(last[0].reads if is_staged else ())}),
        ]
        if not is_staged:
            self.source = _function("run(inputs)", lines, self.text(tuple(outputs)))
            return
        operands = sorted(map(self.text, last[0].reads - held.keys()))
        handed = ", ".join(operands + [line.partition(" = ")[0] for line in preamble])
        ending = self.body([*self._planned(last)], returned)
        start = _function("start(inputs)", lines, f"[{handed}]")
        finish = _function(f"finish({handed})", ending, self.text(tuple(outputs)))
        self.source = f"{start}\n\n{finish}\n\nrun = Staged(start, finish)\n"

    def load(self, device: torch.device) -> Any:
        """Returns the function, with its templates opened."""
        names: dict[str, Any] = {"torch": torch, "math": math, "view": fast_paths.view}
        names |= {"laid": running.laid, "Staged": running.Staged, **self.constants}
        names |= {"empty": fast_paths.allocator(device)}
        names |= {name: source.open() for name, source in self.templates.items()}
        exec(compile(self.source, "<warpfit program>", "exec"), names)
        return names["run"]

    def refer(self, thing: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = thing
        return name

    def statement(self, step: Step) -> list[str]:
        if step.target is not running.laid:
            return super().statement(step)
        name, strides = map(self.text, step.args)
        return [f"if {name}.stride() != {strides}:", f"    {name} = laid({name}, {strides})"]

    def text(self, operand: Any) -> str:
        if isinstance(operand, Reference):
            return self._viewed(operand)
        if isinstance(operand, Code):
            return operand.text
        if isinstance(operand, torch.SymInt | torch.SymFloat | torch.SymBool):
            return as_python(operand.node.expr)
        if isinstance(operand, sympy.Expr):
            return sizes.text(operand)
        return super().text(str(operand) if isinstance(operand, torch.device) else operand)

    def _viewed(self, reference: Reference) -> str:
        name, shape, strides, offset = map(self.text, reference)
        if _is_whole(reference):
            return f"{name}.detach()" if isinstance(reference, Alias) else name
        if not isinstance(reference, Alias):
            return f"view({name}, {shape}, {strides}, {offset})"
        return f"{name}.as_strided({shape}, {strides}, {name}.storage_offset() + {offset}).detach()"

    def _planned(self, steps: Iterable[Call | Launch]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Launch):
                yield from self._launch(step)
                continue
            # The layout of an op's result may differ from the trace's.
            is_view = step.target in (aten.view.default, aten._unsafe_view.default)
            made = Step(Code("torch.reshape") if is_view else step.target, step.args, step.kwargs)
            if step.target is aten._unsafe_view.default:  # Autograd would refuse a write to a view.
                made = Step(Code("torch.detach"), [made])
            made.results = step.results if step.writes else None
            yield from (made, *self._laid_out(step.writes))

    def _launch(self, launch: Launch) -> Iterator[Step]:
        source = launch.source
        self.templates[source.stem] = source
        for each in launch.writes:
            yield Step(Code("empty"), (each.shape, each.strides, each.dtype), results=each)
        args: list[Any] = [
            each if each.is_contiguous else Reference(each, (each.extent,), (1,))
            for each in source.buffers
        ]
        args += source.lengths
        if extents := ", ".join(map(sizes.text, source.extents)):
            args.append(Code(f"max({extents}, 0) >= {MOST_NARROW_INDEX}"))
        yield Step(Code(source.stem), [*args, *source.matrices])

    def _laid_out(self, buffers: Iterable[Buffer]) -> Iterator[Step]:
        addressed = (each for each in buffers if each in self._addressed and each.shape)
        return (Step(running.laid, (each, each.strides)) for each in addressed)


def _function(signature: str, lines: list[str], result: str) -> str:
    return "\n    ".join([f"def {signature}:", *lines, f"return {result}"]) + "\n"


def _addressed(steps: Sequence[Call | Launch], outputs: Any) -> set[Buffer]:
    """Returns the buffers that must have the trace's strides."""
    calls = [step for step in steps if isinstance(step, Call)]
    found = {each.buffer for each in leaves((calls, outputs), Reference) if not _is_whole(each)}
    for step in steps:
        if isinstance(step, Launch) or step.target is aten.as_strided.default:
            found |= step.reads
    return found


def _is_whole(reference: Reference) -> bool:
    buffer = reference.buffer
    is_alike = reference.shape == buffer.shape and reference.offset == 0
    return is_alike and buffer.has_strides(reference.strides)
