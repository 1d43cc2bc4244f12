"""Marks the replaced parts, which `warpfit run --verify` then also runs both ways on copies."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Is told of each call of a part. It is set before the patches are imported, or never.
listener: Callable[..., None] | None = None
# Whether this thread is running a part on copies, beside the job's own call.
is_on_copies = ContextVar("warpfit_verifying", default=False)


def part(trial: str, subject: str = "") -> Callable[[_Function], _Function]:
    """Marks a function that runs warpfit's way, or stock's while warpfit is off.

    `trial` names the way in which one of its calls is compared.
    """

    def mark(function: _Function) -> _Function:
        if (tell := listener) is None:
            return function

        @functools.wraps(function)
        def verified(*args: Any, **kwargs: Any) -> Any:
            tell(trial, subject, function, args, kwargs)
            return function(*args, **kwargs)

        return cast(_Function, verified)

    return mark
