"""Writes constants as Python source, so that a user's text can only ever be text."""

import keyword
import math
from typing import Any

import torch

_SCALARS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.layout)


class Devices(dict[str, torch.device]):
    """Is what `devices` means in such source. A look-up costs less than making a device."""

    def __missing__(self, name: str) -> torch.device:
        return self.setdefault(name, torch.device(name))


def is_literal(value: Any) -> bool:
    """Tells whether `literal` can write the value."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_literal, value))
    return type(value) in _SCALARS or type(value) is torch.memory_format


def literal(value: Any) -> str:
    """Writes an expression that equals the value."""
    if isinstance(value, tuple):
        return as_tuple(map(literal, value))
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    if isinstance(value, torch.device):
        return f"devices[{str(value)!r}]"
    if not is_literal(value):
        raise TypeError(f"a {type(value).__qualname__} cannot be written as Python")
    return repr(value)


def as_tuple(expressions: Any) -> str:
    """Writes a tuple of the expressions, which may also be the target of an assignment."""
    items = list(expressions)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def is_name(text: str) -> bool:
    """Tells whether the text may stand in source as an identifier."""
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)
