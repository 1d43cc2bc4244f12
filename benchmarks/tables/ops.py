"""Single ops, on the GPU and on the host."""

import operator
import statistics
from collections import defaultdict

from benchmarks.rows import Row, of
from benchmarks.tables.cells import STACKS, Table, Tables, pair


def _ops(rows: list[Row]) -> Table:
    return ["Op", "Shape", "Copy", *STACKS.values(), "Over the copy"], [
        [
            f"`{row['op']}`",
            row["shape"],
            *(pair(row["us"].get(stack)) for stack in ("copy", *STACKS)),
            pair(map(operator.truediv, row["us"]["warpfit"], row["us"]["copy"]), 2),
        ]
        for row in of("ops", rows)
    ]


def _step_ops(rows: list[Row]) -> Table:
    return ["Op", "Shape", "Run by", "Microseconds", "Over the copy"], [
        [
            f"`{row['op']}`",
            row["shape"],
            STACKS.get(by, by),
            f"{us:.0f}",
            f"{us / row['us']['copy']:.2f}",
        ]
        for row in of("step ops", rows)
        for by, us in row["us"].items()
    ]


def _host(rows: list[Row]) -> Table:
    subjects = {
        "c++ call": "One call from C++",
        "python call": "One call from Python",
        "region": "100 ops from C++",
    }
    times = defaultdict(list)
    for part, subject in subjects.items():
        for row in of(part, rows):
            for way, us in row["us"].items():
                times[subject, way].append(us)
    return ["Work", "Through", "Microseconds"], [
        [*work, f"{statistics.median(each):.2f}"] for work, each in times.items()
    ]


def _first_calls(rows: list[Row]) -> Table:
    return ["Template", "Cache", "Compiles", "Milliseconds"], [
        [f"`{row['template']}`", row["cache"], row["compiles"], f"{row['ms']:.1f}"]
        for row in of("first call", rows)
    ]


TABLES: Tables = {"ops": _ops, "step ops": _step_ops, "host": _host, "first calls": _first_calls}
