"""Other projects' kernels, as nvcc builds them and as warpfit tunes them."""

from benchmarks.rows import Row, of
from benchmarks.tables.cells import Table, Tables
from benchmarks.tables.tensor_cores import gain


def _kernels(rows: list[Row]) -> Table:
    return ["Kernel", "Sizes", "nvcc, us", "warpfit, us", "Over nvcc", "Winner"], [
        [
            *(row["case"], " x ".join(map(str, row["shape"])), *row["us"].values()),
            *(f"{gain(row):.2f}x", row["winner"]),
        ]
        for row in of("outside kernel", rows)
    ]


TABLES: Tables = {"outside kernels": _kernels}
