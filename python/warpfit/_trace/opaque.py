"""Defines a value that a trace knows nothing about."""

import operator
from collections.abc import Callable
from typing import Any


class Opaque:
    """Is a value that traced code may only pass on. Any other use of it calls `on_use`."""

    def __init__(self, on_use: Callable[[], Any], **attributes: Any) -> None:
        object.__setattr__(self, "parts", (on_use, attributes))

    def __getattribute__(self, name: str) -> Any:
        on_use, attributes = object.__getattribute__(self, "parts")
        return attributes[name] if name in attributes else on_use()


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: getattr(self, name)(*args, **kwargs)


_BINARY = [name for name in dir(operator) if f"__r{name}__" in dir(int)] + ["and", "or", "divmod"]
for _name in (
    *_BINARY,
    *(f"r{name}" for name in _BINARY),
    *("eq", "ne", "lt", "le", "gt", "ge", "hash", "bool", "int", "float", "index", "neg", "abs"),
    *("call", "len", "iter", "contains", "getitem", "setitem", "setattr", "str", "format"),
):
    setattr(Opaque, f"__{_name}__", _operator(f"__{_name}__"))
