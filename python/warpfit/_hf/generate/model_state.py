"""Keeps a model's decoding step from one call of generate() to the next."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from warpfit._hf.generate.patience import Clock
from warpfit._replay.fixed_memory import FixedMemory

if TYPE_CHECKING:
    from warpfit._hf.generate.rings import RingCache
    from warpfit._hf.generate.step import Step


@dataclass
class ModelState:
    """Holds what one model keeps. A call takes the lock for as long as it decodes."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    key: list[Any] | None = None
    cache: "RingCache | None" = None
    step: "Step | None" = None
    failure: str | None = None
    weights: FixedMemory = field(default_factory=FixedMemory)  # for those that FSDP2 gathers
    # How long its prompts have taken, and its later tokens.
    prefilling: Clock = field(default_factory=Clock)
    decoding: Clock = field(default_factory=Clock)


_states: weakref.WeakKeyDictionary[Any, ModelState] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def of(model: Any) -> ModelState:
    """Returns the model's state, which ends with the model."""
    with _lock:
        return _states.setdefault(model, ModelState())


def free_memory() -> None:
    """Drops each idle step that keeps recurrent states, since training may need that memory."""
    with _lock:
        every = list(_states.values())
    for state in every:
        if state.lock.acquire(blocking=False):
            if state.cache is not None and state.cache.states:
                state.cache = state.step = None
            state.lock.release()
