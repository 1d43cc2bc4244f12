"""Turns saved rows into Markdown tables."""

import re
from pathlib import Path

from benchmarks.rows import Row, of
from benchmarks.tables import decoding, deployment, fusion, hybrid, ops, packing, targets, training
from benchmarks.tables.cells import Table, Tables

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"

_NO_ROWS = "*Not measured.*\n"
_MACHINE = {"file": "Run", "source": "Source", "gpu": "GPU", "cuda": "CUDA", "torch": "PyTorch"}
_MACHINE |= {"transformers": "Transformers", "triton": "Triton", "liger-kernel": "Liger"}
_MACHINE |= {"fla-core": "fla"}


def _machine(rows: list[Row]) -> Table:
    machines = {(row["file"], row["gpu"]): row for row in of("machine", rows)}.values()
    names = [name for name in _MACHINE if any(row.get(name) for row in machines)]
    lines = {tuple(row.get(name) or "-" for name in names) for row in machines}
    return [_MACHINE[name] for name in names], [*sorted(lines)]


def _failures(rows: list[Row]) -> Table:
    return ["Run", "Job", "Cause"], [
        [row["file"], row["job"], row["cause"]] for row in of("failure", rows)
    ]


_TABLES: Tables = {"machine": _machine}
for _topic in (ops, training, decoding, deployment, hybrid, packing, fusion, targets):
    _TABLES |= _topic.TABLES
_TABLES["failures"] = _failures


def markdown(name: str, rows: list[Row]) -> str:
    header, body = _TABLES[name](rows)
    lines = [header, ["---"] * len(header), *body] if body else []
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def refreshed(page: str, rows: list[Row]) -> str:
    """The page with the table after each `<!-- table: NAME -->` made anew."""
    return re.sub(
        rf"(<!-- table: (.+) -->\n)(\|.*\n|{re.escape(_NO_ROWS)})*",
        lambda found: found[1] + (markdown(found[2], rows) or _NO_ROWS),
        page,
    )


def show(rows: list[Row]) -> None:
    for name in _TABLES:
        if table := markdown(name, rows):
            print(f"\n{name.capitalize()}\n\n{table}", end="")
