"""Meets each of Transformers' model classes, without importing Transformers.

A model's first call is too late for that: accelerate and TRL bind `forward` before it.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import nn

from warpfit._auto import discovery

Listener = Callable[[type[nn.Module]], None]

_listeners: list[Listener] = []
_seen: set[type] = set()


def on_model_class(listener: Listener) -> None:
    """Has the idempotent `listener` called with each subclass of PreTrainedModel that is in use."""
    if listener in _listeners:
        return
    if not _listeners:
        nn.modules.module.register_module_module_registration_hook(_meet)
        discovery.on_new_class(_meet)  # An unpickled model registers no submodule.
    _listeners.append(listener)
    if (base := _base_class()) is not None:
        for cls in _subclasses(base):
            listener(cls)


def unpatched_forwards(cls: type) -> Iterator[tuple[Any, Callable[..., Any], CodeType]]:
    """Each base that defines one, its `forward`, and the code behind that one's decorators."""
    for owner in cls.__mro__:
        forward = vars(owner).get("forward")
        if inspect.isfunction(forward) and not hasattr(forward, "_warpfit"):
            yield owner, forward, getattr(inspect.unwrap(forward), "__code__", forward.__code__)


def _base_class() -> type[nn.Module] | None:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def _subclasses(base: type[nn.Module]) -> Iterator[type[nn.Module]]:
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)


def _meet(module: nn.Module, *_: object) -> None:
    base, cls = _base_class(), type(module)
    if base is not None and issubclass(cls, base) and cls not in _seen:
        _seen.add(cls)
        for listener in _listeners:
            listener(cls)
