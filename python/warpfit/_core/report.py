"""Says what warpfit has done in this process."""

from warpfit._core import ledger, runtime, switch, tables


def stats() -> dict[str, float]:
    """Returns the counts since the process began.

    `launches`, `compiles`, `tunes`, `disk_hits` and `graph_replays` are the runtime's, with
    `compile_seconds` and `tune_seconds`. `fallbacks` counts calls that were left to PyTorch.
    """
    fallbacks = sum(entry.calls for entry in ledger.entries() if not entry.replaced)
    return {**runtime.counters(), "fallbacks": fallbacks}


def report() -> None:
    """Prints what was replaced, what was left as stock and why, and the counts of `stats()`."""
    # What was replaced comes first, and a part's rows stand together.
    parts: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for entry in sorted(ledger.entries(), key=lambda entry: not entry.replaced):
        part = entry.subject, "warpfit" if entry.replaced else "stock"
        parts.setdefault(part, []).append((entry.detail, f"{entry.calls:,}"))
    if rows := [part + rest for part, details in parts.items() for rest in details]:
        table = tables.Table(["Part", "Runs as", "Kernels, or the reason", ">Calls"], rows)
        tables.show(table, colours={"warpfit": "green", "stock": "yellow"})
    elif switch.is_off_by_environment():
        tables.show("No module has been replaced, because WARPFIT_DISABLE is set.")
    else:
        tables.show("No module has been replaced or passed over.")
    summary = (
        "{launches:,} launches, {graph_replays:,} graph replays, {fallbacks:,} fallbacks; "
        "{compiles:,} compiles, {tunes:,} tunes ({tune_seconds:.1f} s), {disk_hits:,} disk hits"
    )
    tables.show(summary.format(**stats()))


def counted(count: int, noun: str) -> str:
    """Returns "1 case" or "2 cases"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
