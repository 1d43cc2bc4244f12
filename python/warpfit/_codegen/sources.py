"""Writes a generated template's text: its heading, its declaration and its signature."""

import functools
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from warpfit import _native
from warpfit._codegen import includes, sizes
from warpfit._codegen.calls import has_libraries
from warpfit._codegen.loop_nests import LoopNest
from warpfit._codegen.loop_order import LoopOrder
from warpfit._codegen.scalars import C_TYPES
from warpfit._codegen.sizes import Size, Unknown, unknowns_in
from warpfit._codegen.statements import Statements
from warpfit._codegen.tensors import CHECKS, Buffer, Reference
from warpfit._core import runtime

_WIDTH = 100
# A search needs a copy of every tensor, and reads results back. Ours cannot be sampled smaller.
_MOST_TUNED_BYTES = 2**30
# Below this, 32 bits hold every index and whatever a last block runs past its end.
MOST_NARROW_INDEX = 2**30


@dataclass(frozen=True)
class Source:
    """Is a template.

    A call passes `buffers`, `lengths`, whether `extents` need 64 bits, and then `matrices`.
    """

    name: str
    text: str
    header: tuple[str, str]  # its name and its text
    ops: tuple[str, ...]
    names: tuple[str, ...]  # of the buffers, in its declaration
    buffers: tuple[Buffer, ...]
    lengths: tuple[Unknown, ...]
    extents: tuple[Size, ...]
    matrices: tuple[Reference, ...] = ()  # of fixed sizes, which TMA reads

    @property
    def stem(self) -> str:
        """Returns its file's name, which no other text has."""
        return f"{self.name}_{includes.digest(self.text)[:12]}"

    @property
    def texts(self) -> dict[str, str]:
        """Returns the text of its file and then of the one that it includes, by name."""
        return dict([(f"{self.stem}.cu", self.text), self.header])

    @property
    def traced_numbers(self) -> list[int]:
        """Returns what a call passes after the buffers, at the sizes of the traced call."""
        numbers = [each.hint for each in self.lengths]
        if self.extents:
            numbers.append(max(map(sizes.hint, self.extents)) >= MOST_NARROW_INDEX)
        return numbers

    def open(self) -> _native.Kernel:
        """Returns it as a kernel of the shared runtime, whose cache keeps its text."""
        return _opened(runtime.shared(), tuple(self.texts.items()))


@functools.cache
def _opened(owner: _native.Runtime, files: tuple[tuple[str, str], ...]) -> _native.Kernel:
    return owner.generated(files)


class Draft:
    """Collects a template's parameters and declaration while its body is written."""

    def __init__(
        self, nest: LoopNest, order: LoopOrder, first: str = "", operands: Sequence[Buffer] = ()
    ) -> None:
        """`first` is the op whose results the nest is handed. It reads `operands`."""
        self.nest, self.order = nest, order
        self.stores = list(nest.stores.values())
        inputs = dict.fromkeys([*operands, *(each.detail for each in nest.loads())])
        self.names = {buffer: f"in{place}" for place, buffer in enumerate(inputs)}
        self.names |= {store.buffer: f"out{place}" for place, store in enumerate(self.stores)}
        self.code = Statements(nest, order, self.names)
        origins = [first, *(origin for _, origin in sorted(nest.origins.items()))]
        self.ops = tuple(dict.fromkeys(filter(None, origins))) or ("copy",)
        words = (re.sub(r"^native_|_with_indices|_legit.*|_data$", "", op) for op in self.ops[:4])
        self.name = "_".join(["fused", *words])[:56].rstrip("_")
        self.workspaces: list[str] = []
        self.matrices: list[Reference] = []
        self.own_parameters: list[str] = []  # that its header declares
        self._rows: list[tuple[str, str]] = []
        # A launch can overlap the kernel before it only if that one admits it, as ours do.
        self._overlaps = not has_libraries.get()
        if self._overlaps:
            self.code.line("wait_for_previous_kernel();")
            self.code.line("admit_next_kernel();")

    def declare(self, keyword: str, text: str) -> None:
        self._rows.append((keyword, text + " dependent" * (keyword == "launch" and self._overlaps)))

    def tune(self, name: str, values: Iterable[object], on_cpu: object = None) -> None:
        listed = list(dict.fromkeys(map(str, values)))
        if sum(each.bytes for each in self.names) > _MOST_TUNED_BYTES:
            del listed[1:]
        self.declare("tune", f"{name} = {', '.join(listed)}")
        if on_cpu is not None:
            self.declare("cpu", f"{name} = {on_cpu}")

    def widest_lanes(self) -> str:
        """As a declaration's expression, since an argument may start anywhere."""
        order = self.order
        packed = [each.buffer for each in order.accesses if order.is_packed(each.index)]
        names = dict.fromkeys(self.names[each] for each in (*packed, self.stores[0].buffer))
        return f"alignment({order.lanes}, {', '.join(sorted(names))})"

    def finish(self, topic: str, stages: int = 1) -> Source:
        """With several stages, the code is that of a function template over STAGE."""
        extents, header = self._extents(), includes.header(topic)
        varying = tuple(dict.fromkeys(each for each in extents if unknowns_in(each)))
        lengths = self.code.unknowns.union(*map(unknowns_in, varying))
        in_order = tuple(sorted(lengths, key=lambda each: each.name))
        is_wide = any(isinstance(each, int) and each >= MOST_NARROW_INDEX for each in extents)
        index = "i64" if is_wide else "Select<WIDE != 0, i64, i32>" if varying else "i32"
        lines = [
            *self._heading(),
            *self._declaration(in_order, varying),
            "",
            f'#include "{header[0]}"',
            "",
            f"using Index = {index};",
            "",
            *self._functions(in_order, stages),
        ]
        text = "\n".join(lines) + "\n"
        passed = (
            tuple(self.names.values()),
            tuple(self.names),
            in_order,
            varying,
            tuple(self.matrices),
        )
        return Source(self.name, text, header, self.ops, *passed)

    def _extents(self) -> list[Size]:
        """No index is more than twice the largest of these."""
        extents = [buffer.extent for buffer in self.names]
        extents.append(self.order.count(self.order.sizes))
        # Some outgrow every tensor before they are divided, or are numbers and no positions.
        reaches = {index.reach for index in self.order.indices}
        for reach in sorted(reaches, key=lambda each: (-sizes.hint(each), sizes.text(each))):
            if not all(each.is_nonnegative for each in unknowns_in(reach)):
                extents += [reach, sizes.tidy(-reach)]
            elif not any(sizes.at_most(reach, 2 * each) for each in extents):
                extents.append(reach)
        return extents

    def _heading(self) -> list[str]:
        summary = f"Generated by warpfit from: {', '.join(self.ops)}."
        lines = textwrap.wrap(summary, _WIDTH, initial_indent="// ", subsequent_indent="// ")
        for buffer, name in self.names.items():
            layout = "" if buffer.is_contiguous else f" with strides {_listed(buffer.strides)}"
            lines.append(f"//   {name} is {_listed(buffer.shape)}{layout}")
        return lines

    def _declaration(self, lengths: Sequence[Unknown], varying: Sequence[Size]) -> list[str]:
        rows = []
        for buffer, name in self.names.items():
            extent = buffer.extent
            size = f"count{varying.index(extent)}" if extent in varying else f"{extent} "
            is_integer = name.startswith("in") and not buffer.dtype.is_floating_point
            values = f" values(0, {1 if buffer is CHECKS else 2})" if is_integer else ""
            rows.append(
                (name.rstrip("0123456789"), f"{name}[{size}...]: {C_TYPES[buffer.dtype]}{values}")
            )
        rows += [("scalar", f"{each.name}: i64") for each in lengths]
        rows += [("option", "WIDE = 0")] * bool(varying)
        declared = {buffer.extent for buffer in self.names}
        rows += [
            ("require", f"count{place} == {sizes.text(extent)}")
            for place, extent in enumerate(varying)
            if extent in declared
        ]
        return [f"#pragma warpfit {keyword:7} {text}" for keyword, text in rows + self._rows]

    def _functions(self, lengths: Sequence[Unknown], stages: int) -> list[str]:
        parameters = [
            f"{'const ' * name.startswith('in')}{C_TYPES[buffer.dtype]}* {name}"
            for buffer, name in self.names.items()
        ]
        parameters += [f"i32* {name}" for name in self.workspaces]
        parameters += [f"Index {each.name}" for each in lengths] + self.own_parameters
        if stages == 1:
            return [
                *_wrapped(f"__global__ void {self.name}(", parameters, ") {"),
                *self.code.lines,
                "}",
            ]
        lines = ["template <int STAGE>", *_wrapped("__forceinline__ void run(", parameters, ") {")]
        lines += [*self.code.lines, "}"]
        names = [parameter.split()[-1] for parameter in parameters]
        for stage in range(stages):
            lines += ["", *_wrapped(f"__global__ void {self.name}_{stage}(", parameters, ") {")]
            lines += [*_wrapped(f"  run<{stage}>(", names, ");"), "}"]
        return lines


def _listed(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(sizes.text, shape))}]"


def _wrapped(opening: str, items: Sequence[str], closing: str) -> list[str]:
    unbreakable = ", ".join(item.replace(" ", "\0") for item in items) + closing.replace(" ", "\0")
    lines = textwrap.wrap(
        opening + unbreakable, _WIDTH, subsequent_indent=" " * 6, break_long_words=False
    )
    return [line.replace("\0", " ") for line in lines]
