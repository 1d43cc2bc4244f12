"""Decoding."""

from benchmarks.rows import Row, of
from benchmarks.tables.cells import STACKS, Table, Tables, by_stack, speedup

PEERS = ("stock", "compile")

_STACKS = (*PEERS, "warpfit")


def _tokens(rows: list[Row]) -> Table:
    limits = {row["origin"]["gpu"]: row["gb_per_s"] for row in of("bandwidth", rows)}

    def share(row: Row) -> str:
        limit = limits.get(row["origin"]["gpu"])
        return f"{row['gb_per_s'] / limit:.0%} of {limit}" if limit else "-"

    names = [STACKS[stack] for stack in _STACKS]
    return ["Model", "Batch", *names, "Over the best peer", "Of the bandwidth, GB/s"], [
        [
            *case,
            *(f"{group[stack]['ms']:.2f}" if stack in group else "-" for stack in _STACKS),
            speedup(group, "ms", PEERS),
            share(group["warpfit"]),
        ]
        for case, group in by_stack(of("decode", rows), "model", "batch").items()
    ]


def _accuracy(rows: list[Row]) -> Table:
    return ["Model", "Stock", "warpfit"], [
        [row["model"], *(f"{row['error'][stack]:.4f}" for stack in ("stock", "warpfit"))]
        for row in of("decode accuracy", rows)
    ]


TABLES: Tables = {
    "tokens": _tokens,
    "logits": _accuracy,
}
