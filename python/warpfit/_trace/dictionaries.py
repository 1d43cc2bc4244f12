"""Defines the proxy for a dictionary, which guards each item that is read."""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from warpfit._ir.calls import STORE
from warpfit._ir.literals import is_literal, literal
from warpfit._trace.guards import Source

if TYPE_CHECKING:
    from warpfit._trace.tracer import Tracer


@dataclass(frozen=True)
class Identity:
    """Is what `id` gives traced code, which can compare it and use it as a key."""

    number: int
    variable: str


class Dictionary(MutableMapping[Any, Any]):
    """Makes stores steps of the program, which is how a layer hands tensors to a later one."""

    def __init__(self, tracer: "Tracer", real: dict[Any, Any], source: Source) -> None:
        self._tracer, self._real, self._source = tracer, real, source
        self._stored: dict[Any, Any] = {}
        tracer.holding(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __contains__(self, key: Any) -> bool:
        real, text = self._spelled(key)
        condition = f"{text} in {self._source.variable}"
        return real in self._stored or self._tracer.guards.outcome(condition, real in self._real)

    def __getitem__(self, key: Any) -> Any:
        real, text = self._spelled(key)
        if self._tracer.tail is not None:
            self._tracer.refuse(f"it reads {self._source.label}")
        if real in self._stored:
            return self._stored[real]
        if real not in self._real and key not in self:
            raise KeyError(real)
        variable, label = self._source
        label = f"{label.removesuffix('._modules')}.{real}"
        return self._tracer.proxy_of(self._real[real], f"{variable}[{text}]", label)

    def _spelled(self, key: Any) -> tuple[Any, str]:
        """The key, and how a guard would write it."""
        if type(key) is Identity:
            return key.number, f"id({key.variable})"
        return key, literal(key) if is_literal(key) else self._refuse()

    def item(self, key: Any) -> Any:
        """`dict.__getitem__`, for a subclass that overrides it."""
        expression = f"dict.__getitem__({self._source.variable}, {literal(key)})"
        return self._tracer.proxy_of(dict.__getitem__(self._real, key), expression, str(key))

    def __iter__(self) -> Iterator[Any]:
        self._tracer.guards.equal(f"tuple({self._source.variable})", tuple(self._real))
        return iter({**dict.fromkeys(self._real), **self._stored})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._tracer.call(STORE, self, key, value)
        self._stored[key] = value

    def __delitem__(self, key: Any) -> None:
        self._tracer.refuse(f"it removes an item of {self._source.label}")

    def _refuse(self, *_: Any) -> Any:
        self._tracer.refuse(f"it computes with {self._source.label}, a dict")

    # These are what a dict has and a mapping lacks.
    __repr__ = __or__ = __ror__ = __ior__ = __reversed__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._real, name):
            raise AttributeError(name)
        return self._refuse
