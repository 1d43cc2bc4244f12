"""Writes steps as one straight-line Python function."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from warpfit._codegen import sizes
from warpfit._codegen.calls import Alias, Call, Constant, Given, references_in
from warpfit._codegen.sources import MOST_NARROW_INDEX, Source
from warpfit._codegen.tensors import Buffer, Reference
from warpfit._compat import fast_paths
from warpfit._compat.schemas import OpOverload
from warpfit._ir import running
from warpfit._ir.graph import aten
from warpfit._trace.guards import is_name
from warpfit._trace.sizes import as_python

# These take the same arguments, and cost the host less than `torch.ops` does.
_FUNCTIONS = {
    aten.mm.default: "torch.mm",
    aten.addmm.default: "torch.addmm",
    aten.bmm.default: "torch.bmm",
    aten.full.default: "torch.full",
    aten.convolution.default: "torch.convolution",
    aten._foreach_copy_.default: "torch._foreach_copy_",
    # The layout of an op's result may differ from the trace's.
    aten.view.default: "torch.reshape",
    aten._unsafe_view.default: "torch.reshape",
}
_SPELLED = (type(None), bool, int, str, torch.dtype, torch.layout, torch.memory_format)


class Launch(NamedTuple):
    source: Source
    writes: Sequence[Buffer]

    @property
    def reads(self) -> set[Buffer]:
        return set(self.source.buffers) - set(self.writes)


class Script:
    """`text` defines `run(inputs)`, which empties that list in order to free what it has read."""

    def __init__(
        self,
        steps: Sequence[Call | Launch],
        inputs: Sequence[Buffer | None],
        outputs: Any,
        *,
        preamble: Sequence[str] = (),
        constants: dict[Buffer, Constant] | None = None,
        trusts_inputs: bool = True,
        is_replayable: bool = False,
    ) -> None:
        """The preamble defines the lengths from the inputs, which are named a0, a1 and so on."""
        self.templates: dict[str, Source] = {}
        self.constants: dict[str, Any] = {}
        self._names = {each: f"a{place}" for place, each in enumerate(inputs) if each is not None}
        self._names |= {buffer: self._text(held) for buffer, held in (constants or {}).items()}
        self._addressed = _addressed(steps, outputs)
        self._lines = [f"[{', '.join(f'a{i}' for i in range(len(inputs)))}] = inputs"]
        self._lines += ["inputs.clear()", *preamble]
        self._require_layouts([] if trusts_inputs else filter(None, inputs))

        returned, held = {each.buffer for each in references_in(outputs)}, set(constants or ())
        work = list(zip(steps, _spent(steps, returned | held), strict=True))
        if is_replayable and isinstance(last := steps[-1], Launch) and returned <= {*last.writes}:
            self._write(work[:-1])
            operands = sorted(self._names[each] for each in last.reads - held)
            operands += [line.partition(" = ")[0] for line in preamble]
            start = self._function("start(inputs)", f"[{', '.join(operands)}]")
            self._write(work[-1:])
            finish = self._function(f"finish({', '.join(operands)})", self._text(tuple(outputs)))
            self.text = f"{start}\n\n{finish}\n\nrun = Staged(start, finish)\n"
        else:
            self._write(work)
            self.text = self._function("run(inputs)", self._text(tuple(outputs)))

    def load(self, device: torch.device) -> Any:
        """The function, with its templates opened."""
        names: dict[str, Any] = {"torch": torch, "math": math, "view": fast_paths.view}
        names |= {"laid": running.laid, "Staged": running.Staged, **self.constants}
        names |= {"empty": fast_paths.allocator(device)}
        names |= {name: source.open() for name, source in self.templates.items()}
        exec(compile(self.text, "<warpfit program>", "exec"), names)
        return names["run"]

    def _write(self, work: Iterable[tuple[Call | Launch, list[Buffer]]]) -> None:
        for step, spent in work:
            self._names |= {each: f"t{len(self._names) + i}" for i, each in enumerate(step.writes)}
            self._launch(step) if isinstance(step, Launch) else self._call(step)
            if spent:
                self._lines.append(f"del {', '.join(sorted(self._names[each] for each in spent))}")

    def _function(self, signature: str, result: str) -> str:
        """Takes the lines that have been written so far."""
        lines, self._lines = self._lines, []
        return "\n    ".join([f"def {signature}:", *lines, f"return {result}"]) + "\n"

    def _launch(self, launch: Launch) -> None:
        source = launch.source
        name = source.stem
        self.templates[name] = source
        for buffer in launch.writes:
            layout = self._text((buffer.shape, buffer.strides, buffer.dtype))
            self._lines.append(f"{self._names[buffer]} = empty{layout}")
        args = [
            self._names[each]
            if each.is_contiguous
            else self._text(Reference(each, (each.extent,), (1,)))
            for each in source.buffers
        ]
        args += [each.name for each in source.lengths]
        if source.extents:
            args.append(
                f"max({', '.join(map(sizes.text, source.extents))}, 0) >= {MOST_NARROW_INDEX}"
            )
        self._lines.append(f"{name}({', '.join(args)})")

    def _call(self, call: Call) -> None:
        keywords = [
            f"{key}={self._text(value)}" if is_name(key) else f"**{{{key!r}: {self._text(value)}}}"
            for key, value in call.kwargs.items()
        ]
        args = ", ".join([*map(self._text, call.args), *keywords])
        function = _FUNCTIONS.get(call.target) or self._text(call.target)
        target = f"{self._target(call.results)} = " if call.writes else ""
        # Autograd would refuse a write to a result that it takes for a view.
        ending = ".detach()" * (call.target is aten._unsafe_view.default)
        self._lines.append(f"{target}{function}({args}){ending}")
        self._require_layouts(call.writes)

    def _target(self, results: Any) -> str:
        if isinstance(results, list | tuple):
            return f"[{', '.join(map(self._target, results))}]"
        return "_" if results is None else self._names[results]

    def _require_layouts(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if buffer in self._addressed and buffer.shape:
                name, strides = self._names[buffer], self._text(buffer.strides)
                self._lines.append(f"if {name}.stride() != {strides}:")
                self._lines.append(f"    {name} = laid({name}, {strides})")

    def _viewed(self, reference: Reference) -> str:
        name = self._names[reference.buffer]
        if _is_whole(reference):
            return name
        shape, strides, offset = map(self._text, reference[1:])
        return f"{name}.as_strided({shape}, {strides}, {name}.storage_offset() + {offset})"

    def _text(self, value: Any) -> str:
        if isinstance(value, Given):
            return f"a{value.place}"
        if isinstance(value, Alias):
            return f"{self._viewed(value.reference)}.detach()"
        if isinstance(value, Reference):
            name = self._names[value.buffer]
            return name if _is_whole(value) else f"view({name}, {self._text(tuple(value[1:]))[1:]}"
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self._text, value))}{',' * (len(value) == 1)})"
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return as_python(value.node.expr)
        if isinstance(value, sympy.Expr):
            return sizes.text(value)
        if isinstance(value, float):
            return repr(value) if math.isfinite(value) else f"float({str(value)!r})"
        if isinstance(value, torch.device):
            return repr(str(value))
        if isinstance(value, _SPELLED):
            return repr(value)
        if isinstance(value, OpOverload) and all(map(is_name, str(value).split("."))):
            return f"torch.ops.{value}"
        name = f"constant{len(self.constants)}"
        self.constants[name] = value.value if isinstance(value, Constant) else value
        return name


def _addressed(steps: Sequence[Call | Launch], outputs: Any) -> set[Buffer]:
    """The buffers that must have the trace's strides."""
    found = {each.buffer for each in references_in(outputs) if not _is_whole(each)}
    for step in steps:
        if isinstance(step, Launch) or step.target is aten.as_strided.default:
            found |= step.reads
        else:
            found |= {each.buffer for each in step.references if not _is_whole(each)}
    return found


def _spent(steps: Sequence[Call | Launch], kept: set[Buffer]) -> list[list[Buffer]]:
    """What can be freed after each step. After the last, the return does that."""
    last_use = {
        each: place for place, step in enumerate(steps) for each in (*step.writes, *step.reads)
    }
    spent: list[list[Buffer]] = [[] for _ in steps]
    for buffer, place in last_use.items():
        if buffer not in kept and place < len(steps) - 1:
            spent[place].append(buffer)
    return spent


def _is_whole(reference: Reference) -> bool:
    buffer = reference.buffer
    is_alike = reference.shape == buffer.shape and reference.offset == 0
    return is_alike and buffer.has_strides(reference.strides)
