"""Meets each module class when it is first called, so that import order does not matter."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Listener = Callable[[nn.Module], None]

_listeners: list[Listener] = []
_seen: set[type] = set()
_lock = threading.RLock()
_stock_call = nn.Module._call_impl


def on_new_class(listener: Listener) -> None:
    """Has `listener` called with the first instance met of each module class, before that runs.

    A model's submodules are met together with it, parents first. Adding a listener makes every
    class new again, so listeners must be idempotent.
    """
    with _lock:
        if listener not in _listeners:
            _listeners.append(listener)
            _seen.clear()


def install() -> None:
    # Dynamo limits recompilations by code object, and all modules share this one.
    never_compile(_call, nor_callees=False)
    never_compile(_meet, nor_callees=True)
    nn.Module._call_impl = _call  # type: ignore[method-assign,assignment]


def never_compile(function: Callable[..., Any], *, nor_callees: bool) -> None:
    """`torch.compiler.disable`, without its wrapper and without importing Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if nor_callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)


@functools.wraps(_stock_call)
def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and type(self) not in _seen:
        _meet(self)
    return _stock_call(self, *args, **kwargs)


def _meet(root: nn.Module) -> None:
    with _lock:
        for module in root.modules():
            if type(module) not in _seen:
                _seen.add(type(module))
                for listener in _listeners:
                    listener(module)
