"""Draws the stacks' speeds as bars."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from warpfit._tools.bench.case import STACKS
from warpfit._tools.bench.comparison import Outcome

_OURS, _OTHER = "#1f8a70", "#9aa3ad"


def save(outcomes: Sequence[Outcome], title: str, path: Path) -> None:
    """Draws those that were timed. The suffix gives the format."""
    speeds = {each.stack: each.tokens_per_second for each in outcomes if each.tokens_per_second}
    figure = Figure(figsize=(8, 1.4 + 0.4 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    colours = [_OURS if stack == "warpfit" else _OTHER for stack in speeds]
    bars = axes.barh([STACKS[stack] for stack in speeds], [*speeds.values()], color=colours)
    axes.bar_label(bars, fmt="{:,.0f}", padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Tokens a second")
    figure.suptitle(title, fontsize=10, wrap=True, parse_math=False)
    figure.savefig(path)
