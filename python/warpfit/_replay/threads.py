"""Keeps what a capture needs from being felt by the process's other threads."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from warpfit._compat import cuda

# The threads that these packages start feed queues and displays or compile, and draw nothing.
_HELPERS = ("tqdm.", "multiprocessing.", "torch.utils.data.", "ipykernel.", "IPython.", "warpfit.")
# A capture may itself be waiting for the thread that waits for it, as for autograd's.
_PATIENCE_SECONDS = 30.0

Listener = Callable[..., None]


def is_alone() -> bool:
    """Tells whether the program has only one thread that could draw random numbers."""
    origins = (getattr(each, "_target", None) or each for each in threading.enumerate())
    modules = (str(getattr(origin, "__module__", "")) for origin in origins)
    return sum(not module.startswith(_HELPERS) for module in modules) <= 1


class Turns:
    """Lets captures and waits for a whole device take turns. Those of one kind may overlap.

    CUDA refuses such a wait while any stream is being captured, whichever thread asks.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._capturing: Counter[int] = Counter()
        self._waiting: Counter[int] = Counter()

    def capture(self) -> contextlib.AbstractContextManager[None]:
        return self._turn(self._capturing, after=self._waiting)

    def between_captures(self, wait: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(wait)
        def wait_in_turn(*args: Any, **kwargs: Any) -> None:
            if self._capturing[threading.get_ident()]:
                raise RuntimeError("it waits for the whole GPU")
            with self._turn(self._waiting, after=self._capturing):
                wait(*args, **kwargs)

        return wait_in_turn

    @contextlib.contextmanager
    def _turn(self, ours: Counter[int], after: Counter[int]) -> Iterator[None]:
        thread = Counter([threading.get_ident()])
        with self._changed:
            self._changed.wait_for(lambda: not after, _PATIENCE_SECONDS)
            ours += thread
        try:
            yield
        finally:
            with self._changed:
                ours -= thread
                self._changed.notify_all()


turns = Turns()


@functools.cache
def make_waits_take_turns() -> None:
    """Has `torch.cuda.synchronize` wait for other threads' captures from now on."""
    cuda.wrap_device_waits(turns.between_captures)


class Spy:
    """Tells a thread of its own outermost calls of a function. Other threads' calls pass."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._lock = threading.Lock()
        self._listeners: dict[int, Listener] = {}
        self._stock: Any = None

    @contextlib.contextmanager
    def telling(self, listener: Listener | None) -> Iterator[None]:
        before = self._exchange(listener)
        try:
            yield
        finally:
            self._exchange(before)

    def _exchange(self, listener: Listener | None) -> Listener | None:
        """Sets this thread's listener. The function is wrapped only while some thread has one."""
        with self._lock:
            if not self._listeners:
                self._stock = getattr(self._owner, self._name)
                setattr(self._owner, self._name, self._wrapped(self._stock))
            before = self._listeners.pop(threading.get_ident(), None)
            if listener is not None:
                self._listeners[threading.get_ident()] = listener
            if not self._listeners:
                setattr(self._owner, self._name, self._stock)
            return before

    def _wrapped(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def spy(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return stock(*args, **kwargs)
            if (listener := self._listeners.get(threading.get_ident())) is None:
                return stock(*args, **kwargs)
            listener(*args)
            # Compiled code inside must meet the same function now as in the capture.
            with self.telling(None):
                return stock(*args, **kwargs)

        return spy
