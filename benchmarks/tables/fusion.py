"""Generated kernels."""

import statistics
from collections.abc import Sequence
from functools import partial

from benchmarks.rows import Row, of
from benchmarks.tables.cells import GRAPHED_PEER, Table, Tables, by_stack, gain, speedup

PEERS = ("compile", "reduce-overhead")
EVERY_MODE = (*PEERS, "max-autotune")

_STACKS = {"stock": "Stock", "compile": "torch.compile", **GRAPHED_PEER}
_STACKS |= {"warpfit": "warpfit", "optimized": "Without Dynamo"}


def _times(part: str, rows: list[Row]) -> Table:
    def cells(group: dict[str, Row], figure: str, *stacks: str) -> list[object]:
        return [group[stack][figure] if stack in group else "-" for stack in stacks]

    ending = ["Over the best torch.compile", "Its first call, s", "Ours, s"]
    ending += ["Stock's error", "Ours"]
    return ["Program", *_STACKS.values(), *ending], [
        [
            case,
            *cells(group, "us", *_STACKS),
            speedup(group, "us", PEERS),
            *cells(group, "first_call_s", "compile", "warpfit"),
            *cells(group, "error", "stock", "warpfit"),
        ]
        for (case,), group in sorted(
            by_stack(of(part, rows), "case").items(), key=lambda each: str(each[0])
        )
    ]


def _rounded(rows: list[Row]) -> Table:
    def cells(group: dict[str, Row]) -> list[object]:
        if not group.keys() >= {"warpfit", *EVERY_MODE}:
            return ["-"] * 4
        best = min(group[stack]["us"] for stack in EVERY_MODE)
        stock = group["stock"]["us"] if "stock" in group else "-"
        return [stock, best, group["warpfit"]["us"], speedup(group, "us", EVERY_MODE)]

    bf16, tf32 = (by_stack(of(f"fusion {kind}", rows), "case") for kind in ("bf16", "tf32"))
    columns = "torch.compile", "warpfit", "Gain"
    header = [x for kind in ("bf16", "TF32") for x in (f"Stock in {kind}", *columns)]
    return ["Program", *header], [
        [*case, *cells(bf16.get(case, {})), *cells(tf32.get(case, {}))]
        for case in sorted(bf16 | tf32, key=str)
    ]


def _dynamo(rows: list[Row]) -> Table:
    ours = (row for row in of("fusion examples", rows) if "dynamo_us" in row)
    return ["Program", "Microseconds"], [*sorted((row["case"], row["dynamo_us"]) for row in ours)]


def _summary(rows: list[Row]) -> Table:
    exact = of("fusion models", rows) + of("fusion programs", rows)
    lines: list[Sequence[object]] = []
    for text, chosen, figure, peers in (
        ("bf16, over the best torch.compile", of("fusion bf16", rows), "us", EVERY_MODE),
        ("TF32, over the best torch.compile", of("fusion tf32", rows), "us", EVERY_MODE),
        ("float32, over stock", exact, "us", ("stock",)),
        ("float32, over torch.compile without max-autotune", exact, "us", PEERS),
        ("The first call, over torch.compile's", exact, "first_call_s", ("compile",)),
    ):
        groups = by_stack(chosen, "case").values()
        complete = (group for group in groups if group.keys() >= {*peers})
        gains = [gain(group["warpfit"], figure, [group[x] for x in peers]) for group in complete]
        if gains:
            figures = min(gains), statistics.geometric_mean(gains), max(gains)
            lines.append([text, *(f"{each:.2f}x" for each in figures)])
        elif exact:
            lines.append([text, "-", "not measured", "-"])
    return ["Gain", "Least", "Geometric mean", "Most"], lines


TABLES: Tables = {
    part: partial(_times, part) for part in ("fusion examples", "fusion models", "fusion programs")
} | {"dynamo alone": _dynamo, "fusion summary": _summary, "fusion rounded": _rounded}
