"""Padded and packed batches."""

from benchmarks.rows import Row, of
from benchmarks.tables.cells import STACKS, Table, Tables, flex_mark


def _rates(rows: list[Row]) -> Table:
    latest = {(row["stack"], row["batches"]): row for row in of("packing", rows)}
    return ["Run by", "Batches", "Real tokens a second", "Peak GiB"], [
        [STACKS[stack] + flex_mark(row), batches, row["tokens_per_s"], row["peak_gib"]]
        for (stack, batches), row in latest.items()
    ]


def _fill(rows: list[Row]) -> Table:
    return ["Samples", "Rows", "Filled"], [
        [row["samples"], row["rows"], f"{row['filled']:.1%}"] for row in of("packing fill", rows)
    ]


TABLES: Tables = {"packing": _rates, "fill": _fill}
