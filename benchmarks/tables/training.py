"""Training steps."""

from collections.abc import Callable
from functools import partial

from benchmarks.rows import Row, of
from benchmarks.tables.cells import (
    GRAPHED_PEER,
    PEERS,
    STACKS,
    Table,
    Tables,
    by_stack,
    cells_of,
    flex_mark,
    pair,
    speedup,
)

_SHORT = 512
_COLUMNS = PEERS | GRAPHED_PEER | STACKS


def peers_at(tokens: int) -> list[str]:
    """Lists the peers of a step. A short one waits for the host, so CUDA Graphs are among them."""
    return [*PEERS, *GRAPHED_PEER] if tokens <= _SHORT else [*PEERS]


def _step_table(
    rows: list[Row], text: Callable[[Row], str], part: str = "step"
) -> list[tuple[list[object], dict[str, Row]]]:
    cold = [row for row in of(part, rows) if (row["stack"], row["cache"]) != ("warpfit", "warm")]
    return [
        (
            [
                f"{model}{', checkpointed' * group['warpfit']['checkpointing']}",
                tokens,
                *cells_of(group, text, _COLUMNS),
            ],
            group,
        )
        for (model, tokens), group in by_stack(cold, "model", "tokens").items()
    ]


def _steps(part: str, rows: list[Row]) -> Table:
    table = _step_table(
        rows, lambda row: f"{row['ms']:.0f} ({row['peak_gib']:.1f}){flex_mark(row)}", part
    )
    return [
        "Model",
        "Tokens",
        *_COLUMNS.values(),
        "Its GPU time",
        "Over stock",
        "Over the best peer",
    ], [
        [
            *cells,
            f"{busy:.0f}" if (busy := group["warpfit"].get("gpu_ms")) else "-",
            speedup(group, "ms", ["stock"]),
            speedup(group, "ms", peers_at(group["warpfit"]["tokens"])),
        ]
        for cells, group in table
    ]


def _figures(text: Callable[[Row], str]) -> Callable[[list[Row]], Table]:
    return lambda rows: (
        ["Model", "Tokens", *_COLUMNS.values()],
        [cells for cells, _ in _step_table(rows, text)],
    )


def _first_steps(rows: list[Row]) -> Table:
    steps = of("step", rows)
    stock = {
        (row["model"], row["tokens"]): row["first_step_s"]
        for row in steps
        if row["stack"] == "stock"
    }
    return ["Model", "Tokens", "Cache", "Stock", "warpfit"], [
        [
            row["model"],
            row["tokens"],
            row["cache"],
            stock.get((row["model"], row["tokens"]), "-"),
            row["first_step_s"],
        ]
        for row in steps
        if row["stack"] == "warpfit"
    ]


def _packed_steps(rows: list[Row]) -> Table:
    def text(row: Row) -> str:
        return f"{row['ms']:.0f}{flex_mark(row)}"

    return ["Model", *STACKS.values(), "Over the best peer"], [
        [model, *cells_of(group, text), speedup(group, "ms")]
        for (model,), group in by_stack(of("packed step", rows), "model").items()
    ]


def _varying(rows: list[Row]) -> Table:
    spans = {"seconds": "All 200 steps", "last_half_seconds": "The last 100"}
    return ["Steps", *STACKS.values(), "Over the best peer"], [
        [label, *cells_of(group, f"{{0[{figure}]}}".format), speedup(group, figure)]
        for group in by_stack(of("varying", rows), "model").values()
        for figure, label in spans.items()
    ]


TABLES: Tables = {
    "steps": partial(_steps, "step"),
    "checkpointed steps": partial(_steps, "checkpointed step"),
    "packed steps": _packed_steps,
    "losses": _figures(lambda row: pair(row["losses"], 3)),
    "energy": _figures(lambda row: f"{row['mj_per_token']:.1f}"),
    "first steps": _first_steps,
    "varying": _varying,
}
