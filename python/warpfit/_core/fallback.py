"""Runs kernels in stock's place, or says why stock has to run."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from warpfit._core import ledger, runtime
from warpfit._core.errors import Error

P = ParamSpec("P")
R = TypeVar("R")


def attempt(
    subject: str,
    by: str,
    device: runtime.Device,
    kernels: Callable[P, R],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> R | None:
    """Returns the result of `kernels`, or None if they cannot run. Either way it is reported."""
    try:
        runtime.require(device)
        result = kernels(*args, **kwargs)
    except Error as error:
        ledger.decline(subject, error)
        return None
    ledger.replaced(subject, by).calls += 1
    return result
