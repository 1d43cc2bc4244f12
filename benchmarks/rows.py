"""What is measured is saved as JSON Lines, with one file for a run.

Each row has its `origin`: the commit, the card and the libraries' versions. So a figure stays true
when the source changes, and one case can be measured again without the rest.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

PUBLISHED = Path(__file__).with_name("results")

# Rows that agree in these are one case: the same work, done by stacks that are to be compared.
_CASE = ("file", "part", "model", "tokens", "batch", "batches", "case", "op", "shape")
_TRIED_IN_SEVERAL_WAYS = ("step", "packed step", "packing", "exported")
_BOOKKEEPING = ("end", "failure")


def read(path: Path) -> list[Row]:
    """Reads a run's file, or a folder of them."""
    files = sorted(path.glob("*.jsonl"), key=lambda file: file.stem) if path.is_dir() else [path]
    return [
        json.loads(line) | {"file": file.stem}
        for file in files
        for line in file.read_text().splitlines()
    ]


def of(part: str, rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["part"] == part]


def figures(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["part"] not in _BOOKKEEPING]


def current(rows: list[Row]) -> list[Row]:
    """Keeps each case's rows of its latest origin, so that no ratio mixes two origins."""
    latest = {_case(row): row["origin"] for row in rows}
    return [row for row in rows if row["origin"] == latest[_case(row)]]


def at_their_best(rows: list[Row]) -> list[Row]:
    """Keeps each stack's rows with the attention that suits it best."""
    tried: dict[str, dict[str, Row]] = {}
    for row in rows:
        if row["part"] in _TRIED_IN_SEVERAL_WAYS:
            stack = repr([_case(row), *map(row.get, ("origin", "stack", "cache"))])
            tried.setdefault(stack, {})[row.get("attention", "sdpa")] = row
    best: dict[int, Row] = {}
    for ways in (each.values() for each in tried.values()):
        row = min(ways, key=lambda row: row.get("ms") or -row["tokens_per_s"])
        # Flex attention must compile first, which whoever wants a quick start would avoid.
        first = {x: min(way[x] for way in ways) for x in row.keys() & {"first_step_s"}}
        best[id(row)] = row | first
    kept = (row for row in rows if row["part"] not in _TRIED_IN_SEVERAL_WAYS or id(row) in best)
    return [best.get(id(row), row) for row in kept]


def publish(measured: list[Row], folder: Path = PUBLISHED) -> None:
    """Puts the measured cases in the place of the folder's, and leaves its other cases alone."""
    new = figures(measured)
    merged = current([row for row in read(folder) if row not in new] + new)
    for name in {row["file"] for row in new}:
        kept = (row for row in merged if row["file"] == name)
        saved = ({key: value for key, value in row.items() if key != "file"} for row in kept)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in saved))


def _case(row: Row) -> str:
    # A card's bandwidth is the yardstick of every model that was timed on that card.
    card = row["origin"]["gpu"] if row["part"] == "bandwidth" else None
    return repr([card, *map(row.get, _CASE)])
