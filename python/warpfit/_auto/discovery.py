"""Finds each module class when it comes into use, so that the order of imports does not matter."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from warpfit._compat import modules
from warpfit._compat.eager import never_compile
from warpfit._hf import names

_module_listeners: list[Callable[[nn.Module], None]] = []
_model_listeners: list[Callable[[type], None]] = []
_modules_seen: set[int] = set()  # by id, since PEFT may make a class for each call
_models_seen: set[type] = set()
_lock = threading.RLock()
_stock_call = getattr(nn.Module, modules.CALL)


def at_import(listener: Callable[[], None]) -> None:
    """Calls the listener now."""
    listener()


def on_module_class(listener: Callable[[nn.Module], None]) -> None:
    """Has the listener called with the first instance of each module class, before that runs.

    A model's submodules are found together with it, parents first.
    """
    with _lock:
        _module_listeners.append(listener)
        _modules_seen.clear()


def on_model_class(listener: Callable[[type], None]) -> None:
    """Has the listener called with each of Transformers' model classes, as an instance is built.

    A model's first call would be too late: Accelerate and TRL bind `forward` before it.
    """
    _model_listeners.append(listener)
    if (base := names.model_base_class()) is not None:
        for cls in _subclasses(base):
            listener(cls)


def with_transformers(listener: Callable[[], None]) -> None:
    """Has the listener called whenever a model class shows that Transformers is imported."""
    on_model_class(lambda _: listener())


def install() -> None:
    """Starts to watch the calls of modules, and the submodules that they are given."""
    # Dynamo limits recompilations by code object, and all modules share this one.
    never_compile(_call, nor_callees=False)
    never_compile(_find_modules, nor_callees=True)
    setattr(nn.Module, modules.CALL, _call)
    nn.modules.module.register_module_module_registration_hook(_find_model)


@functools.wraps(_stock_call)
def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and id(type(self)) not in _modules_seen:
        _find_modules(self)
    return _stock_call(self, *args, **kwargs)


def _find_modules(root: nn.Module) -> None:
    with _lock:
        for module in root.modules():
            if (key := id(type(module))) not in _modules_seen:
                _modules_seen.add(key)
                weakref.finalize(type(module), _modules_seen.discard, key)
                for listener in _module_listeners:
                    listener(module)
                _find_model(module)  # An unpickled model has registered no submodule.


def _find_model(module: nn.Module, *_: object) -> None:
    base, cls = names.model_base_class(), type(module)
    if base is not None and issubclass(cls, base) and cls not in _models_seen:
        _models_seen.add(cls)
        for listener in _model_listeners:
            listener(cls)


def _subclasses(base: type[nn.Module]) -> Iterator[type]:
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)
