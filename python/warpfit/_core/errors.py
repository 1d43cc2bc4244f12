"""Defines warpfit's exceptions. Those that users see stand for the C library's status codes."""

import contextlib
from collections.abc import Iterator


class Error(RuntimeError):
    """Is raised for anything that warpfit refuses or fails to do."""


class ArgumentError(Error, ValueError):
    """Is raised for a wrong shape, dtype, device, layout or value."""


class FrozenError(Error):
    """Is raised if a frozen cache lacks a call. Nothing may fall back from this."""


class Declined(Exception):
    """Leaves some work to stock, as foreseen. The message is the reason in the report."""


_BY_STATUS: dict[int, type[Error]] = {1: ArgumentError, 2: ArgumentError, 7: FrozenError}


def from_status(status: int, message: bytes) -> Error:
    """Makes the exception for one of the C library's status codes."""
    return _BY_STATUS.get(status, Error)(message.decode(errors="replace"))


def summary(error: BaseException) -> str:
    """Returns the first line of another library's error, short enough for the report."""
    return str(error).strip().partition("\n")[0][:200]


def with_type(error: BaseException) -> str:
    """Returns the summary after the exception's class, as in "KeyError: 7"."""
    return f"{type(error).__name__}: {summary(error)}"


@contextlib.contextmanager
def blamed_on(activity: str) -> Iterator[None]:
    """Turns an exception of the user's own code into a message that says what was under way."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise ArgumentError(f"{activity} raised {with_type(error)}") from error
