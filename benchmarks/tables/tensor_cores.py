"""Hopper's templates beside the libraries."""

from benchmarks.rows import Row, of
from benchmarks.tables.cells import Table, Tables


def gain(row: Row) -> float:
    """Over the row's one library."""
    theirs, ours = row["us"].values()
    return float(theirs / ours)


def _kernels(rows: list[Row]) -> Table:
    return ["Work", "Library", "Its time", "warpfit", "Over the library"], [
        [
            row["case"],
            next(iter(row["us"])),
            *(f"{us:.0f} ({1e3 * row['gflop'] / us:.0f})" for us in row["us"].values()),
            f"{gain(row):.2f}x",
        ]
        for row in of("tensor cores", rows)
    ]


TABLES: Tables = {"tensor cores": _kernels}
