"""Turns saved rows into Markdown tables."""

import re
from pathlib import Path

from benchmarks.rows import Row, at_their_best, figures, of
from benchmarks.tables import (
    adapters,
    decoding,
    deployment,
    experts,
    exported,
    fusion,
    generation,
    headline,
    hybrid,
    ops,
    outside,
    packing,
    page,
    targets,
    tensor_cores,
    training,
)
from benchmarks.tables.cells import Table, Tables

SUMMARY = Path(__file__).parents[2] / "docs" / "benchmarks.md"

_HEADLINE = re.compile(r"(?<=<!-- table: headline -->\n)(\|.*\n)*")
_ORIGIN = {"commit": "Commit", "gpu": "GPU", "cuda": "CUDA", "torch": "PyTorch"}
_ORIGIN |= {"transformers": "Transformers", "triton": "Triton", "liger-kernel": "Liger"}
_ORIGIN |= {"fla-core": "fla"}


def _origins(rows: list[Row]) -> Table:
    """Gives a line to each origin of each run, and names its cases if the run has several."""
    runs: dict[str, dict[tuple[str, ...], set[str]]] = {}
    for row in figures(rows):
        origin = tuple(row["origin"].get(name) or "-" for name in _ORIGIN)
        subject = row.get("model") or row.get("case") or row.get("op") or row["part"]
        runs.setdefault(row["file"], {}).setdefault(origin, set()).add(subject)
    return ["Run", *_ORIGIN.values()], [
        [f"{run}: {', '.join(sorted(subjects))}" if len(origins) > 1 else run, *origin]
        for run, origins in sorted(runs.items())
        for origin, subjects in origins.items()
    ]


def _failures(rows: list[Row]) -> Table:
    return ["Run", "Job", "Cause"], [
        [row["file"], row["job"], row["cause"]] for row in of("failure", rows)
    ]


_TABLES: Tables = {"origins": _origins}
_TOPICS = ops, training, adapters, tensor_cores, decoding, deployment, hybrid, packing, fusion
for _topic in (*_TOPICS, experts, generation, outside, exported, headline, targets):
    _TABLES |= _topic.TABLES
_TABLES["failures"] = _failures


def markdown(name: str, rows: list[Row]) -> str:
    header, body = _TABLES[name](at_their_best(rows))
    lines = [header, ["---"] * len(header), *body] if body else []
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def pages(rows: list[Row]) -> dict[Path, str]:
    """Returns the new texts of the summary, of which only the table changes, and of the page."""

    def table(name: str) -> str:
        return markdown(name, rows) or "*Not measured.*\n"

    summary = _HEADLINE.sub(lambda _: table("headline"), SUMMARY.read_text())
    return {SUMMARY: summary, page.FILE: page.text(table)}


def show(rows: list[Row]) -> None:
    for name in _TABLES:
        if table := markdown(name, rows):
            print(f"\n{name.capitalize()}\n\n{table}", end="")
