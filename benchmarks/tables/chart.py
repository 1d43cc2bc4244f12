"""The README's chart: each stack's speed over stock's."""

import io
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.rows import Row, at_their_best, of
from benchmarks.tables.cells import STACKS, by_stack

FILE = Path(__file__).parents[2] / "docs" / "speed.svg"

_COLOURS = {"stock": "#b4b8bf", "liger": "#e0a458", "compile": "#7d8fb3", "warpfit": "#1b7f5c"}
# Text stays text, and nothing in the file depends on when it was drawn.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "warpfit", "font.size": 9}

_Models = dict[str, dict[str, Row]]  # Each model's rows, by stack.


def _compared(rows: list[Row], part: str, **case: object) -> _Models:
    """The models that stock and another peer were timed on."""
    chosen = (
        row
        for row in of(part, at_their_best(rows))
        if case.items() <= row.items() and (row["stack"], row.get("cache")) != ("warpfit", "warm")
    )
    return {
        str(model): group
        for (model,), group in by_stack(chosen, "model").items()
        if "stock" in group and len(group.keys() & STACKS) > 2
    }


def _gains(models: _Models) -> dict[str, dict[str, float]]:
    return {
        model: {
            stack: group["stock"]["ms"] / group[stack]["ms"] for stack in STACKS if stack in group
        }
        for model, group in models.items()
    }


def _cards(models: _Models) -> str:
    cards = {group["warpfit"]["origin"]["gpu"] or "CPU" for group in models.values()}
    return " and ".join(sorted(cards))


def _draw(axes: Axes, title: str, gains: dict[str, dict[str, float]], digits: int) -> None:
    width = 0.88 / max(map(len, gains.values()))
    for place, by_name in enumerate(gains.values()):
        for index, (stack, gain) in enumerate(by_name.items()):
            middle = place + width * (index - (len(by_name) - 1) / 2)
            bar = axes.bar(middle, gain, width, color=_COLOURS[stack], label=STACKS[stack])
            axes.bar_label(bar, fmt=f"%.{digits}f", fontsize=8)
    axes.margins(y=0.12)
    axes.set(title=title, yticks=[])
    axes.set_xticks(range(len(gains)), gains)
    axes.spines[["top", "left", "right"]].set_visible(False)


def svg(rows: list[Row]) -> str:
    steps, tokens = _compared(rows, "step", tokens=4096), _compared(rows, "decode", batch=1)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 5), layout="constrained")
        upper, lower = figure.subplots(nrows=2)
        _draw(upper, f"Training, 4096 tokens, {_cards(steps)}", _gains(steps), 2)
        _draw(lower, f"generate(), batch 1, {_cards(tokens)}", _gains(tokens), 1)
        bars, names = upper.get_legend_handles_labels()
        legend = dict(zip(names, bars, strict=True))
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
        figure.suptitle("Speed over stock's, in bf16")
        figure.savefig(
            text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None}
        )
    return text.getvalue()
