"""Keeps a model's decoding step and its cache from one call of generate() to the next."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warpfit._hf.generate.caches import RingCache
    from warpfit._hf.generate.step import Step


@dataclass
class ModelState:
    """Holds what one model keeps. A call takes the lock for as long as it decodes."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    key: list[Any] | None = None
    cache: "RingCache | None" = None
    step: "Step | None" = None
    failure: str | None = None


_states: weakref.WeakKeyDictionary[Any, ModelState] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def of(model: Any) -> ModelState:
    """Returns the model's state, which ends with the model."""
    with _lock:
        return _states.setdefault(model, ModelState())


def free_memory() -> None:
    """Frees every idle model's step and cache, since stock's training step has that memory."""
    with _lock:
        every = list(_states.values())
    for state in every:
        if state.lock.acquire(blocking=False):
            state.cache = state.step = None
            state.lock.release()
