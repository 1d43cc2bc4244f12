"""Puts off tracing, compiling and tuning until generate() has run long enough to pay for them."""

import os
import time
from contextvars import ContextVar

from warpfit._core import runtime
from warpfit._core.errors import Declined

# Tracing and compiling take a few seconds and save most of the time. Tuning takes a few more, and
# saves a twentieth.
BEFORE_TRACING, BEFORE_TUNING = 1.0, 60.0

is_waived = ContextVar("warpfit_waives_patience", default=False)


class Postponed(Declined):
    """Says that a step would first have to be traced, and that it is too early for that."""


class Clock:
    """Sums the seconds that one kind of work has taken."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._start: float | None = None

    def start(self) -> None:
        """Starts it, unless it runs."""
        if self._start is None:
            self._start = time.perf_counter()

    def stop(self) -> None:
        """Stops it, if it runs."""
        self._seconds, self._start = self._elapsed(), None

    def has_passed(self, seconds: float) -> bool:
        """Tells whether it has run so long."""
        return self._elapsed() >= seconds

    def is_within(self, seconds: float) -> bool:
        """Tells whether to go on waiting."""
        return not self.has_passed(seconds) and _is_wanted()

    def _elapsed(self) -> float:
        return self._seconds + (0 if self._start is None else time.perf_counter() - self._start)


def _is_wanted() -> bool:
    """A process that says how it is to tune does not wait, nor one that wants the kernels."""
    is_told = any(map(os.environ.get, ("WARPFIT_TUNE_SECONDS", "WARPFIT_RECORD")))
    return runtime.mode() == "tune" and not (is_told or is_waived.get())
