"""generate() as people call it, GRPO, and encoders."""

from benchmarks.rows import Row, of
from benchmarks.tables.cells import STACKS, Table, Tables, by_stack, cells_of, gain, speedup
from benchmarks.tables.experts import share

PEERS = {"stock": "Stock", "compile": "torch.compile", "continuous": "generate_batch"}
MOST_CONTINUOUS = 32  # the largest batch at which generate_batch is timed
_OURS = {"warpfit": "warpfit"}


def _tokens(rows: list[Row]) -> Table:
    def lead(group: dict[str, Row]) -> str:
        peers = [group[stack] for stack in PEERS if stack in group]
        return f"{gain(group['warpfit'], 'ms', peers):.2f}x" if peers else "-"

    last = ["Over the best that ran", "Of the floor's speed"]
    return ["Model, call, batch x context", *(PEERS | _OURS).values(), *last], [
        [
            *case,
            *cells_of(group, "{0[ms]:.2f}".format, PEERS | _OURS),
            lead(group),
            f"{share(group['warpfit']):.0%}",
        ]
        for case, group in sorted(by_stack(of("token", rows), "case").items(), key=_by_batch)
    ]


def _by_batch(item: tuple[tuple[object, ...], object]) -> list[str]:
    return [word.zfill(8) if word.isdigit() else word for word in str(item[0][0]).split()]


def _cold_start(rows: list[Row]) -> Table:
    starts = of("cold start", rows)
    counts = list(starts[0]["seconds"]) if starts else []
    return ["Until token", *counts], [
        [STACKS[row["stack"]], *row["seconds"].values()] for row in starts
    ]


def _grpo(rows: list[Row]) -> Table:
    return ["TRL", "Stock", "warpfit", "Over stock"], [
        [
            *case,
            *cells_of(group, "{0[seconds]:.1f} ({0[peak_gib]:.1f})".format, ("stock", "warpfit")),
            speedup(group, "seconds", ["stock"]),
        ]
        for case, group in by_stack(of("grpo", rows), "trl").items()
    ]


def _encoders(rows: list[Row]) -> Table:
    stacks = {"stock": "Stock", "reduce-overhead": "torch.compile"} | _OURS
    return ["Use", "Model", *stacks.values(), "Over stock", "Over torch.compile"], [
        [
            *case,
            *cells_of(group, "{0[ms]:.2f}".format, stacks),
            *(speedup(group, "ms", [peer]) for peer in ("stock", "reduce-overhead")),
        ]
        for case, group in sorted(by_stack(of("encoder", rows), "case", "model").items())
    ]


TABLES: Tables = {
    "generation": _tokens,
    "cold start": _cold_start,
    "grpo": _grpo,
    "encoders": _encoders,
}
