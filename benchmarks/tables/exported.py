"""Shows exported models beside their peers."""

from benchmarks.rows import Row, of
from benchmarks.tables.cells import Table, Tables

_STACKS = {"warpfit": "generate()", "compile": "torch.compile"}
_STACKS |= {"reduce-overhead": "With reduce-overhead", "aotinductor": "AOTInductor"}
_STACKS |= {"exported": "From C++"}


def _times(rows: list[Row]) -> Table:
    cases: dict[str, dict[str, float]] = {}
    for row in of("exported", rows):
        cases.setdefault(row["case"], {})[row["stack"]] = row["ms"]
    return ["Work", *_STACKS.values()], [
        [case, *(times.get(stack, "-") for stack in _STACKS)] for case, times in cases.items()
    ]


def _starts(rows: list[Row]) -> Table:
    return ["Model", "CUDA's start, s", "The rest, s", "Compiles", "Beside the weights, MB"], [
        [row[key] for key in ("model", "driver_s", "first_s", "compiles", "mb")]
        for row in of("exported start", rows)
    ]


TABLES: Tables = {"exported models": _times, "exported starts": _starts}
