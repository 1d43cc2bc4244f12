"""Draws an inspection's candidates as bars."""

from pathlib import Path

from matplotlib.figure import Figure

from warpfit._core.errors import ArgumentError
from warpfit._tools.inspect.findings import Candidate, Inspection

_MOST_BARS = 40
_WINNER, _DEFAULT, _OTHER = "#1f8a70", "#4a6fa5", "#9aa3ad"


def save(found: Inspection, title: str, path: Path) -> None:
    """Draws the times or, if nothing was timed, the registers. The suffix gives the format."""
    is_timed = found.winner is not None

    def length(candidate: Candidate) -> float:
        return candidate.seconds * 1e6 if is_timed else candidate.registers

    shown = [each for each in found.ranked if length(each)][:_MOST_BARS]
    colours = {found.candidates[0].configuration: _DEFAULT, found.winner: _WINNER}
    figure = Figure(figsize=(9, 1.4 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [each.configuration for each in shown],
        [*map(length, shown)],
        color=[colours.get(each.configuration, _OTHER) for each in shown],
    )
    axes.bar_label(
        bars, [_label(found, each) for each in shown], padding=4, fontsize=8, parse_math=False
    )
    axes.invert_yaxis()
    axes.margins(x=0.45, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Microseconds at {found.sizes}" if is_timed else "Registers of a thread")
    figure.suptitle(title, fontsize=10, wrap=True, parse_math=False)
    try:
        figure.savefig(path)
    except ValueError as error:
        raise ArgumentError(f"cannot draw {path}: {error}") from error


def _label(found: Inspection, candidate: Candidate) -> str:
    usage = f"{candidate.registers} registers, {candidate.occupancy:.0%} occupancy"
    outcome = found.outcome(candidate).removesuffix("slower").rstrip("; ")
    return "; ".join(filter(None, (usage * bool(candidate.cubin), outcome[:40])))
