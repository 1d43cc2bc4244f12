"""What a model keeps from one call of generate() to the next."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warpfit._hf.generate.caches import Rings
    from warpfit._hf.generate.step import Step


@dataclass
class Kept:
    lock: threading.Lock = field(default_factory=threading.Lock)
    key: list[Any] | None = None
    rings: "Rings | None" = None
    step: "Step | None" = None
    failure: str | None = None


_kept: weakref.WeakKeyDictionary[Any, Kept] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def of(model: Any) -> Kept:
    with _lock:
        return _kept.setdefault(model, Kept())


def free_memory() -> None:
    """For a training step, which under stock would have all that generate() took."""
    with _lock:
        every = list(_kept.values())
    for kept in every:
        if kept.lock.acquire(blocking=False):
            kept.rings = kept.step = None
            kept.lock.release()
