"""Generated kernels."""

from functools import partial

from benchmarks.rows import Row, of
from benchmarks.tables.cells import Table, Tables, by_stack, speedup

PEERS = ("compile", "reduce-overhead")

_STACKS = {"stock": "Stock", "compile": "torch.compile", "reduce-overhead": "With reduce-overhead"}
_STACKS |= {"warpfit": "warpfit", "optimised": "Without Dynamo"}


def _times(part: str, rows: list[Row]) -> Table:
    def cells(group: dict[str, Row], figure: str, *stacks: str) -> list[object]:
        return [group[stack][figure] if stack in group else "-" for stack in stacks]

    ending = ["Over the best torch.compile", "Its first call, s", "Ours, s"]
    ending += ["Stock's error", "Ours"]
    return ["Program", *_STACKS.values(), *ending], [
        [
            case,
            *cells(group, "us", *_STACKS),
            speedup(group, "us", PEERS),
            *cells(group, "first_call_s", "compile", "warpfit"),
            *cells(group, "error", "stock", "warpfit"),
        ]
        for (case,), group in by_stack(of(part, rows), "case").items()
    ]


def _dynamo(rows: list[Row]) -> Table:
    ours = (row for row in of("fusion examples", rows) if "dynamo_us" in row)
    return ["Program", "Microseconds"], [[row["case"], row["dynamo_us"]] for row in ours]


TABLES: Tables = {
    part: partial(_times, part) for part in ("fusion examples", "fusion models", "fusion programs")
} | {"dynamo alone": _dynamo}
