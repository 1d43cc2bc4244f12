"""What warpfit has done in this process."""

from collections.abc import Iterator

from warpfit._core import ledger, runtime, switch


def stats() -> dict[str, float]:
    """Counts since the process began.

    `launches`, `compiles`, `tunes`, `disk_hits` and `graph_replays` are the runtime's, with
    `compile_seconds` and `tune_seconds`. `fallbacks` counts calls that were left to PyTorch.
    """
    fallbacks = sum(entry.calls for entry in ledger.entries() if not entry.replaced)
    return {**runtime.counters(), "fallbacks": fallbacks}


def report() -> None:
    """Prints what was replaced, what was left as stock and why, and the counts of `stats()`."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        Column("Part", overflow="fold"),
        "Runs as",
        Column("With, or because", overflow="fold"),
        Column("Calls", justify="right"),
        box=box.SIMPLE_HEAD,
    )
    for entry in _by_part():
        runs_as = Text("warpfit", "green") if entry.replaced else Text("stock", "yellow")
        # Text, or rich would read brackets in a name as markup.
        table.add_row(Text(entry.subject), runs_as, Text(entry.detail), f"{entry.calls:,}")

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    if table.rows:
        console.print(table)
    elif switch.is_off_by_environment():
        console.print("No module has been replaced, because WARPFIT_DISABLE is set.")
    else:
        console.print("No module has been replaced or passed over.")
    summary = (
        "{launches:,} launches, {graph_replays:,} graph replays, {fallbacks:,} fallbacks; "
        "{compiles:,} compiles, {tunes:,} tunes ({tune_seconds:.1f} s), {disk_hits:,} disk hits"
    )
    console.print(summary.format(**stats()))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _by_part() -> Iterator[ledger.Entry]:
    """What was replaced comes first, and a part's rows stand together."""
    groups: dict[tuple[bool, str], list[ledger.Entry]] = {}
    for entry in sorted(ledger.entries(), key=lambda entry: not entry.replaced):
        groups.setdefault((entry.replaced, entry.subject), []).append(entry)
    for group in groups.values():
        yield from group
