"""`warpfit run --verify`: marks the replaced parts, which then also run both ways on copies."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

# It is set before the patches are imported. Otherwise their functions stay as they are.
is_wanted = False


def part(trial: str, subject: str = "") -> Callable[[_Function], _Function]:
    """Marks a function that runs warpfit's way, or stock's while warpfit is off.

    `trial` names the function in `trials` that compares one of its calls.
    """

    def mark(function: _Function) -> _Function:
        if not is_wanted:
            return function

        @functools.wraps(function)
        def verified(*args: Any, **kwargs: Any) -> Any:
            from warpfit._verify import trials

            if trials.may_start():
                getattr(trials, trial)(subject, function, *args, **kwargs)
            return function(*args, **kwargs)

        return cast(_Function, verified)

    return mark
