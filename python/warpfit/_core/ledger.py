"""Records what was replaced and what was left to stock, for `report()` and `stats()`."""

import warnings
from dataclasses import dataclass

from warpfit._core.errors import Declined, Error, FrozenError, with_type


@dataclass(eq=False)
class Entry:
    """Is one row of the report. Its holder adds to `calls`."""

    subject: str
    replaced: bool
    detail: str
    calls: int = 0


_entries: dict[tuple[str, bool, str], Entry] = {}
_warned: set[str] = set()


def replaced(subject: str, by: str) -> Entry:
    """Returns the row for a part that runs on warpfit."""
    return _entry(subject, True, by)


def left(subject: str, because: str) -> Entry:
    """Returns the row for a part that runs as stock. Its calls count as fallbacks."""
    return _entry(subject, False, because)


def decline(
    subject: str, cause: str | Exception, *, warn: bool = False, calls: int = 1, stage: str = ""
) -> str:
    """Reports a call that is left to stock, and returns the reason. Every fallback comes here.

    A reason or a `Declined` was foreseen, and is silent. Any other exception also warns, once: a
    fault of warpfit's must not end the job. Only a frozen cache's miss does, and is raised again.
    """
    if isinstance(cause, FrozenError):
        raise cause
    reason = reason_of(cause, stage)
    message = f"{subject} runs as stock: {reason}"
    # One missing compiler stops every part, and is worth one warning.
    key = reason if isinstance(cause, Error) else message
    if (warn or not isinstance(cause, str | Declined)) and key not in _warned:
        _warned.add(key)
        warnings.warn(f"warpfit: {message}", RuntimeWarning, stacklevel=2)
    left(subject, reason).calls += calls
    return reason


def reason_of(cause: str | Exception, stage: str = "") -> str:
    """Words a cause for the report. `stage` names the work that it interrupted, as "tracing"."""
    if isinstance(cause, str | Declined | Error):
        return str(cause)
    return f"{stage} it raised {with_type(cause)}".lstrip()


def entries() -> list[Entry]:
    """Returns every row, in the order in which they were made."""
    return list(_entries.values())


def _entry(subject: str, is_replaced: bool, detail: str) -> Entry:
    return _entries.setdefault((subject, is_replaced, detail), Entry(subject, is_replaced, detail))
