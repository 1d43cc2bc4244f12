"""Runs each stack's processes in turn, and sets their figures beside stock's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from warpfit._tools import children
from warpfit._tools.bench.case import Case

Progress = Callable[[int, str], None]  # of how many processes have ended, and what goes on


@dataclass
class Outcome:
    """Holds one stack's figures with its fastest attention, or why it has none."""

    stack: str
    attention: str
    ms: float | None = None  # for a step, or for a token of every row
    tokens_per_second: float | None = None
    over_stock: float | None = None
    first_s: float | None = None  # the first step or call, with all compiling
    peak_gib: float | None = None
    difference: float | None = None  # from stock's losses or logits, relative and in the norm
    launches: int | None = None  # of warpfit's kernels
    failure: str = ""


def compare(
    case: Case, variants: Sequence[tuple[str, str]], timeout: float, progress: Progress
) -> list[Outcome]:
    """Returns an outcome for each stack among the variants, which are a stack and an attention."""
    best: dict[str, dict[str, Any]] = {}
    for done, (stack, attention) in enumerate(variants):
        job = {"case": case._asdict(), "stack": stack, "attention": attention}
        progress(done, f"{stack}: starting")
        for event in children.events("warpfit._tools.bench.child", job, timeout):
            if "stage" not in event:
                break
            progress(done, f"{stack}: {event['stage']}")
        found = event.get("figures", event) | {"attention": attention}
        best[stack] = min(best.get(stack, found), found, key=lambda x: x.get("ms", math.inf))
    return [_outcome(case, stack, found, best.get("stock", {})) for stack, found in best.items()]


def _outcome(case: Case, stack: str, found: dict[str, Any], stock: dict[str, Any]) -> Outcome:
    outcome = Outcome(stack, **{name: x for name, x in found.items() if name != "results"})
    if outcome.ms is None:
        return outcome
    if outcome.ms <= 0:
        return Outcome(
            stack, outcome.attention, failure="its tokens are too few to time beside the prompt"
        )
    if not all(map(math.isfinite, found["results"])):
        return Outcome(stack, outcome.attention, failure="its results are not finite")
    outcome.tokens_per_second = (
        1e3 * case.batch * (1 if case.job == "generate" else case.tokens) / outcome.ms
    )
    if stock.get("ms", 0) > 0 and all(map(math.isfinite, stock["results"])):
        outcome.over_stock = stock["ms"] / outcome.ms
        outcome.difference = math.dist(found["results"], stock["results"]) / math.hypot(
            *stock["results"]
        )
    return outcome
