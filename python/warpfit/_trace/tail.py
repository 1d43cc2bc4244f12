"""Records what a function does after it has called a submodule that cannot be traced.

That call may return anything, and change anything. So the program makes it, and each step after it,
on the live objects, exactly as the source would. That is only possible in straight-line code.
"""

import dis
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from warpfit._ir.calls import OPAQUE

if TYPE_CHECKING:
    from warpfit._trace.tracer import Tracer

# No instruction that begins so branches, compares, stores outside the frame or reads a global.
_STRAIGHT = (
    *("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_ATTR", "LOAD_METHOD"),
    *("CALL", "PRECALL", "KW_NAMES", "PUSH_NULL", "BINARY_", "BUILD_TUPLE", "UNPACK_SEQUENCE"),
    *("RETURN_VALUE", "POP_TOP", "NOP"),
)


def can_follow(frame: FrameType) -> bool:
    """Tells whether all that the frame does after its running call can be recorded."""
    rest = [each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti]
    is_in_place = (each.opname == "BINARY_OP" and each.argrepr.endswith("=") for each in rest)
    has_function = any(type(x) in (FunctionType, MethodType) for x in frame.f_locals.values())
    is_straight = all(each.opname.startswith(_STRAIGHT) for each in rest)
    return is_straight and not any(is_in_place) and not has_function


def unpacked(value: Any, count: int) -> tuple[Any, ...]:
    """Takes a value apart, in a program, as an assignment to that many names does."""
    items = tuple(itertools.islice(value, count + 1))
    if len(items) != count:
        raise ValueError(f"{'too many' if items[count:] else 'not enough'} values to unpack")
    return items


class Tail:
    """Adds opaque steps to a trace. `reason` says why the first of them could not be traced."""

    def __init__(self, tracer: "Tracer", reason: str) -> None:
        self._tracer, self.reason = tracer, reason

    def step(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Records a call, and returns the proxy of its result."""
        node = self._tracer.call(OPAQUE, function, *args, **kwargs)
        node.meta["reason"] = self.reason
        return self._tracer.passable(_Result(self.step), node)


class _Result:
    __bool__ = __eq__ = None  # type: ignore[assignment]  # No answer would hold for every call.

    def __init__(self, step: Callable[..., Any]) -> None:
        self.__step = step

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # PyTorch asks each operand for its protocols.
            raise AttributeError(name)
        return self.__step(getattr, self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__step(self, *args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        frame = sys._getframe(1)
        steps = dis.get_instructions(frame.f_code)
        count = next(
            x.argval for x in steps if (x.offset, x.opname) == (frame.f_lasti, "UNPACK_SEQUENCE")
        )
        items = self.__step(unpacked, self, count)
        return iter([items[index] for index in range(count)])

    def __getitem__(self, key: Any) -> Any:
        return self.__step(operator.getitem, self, key)

    def __add__(self, other: Any) -> Any:
        return self.__step(operator.add, self, other)

    def __radd__(self, other: Any) -> Any:
        return self.__step(operator.add, other, self)

    def __mul__(self, other: Any) -> Any:
        return self.__step(operator.mul, self, other)

    def __rmul__(self, other: Any) -> Any:
        return self.__step(operator.mul, other, self)
