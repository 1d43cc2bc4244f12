"""Says whether warpfit may replace a model's ops at this moment."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from warpfit._core import ledger
from warpfit._core.context import scoped
from warpfit._core.errors import ArgumentError

_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def read_environment() -> bool:
    """Tells whether WARPFIT_DISABLE turns warpfit off. Raises if it means neither yes nor no."""
    value = os.environ.get("WARPFIT_DISABLE", "")
    if value.strip().lower() not in (*_YES, *_NO):
        raise ArgumentError(f"WARPFIT_DISABLE is {value!r}, but must be 1 or 0")
    return value.strip().lower() in _YES


@functools.cache
def is_off_by_environment() -> bool:
    """Reads WARPFIT_DISABLE once. A bad value counts as yes, with a warning, so no job ends."""
    try:
        return read_environment()
    except ArgumentError as error:
        ledger.decline("everything", error, calls=0)
        return True


_lock = threading.Lock()
_open_contexts = 0
_is_suspended = ContextVar("warpfit_suspended", default=False)


def enabled() -> bool:
    """Tells whether warpfit is on for this thread."""
    return not (_open_contexts or _is_suspended.get() or is_off_by_environment())


def suspended() -> contextlib.AbstractContextManager[None]:
    """Turns warpfit off as `disabled` does, but only for this thread, for probes and dry runs."""
    return scoped(_is_suspended, True)


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Runs models, losses and optimizers as stock while the context is open.

    It holds for the whole process, because autograd and DataParallel run modules on other threads.
    Direct calls to `warpfit.ops` are not affected.
    """
    global _open_contexts
    with _lock:
        _open_contexts += 1
    try:
        yield
    finally:
        with _lock:
            _open_contexts -= 1
