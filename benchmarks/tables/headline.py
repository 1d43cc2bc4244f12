"""Sets each main figure beside the best peer's, and beside what the card allows."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

from benchmarks.rows import Row, of
from benchmarks.tables import adapters, decoding, experts, generation, training
from benchmarks.tables.cells import PEERS, Table, Tables, by_stack

_DIMENSIONS = json.loads((Path(__file__).parents[1] / "models.json").read_text())
_NAMES = PEERS | {"reduce-overhead": "torch.compile with graphs", "unsloth": "Unsloth"}
_NAMES |= generation.PEERS | {"aotinductor": "AOTInductor"}
_OPTIMIZER_BYTES = 20  # for each parameter, to clip and to step

Line = list[object]


def _short(card: str) -> str:
    return card.removeprefix("NVIDIA ").partition(" 80GB")[0]


def _line(
    work: str, group: dict[str, Row], peers: Collection[str], limit: float | None
) -> Iterator[Line]:
    if group.keys() >= {*peers}:
        ours, best = group["warpfit"], min(peers, key=lambda stack: group[stack]["ms"])
        theirs, card = group[best]["ms"], _short(ours["origin"]["gpu"] or "CPU")
        figures = (
            f"{ours['ms']:.4g}",
            f"{theirs:.4g}, {_NAMES[best]}",
            f"{theirs / ours['ms']:.2f}x",
        )
        yield [work, *figures, f"{limit:.3g}" if limit else "-", card]


def _best_on_card(ours: Row, figures: list[tuple[Row, float]]) -> float | None:
    return max(
        (x for row, x in figures if row["origin"]["gpu"] == ours["origin"]["gpu"]), default=None
    )


def _bandwidth(ours: Row, rows: list[Row]) -> float | None:
    return _best_on_card(ours, [(row, row["gb_per_s"]) for row in of("bandwidth", rows)])


def _step_limit(ours: Row, rows: list[Row]) -> float | None:
    """Covers a dense model whose layers are all alike, with full attention."""
    products = (row for row in of("tensor cores", rows) if "cuBLAS" in row["us"])
    rate = _best_on_card(ours, [(row, row["gflop"] / row["us"]["cuBLAS"]) for row in products])
    size, tokens, bandwidth = _DIMENSIONS[ours["model"]], ours["tokens"], _bandwidth(ours, rows)
    is_plain = size["model_type"] in ("llama", "mistral", "phi3", "qwen3")
    if not (rate and bandwidth and is_plain) or ours["checkpointing"]:
        return None
    hidden, heads, layers = (
        size["hidden_size"],
        size["num_attention_heads"],
        size["num_hidden_layers"],
    )
    width, table = size.get("head_dim", hidden // heads), hidden * size["vocab_size"]
    projections = 2 * (heads + size["num_key_value_heads"]) * width + 3 * size["intermediate_size"]
    multiplied = layers * hidden * projections + table
    flop = 6 * tokens * (multiplied + layers * tokens * heads * width)
    parameters = multiplied + table * (not size["tie_word_embeddings"])
    return float(flop / rate / 1e12 + _OPTIMIZER_BYTES * parameters / bandwidth / 1e6)


def _lines(rows: list[Row]) -> Iterator[Line]:
    cold = (row for row in of("step", rows) if (row["stack"], row["cache"]) != ("warpfit", "warm"))
    for (model, tokens), group in by_stack(cold, "model", "tokens").items():
        ours = group["warpfit"]
        peers, limit = training.peers_at(ours["tokens"]), _step_limit(ours, rows)
        yield from _line(f"{model}, full step, {tokens} tokens", group, peers, limit)
    for (model,), group in by_stack(of("packed step", rows), "model").items():
        yield from _line(f"{model}, packed step", group, PEERS, None)
    for (case,), group in by_stack(of("adapter step", rows), "case").items():
        yield from _line(str(case), group, adapters.peers_beside(group["warpfit"]), None)
    steps = (row for row in of("expert step", rows) if "losses" in row and row["routing"] == "even")
    for (case,), group in experts.at_their_best(steps, "case").items():
        yield from _line(str(case), group, {*PEERS, *group.keys() & {"unsloth"}}, None)
    for (model, batch), group in by_stack(of("decode", rows), "model", "batch").items():
        ours, bandwidth = group["warpfit"], _bandwidth(group["warpfit"], rows)
        limit = bandwidth and ours["ms"] * ours["gb_per_s"] / bandwidth
        yield from _line(f"{model}, a token at batch {batch}", group, decoding.PEERS, limit)
    for (case,), group in by_stack(of("token", rows), "case").items():
        limit = group["warpfit"]["ms"] * experts.share(group["warpfit"])
        yield from _line(str(case), group, generation.PEERS, limit)
    yield from _exported(of("exported", rows))


def _exported(rows: list[Row]) -> Iterator[Line]:
    """Leaves out decoding, whose only peer is our own `generate()`."""
    for case in dict.fromkeys(row["case"] for row in rows if "decoding" not in row["case"]):
        group = {row["stack"]: row for row in rows if row["case"] == case}
        if (ours := group.pop("exported", None)) and len(peers := [*group]) > 1:
            yield from _line(f"{case}, from C++", group | {"warpfit": ours}, peers, None)


def _headline(rows: list[Row]) -> Table:
    return ["Work", "warpfit, ms", "The best peer, ms", "Gain", "The limit, ms", "Card"], [
        *_lines(rows)
    ]


TABLES: Tables = {"headline": _headline}
