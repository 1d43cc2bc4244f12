"""Defines warpfit's exceptions. Those that users see stand for the C library's status codes."""


class Error(RuntimeError):
    """Anything that warpfit refuses or fails to do."""


class ArgumentError(Error, ValueError):
    """A wrong shape, dtype, device, layout or value."""


class FrozenError(Error):
    """The mode is frozen and the cache lacks this call. Nothing may fall back from this."""


class Declined(Exception):
    """Some work is left to stock, as foreseen. The message is the reason that the report gives."""


_BY_STATUS: dict[int, type[Error]] = {1: ArgumentError, 2: ArgumentError, 7: FrozenError}


def from_status(status: int, message: bytes) -> Error:
    return _BY_STATUS.get(status, Error)(message.decode(errors="replace"))


def summary(error: BaseException) -> str:
    """The first line of another library's error, short enough for a row of the report."""
    return str(error).strip().partition("\n")[0][:200]
