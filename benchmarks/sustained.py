"""How long a piece of work takes when it is repeated with no pause."""

import statistics
import time
from collections.abc import Callable, Mapping

from benchmarks import machine

_ROUND_SECONDS = 0.1

Work = Callable[[], object]


def _seconds(work: Work, calls: int) -> float:
    machine.wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    machine.wait()
    return (time.perf_counter() - start) / calls


def sustained_microseconds(works: Mapping[str, Work], rounds: int) -> dict[str, float]:
    """The works take turns with no pause, so that each meets the card at its power limit."""
    calls = {name: int(_ROUND_SECONDS / _seconds(work, 2)) + 1 for name, work in works.items()}
    _seconds(works[first := next(iter(works))], calls[first])
    times = [{name: _seconds(works[name], calls[name]) for name in works} for _ in range(rounds)]
    return {name: round(statistics.median(x[name] for x in times) * 1e6, 1) for name in works}
