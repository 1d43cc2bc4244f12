"""What the tables share."""

from collections.abc import Callable, Collection, Iterable, Sequence

from benchmarks.rows import Row

PEERS = {"stock": "Stock", "liger": "Liger", "compile": "torch.compile"}
STACKS = PEERS | {"warpfit": "warpfit"}
GRAPHED_PEER = {"reduce-overhead": "With reduce-overhead"}

Table = tuple[Sequence[str], list[Sequence[object]]]
Tables = dict[str, Callable[[list[Row]], Table]]


def by_stack(rows: Iterable[Row], *names: str) -> dict[tuple[object, ...], dict[str, Row]]:
    """In the order of warpfit's rows. Where a stack has two rows, the later one."""
    groups: dict[tuple[object, ...], dict[str, Row]] = {}
    for row in sorted(rows, key=lambda row: row["stack"] != "warpfit"):
        groups.setdefault(tuple(row[name] for name in names), {})[row["stack"]] = row
    return {key: group for key, group in groups.items() if "warpfit" in group}


def cells_of(
    group: dict[str, Row], text: Callable[[Row], str], stacks: Iterable[str] = STACKS
) -> list[str]:
    return [text(group[stack]) if stack in group else "-" for stack in stacks]


def gain(ours: Row, figure: str, peers: Iterable[Row]) -> float:
    """Over the best of the peers, where less of the figure is better."""
    return float(min(row[figure] for row in peers) / ours[figure])


def speedup(
    group: dict[str, Row], figure: str, peers: Collection[str] = PEERS, ours: str = "warpfit"
) -> str:
    """Nothing unless every peer was measured, since a missing one may be the best."""
    if any(stack not in group for stack in (ours, *peers)):
        return "-"
    return f"{gain(group[ours], figure, (group[stack] for stack in peers)):.2f}x"


def pair(values: Iterable[float] | None, digits: int = 1) -> str:
    return "-" if values is None else " / ".join(f"{value:.{digits}f}" for value in values)


def flex_mark(row: Row) -> str:
    return " (flex)" if row.get("attention") == "flex_attention" else ""
