"""Whether warpfit may replace a model's ops at this moment."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

from warpfit._errors import ArgumentError

_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def _is_off_by_environment() -> bool:
    value = os.environ.get("WARPFIT_DISABLE", "")
    if value.strip().lower() not in (*_YES, *_NO):
        raise ArgumentError(f"WARPFIT_DISABLE is {value!r}, but must be 1 or 0")
    return value.strip().lower() in _YES


# Not read on import, where the command could not turn a bad value into a message.
is_off_by_environment = functools.cache(_is_off_by_environment)
_lock = threading.Lock()
_open_contexts = 0


def enabled() -> bool:
    return not (_open_contexts or is_off_by_environment())


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Runs models, losses and optimizers as stock while the context is open.

    It holds for the whole process, because autograd recomputes checkpoints on threads of its own.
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
