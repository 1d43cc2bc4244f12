"""Finds the user's own code in a model or a call of generate(), and what that code can see."""

import weakref
from typing import Any

from torch import nn

from warpfit._compat import module_hooks
from warpfit._hf import names, patching
from warpfit._hf.hooks import is_only_passed_on

# By id, those that generate() made for itself. Any other cache may be in its caller's hands.
private_caches: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def wrote(code: Any) -> bool:
    """Tells whether the user wrote this function, one that it wraps, or this object's class."""
    function = getattr(code, "__func__", code)
    scope = getattr(function, "__globals__", None)  # Unlike `__module__`, no decorator copies it.
    home = type(code).__module__ if scope is None else scope.get("__name__", "")
    if home.partition(".")[0] not in names.LIBRARIES:
        return True
    return scope is not None and hasattr(function, "__wrapped__") and wrote(function.__wrapped__)


def is_behind(callback: Any) -> bool:
    """Tells whether a streamer, a processor, a criterion or a list of them runs user code."""
    if callback is None:
        return False
    held = filter(callable, getattr(callback, "__dict__", {}).values())
    if wrote(callback) or any(map(wrote, held)):
        return True
    return isinstance(callback, list) and any(map(is_behind, callback))


def has_wrapper(module: nn.Module, *, is_root: bool) -> bool:
    """Tells whether the module has a `forward` of its own, other than one that trainers leave."""
    return patching.has_own_forward(module) and not (is_root and is_only_passed_on(module))


def can_reach(cache: Any, model: nn.Module) -> bool:
    """Tells whether the cache is the caller's, is kept on the model, or will pass by a hook."""
    hooks = (hook for module in model.modules() for hook in module_hooks.of_user(module))
    return (
        id(cache) not in private_caches
        or any(each is cache for each in vars(model).values())
        or module_hooks.are_on_all_modules()
        or not all(map(module_hooks.is_fsdp2s, hooks))
    )
