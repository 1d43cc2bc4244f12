"""Stretches the lines of the experts' kernels, whose several sizes all follow the tokens."""

import json
from collections.abc import Collection, Iterator

from warpfit._ops.grouped import rows_for
from warpfit._tools.prewarm.listener import Line, is_run_time

_SORT = "_sort_by_expert"


def are_experts(line: Line) -> bool:
    """Tells whether the line's kernel works on rows that are sorted by expert."""
    return line.template.startswith((_SORT, "_grouped_", "_gate", "_combine"))


def along_tokens(heard: Collection[Line], least: int, most: int) -> Iterator[Line]:
    """Yields the experts' lines for each doubling of the tokens.

    A range for each size on its own would also cover all their combinations, which no call has.
    """
    for sort in (line for line in heard if line.template == _SORT):
        told = {name: json.loads(value) for name, value in sort.values}
        form = told["K"], told["BOUNDS"] - 1
        own = _sizes(told["count"], *form)
        for line in filter(are_experts, heard):
            sizes = {name: int(value) for name, value in line.values if is_run_time(name)}
            if not set(sizes.values()) <= set(own):  # It belongs to another call's sort.
                continue
            for doublings in range(((most - 1) // least).bit_length() or 1):
                ends = least << doublings, min(2 * least << doublings, most)
                ranges = list(zip(*(_sizes(each, *form) for each in ends), strict=True))
                spans = {name: json.dumps(ranges[own.index(x)]) for name, x in sizes.items()}
                yield Line(line.template, tuple((dict(line.values) | spans).items()))


def _sizes(tokens: int, each: int, experts: int) -> tuple[int, int, int]:
    return tokens, tokens * each, rows_for(tokens * each, experts)
