"""Steps with adapters, and the expansion of 4-bit weights."""

from benchmarks.rows import Row, of
from benchmarks.tables.cells import (
    GRAPHED_PEER,
    PEERS,
    STACKS,
    Table,
    Tables,
    by_stack,
    cells_of,
    speedup,
)

_UNSLOTH = {"unsloth": "Unsloth", "unsloth-offloaded": "Unsloth, offloaded"}
_COLUMNS = PEERS | GRAPHED_PEER | _UNSLOTH | STACKS


def peers_beside(ours: Row) -> list[str]:
    """Lists the peers that had the same checkpointing."""
    return [stack for stack in ours["peers"] if stack != "unsloth-offloaded"]


def _steps(rows: list[Row]) -> Table:
    return ["Job", *_COLUMNS.values(), "Over the best peer"], [
        [
            case,
            *cells_of(group, lambda row: f"{row['ms']:.0f} ({row['peak_gib']:.1f})", _COLUMNS),
            speedup(group, "ms", peers_beside(group["warpfit"])),
        ]
        for (case,), group in by_stack(of("adapter step", rows), "case").items()
    ]


def _routes(rows: list[Row]) -> Table:
    columns = {"libraries": "On the libraries", "warpfit": "On the templates"}
    return ["Job", *columns.values(), "Gain"], [
        [case, *cells_of(group, "{0[ms]:.0f}".format, columns), speedup(group, "ms", ["libraries"])]
        for (case,), group in by_stack(of("adapter route", rows), "case").items()
    ]


def _expansion(rows: list[Row]) -> Table:
    return ["Weight", "Copy", "bitsandbytes", "warpfit"], [
        [row["shape"], *(f"{us:.1f}" for us in row["us"].values())] for row in of("expansion", rows)
    ]


TABLES: Tables = {"adapter steps": _steps, "adapter routes": _routes, "expansion": _expansion}
