"""Stretches the lines of a few short runs over whole ranges of batch sizes and lengths."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from warpfit._ops.decoding import ROOM
from warpfit._ops.matvec import MOST_ROWS, SAMPLES
from warpfit._tools.prewarm.experts import along_tokens, are_experts
from warpfit._tools.prewarm.listener import Line, is_run_time

# The last piece can have any size, however long the sequence is.
_RUN_IN_PIECES = frozenset(("cross_entropy", "_band_softmax", "_band_softmax_backward"))
_OF_FEW_ROWS = frozenset(("matvec", "_matvec_4bit", "_experts_up", "_experts_down"))
_SHORT = 32


class Shape(NamedTuple):
    """Holds the sizes of a model's input."""

    batch: int
    tokens: int


def stretched(run: Callable[[Shape], set[Line]], least: Shape, most: Shape) -> set[Line]:
    """Returns lines that cover every shape from `least` to `most`.

    Doubling the batch, and then the length, shows which power of each a dimension follows.
    """
    base = Shape(min(least.batch, 2), _SHORT)
    first = _by_kind(heard := run(base))
    wider = run(base._replace(batch=2 * base.batch)) if most.batch > base.batch else set()
    others = _by_kind(wider), _by_kind(run(base._replace(tokens=2 * base.tokens)))

    def scaled(pick: Callable[[list[int]], int], kind: Line, name: str, to: Shape) -> float:
        if kind not in first:  # Only a larger run calls it, so nothing shows how it grows.
            seen = [size for other in others if kind in other for size in other[kind][name]]
            return pick(seen) * math.prod(to) / math.prod(base) if pick is max else 1
        size = float(origin := pick(first[kind][name]))
        for other, start, end in zip(others, base, to, strict=True):
            if kind in other and origin > 0:
                size *= (end / start) ** round(math.log2(pick(other[kind][name]) / origin))
        return size

    lines = set(along_tokens(heard, least.batch, math.prod(most)))
    for kind in set(first).union(*others):
        values = dict(kind.values)
        for name in _run_time_dimensions(kind):
            low = 1 if kind.template in _RUN_IN_PIECES else int(scaled(min, kind, name, least))
            high = max(math.ceil(scaled(max, kind, name, most)), low, 1)
            if kind.template in _OF_FEW_ROWS and name == "batch":
                low, high = min(low, MOST_ROWS), min(high, MOST_ROWS)
            if (kind.template, name) == ("attend", "capacity"):  # A window may make it any less.
                low, high = 1, high + high // 8 + 2 * ROOM
            values[name] = f"[{max(low, 1)}, {high}]"
        lines.add(Line(kind.template, tuple(values.items())))
    return lines


def of_many_rows(heard: Iterable[Line], most: int) -> set[Line]:
    """Returns the lines that a step has only past `MOST_ROWS`, for batches up to `most`."""

    def within(line: Line, low: int, high: int, **others: int) -> Line:
        sizes = {name: str(size) for name, size in others.items()}
        batch = {"batch": f"[{low}, {min(high, most)}]"}
        return Line(line.template, tuple((dict(line.values) | batch | sizes).items()))

    lines, starts = set(), [size + 1 for size in (MOST_ROWS, *SAMPLES)]
    for line in heard:
        if line.template == "_prologue":
            lines.add(within(line, starts[0], SAMPLES[-1]))
        elif line.template == "_skinny_gemm":
            ranges = zip(starts, SAMPLES, strict=False)
            lines |= {within(line, low, high, SAMPLES=high) for low, high in ranges if low <= most}
    return lines


def rows_of_gemm(line: Line) -> str | None:
    """Returns the dimension that counts tokens, if the line is of one of Hopper's GEMMs."""
    if not line.template.startswith("_gemm"):
        return None
    return "tokens" if "tokens" in dict(line.values) else "rows"


def _run_time_dimensions(line: Line) -> list[str]:
    if (rows := rows_of_gemm(line)) is not None:  # Each width is a variant, so it takes no range.
        return [rows]
    return [name for name, _ in line.values if is_run_time(name)]


def _by_kind(lines: Iterable[Line]) -> dict[Line, dict[str, list[int]]]:
    """Lines that differ only in their run-time sizes, with those sizes."""
    kinds: dict[Line, dict[str, list[int]]] = {}
    for line in itertools.filterfalse(are_experts, lines):
        dimensions = _run_time_dimensions(line)
        blank = tuple((name, "" if name in dimensions else value) for name, value in line.values)
        sizes = kinds.setdefault(Line(line.template, blank), defaultdict(list))
        for name in dimensions:
            sizes[name].append(int(dict(line.values)[name]))
    return kinds
