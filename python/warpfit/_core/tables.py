"""Prints the tables of every report and command in one style."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """Holds cells as plain text. A column whose heading starts with ">" holds numbers."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""


def show(
    *parts: Table | str,
    colours: Mapping[str, str] | None = None,
    stderr: bool = False,
    width: int = 120,
) -> None:
    """Prints tables and lines. `colours` go by a cell's text, and `width` is for a file or pipe."""
    from rich import box, console, table, text

    out = console.Console(highlight=False, stderr=stderr)
    if not out.is_terminal:
        out.width = max(out.width, width)
    # All is given as Text, or rich would read brackets in a name as markup.
    for part in parts:
        if isinstance(part, str):
            out.print(text.Text(part), soft_wrap=True)
            continue
        drawn = table.Table(box=box.SIMPLE_HEAD)
        for heading in part.columns:
            if heading.startswith(">"):
                drawn.add_column(heading[1:], justify="right", no_wrap=True)
            else:
                drawn.add_column(heading, overflow="fold")
        for row in part.rows:
            drawn.add_row(*(text.Text(cell, (colours or {}).get(cell, "")) for cell in row))
        if part.title:
            out.print(text.Text(part.title, "bold"))
        out.print(drawn)
