"""Mixtures of experts."""

from collections.abc import Callable, Iterable

from benchmarks.rows import Row, of
from benchmarks.tables import decoding
from benchmarks.tables.cells import PEERS, STACKS, Table, Tables, by_stack, cells_of, gain

_COLUMNS = {"eager-experts": "Eager experts"} | PEERS | {"unsloth": "Unsloth"} | STACKS


def at_their_best(rows: Iterable[Row], *names: str) -> dict[tuple[object, ...], dict[str, Row]]:
    """Groups rows as `by_stack` does, and keeps each stack's fastest setting."""
    latest = {tuple(row[name] for name in (*names, "stack", "setting")): row for row in rows}
    peers = sorted((x for x in latest.values() if x["stack"] != "warpfit"), key=lambda x: -x["ms"])
    return by_stack([*(x for x in latest.values() if x["stack"] == "warpfit"), *peers], *names)


def best_peer(group: dict[str, Row], needed: Iterable[str]) -> Row | None:
    """Returns the fastest of all that ran, unless one that is needed did not."""
    if any(stack not in group for stack in needed):
        return None
    return min((row for stack, row in group.items() if stack != "warpfit"), key=lambda x: x["ms"])


def share(ours: Row) -> float:
    """Returns the share of the bandwidth that a token's bytes take up."""
    return float(ours["mb"] / ours["ms"] / ours["limit_gb_per_s"])


def _cells(
    group: dict[str, Row], text: Callable[[Row], str], stacks: Iterable[str], needed: Iterable[str]
) -> list[str]:
    peer = best_peer(group, needed)
    return [
        *cells_of(group, lambda row: ", ".join(filter(None, [text(row), row["setting"]])), stacks),
        f"{gain(group['warpfit'], 'ms', [peer]):.2f}x" if peer else "-",
    ]


def _training(rows: Iterable[Row], text: Callable[[Row], str]) -> Table:
    groups = at_their_best(rows, "case", "layers", "routing")
    return ["Job", "Layers", "Routing", "Skew", *_COLUMNS.values(), "Over the best peer"], [
        [*case, f"{group['warpfit']['skew']:.1f}", *_cells(group, text, _COLUMNS, PEERS)]
        for case, group in groups.items()
    ]


def _blocks(rows: list[Row]) -> Table:
    blocks = (row for row in of("expert step", rows) if "gflop" in row)
    return _training(blocks, lambda row: f"{row['ms']:.2f} ({row['gflop'] / row['ms']:.0f})")


def _steps(rows: list[Row]) -> Table:
    steps = (row for row in of("expert step", rows) if "losses" in row)
    return _training(steps, lambda row: f"{row['ms']:.0f} ({row['peak_gib']:.1f})")


def _tokens(rows: list[Row]) -> Table:
    columns = {stack: name for stack, name in _COLUMNS.items() if stack != "liger"}
    last = ["Over the best peer", "Experts read", "GB", "Of the bandwidth, GB/s"]
    return ["Model", "Batch", *columns.values(), *last], [
        [
            *case,
            *_cells(group, "{0[ms]:.2f}".format, columns, decoding.PEERS),
            f"{group['warpfit']['experts_read']:.1f}",
            f"{group['warpfit']['mb'] / 1e3:.1f}",
            f"{share(group['warpfit']):.0%} of {group['warpfit']['limit_gb_per_s']}",
        ]
        for case, group in at_their_best(of("expert decode", rows), "model", "batch").items()
    ]


TABLES: Tables = {"expert blocks": _blocks, "expert steps": _steps, "expert tokens": _tokens}
