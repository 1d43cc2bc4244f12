"""Finds the user's own code in a model or a call of generate(), and what that code can see."""

import functools
import inspect
import itertools
import pkgutil
import sys
import weakref
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn
from torch.nn import functional

from warpfit._compat import module_hooks
from warpfit._hf import names, patching
from warpfit._hf.hooks import is_only_passed_on

_KNOWN_PACKAGES = sys.stdlib_module_names.union(names.THEIR_HELPERS)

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


class Callees:
    """Watches what a library's function calls: in its own file, and in `torch.nn.functional`."""

    def __init__(self, function: Any) -> None:
        self._places: dict[tuple[int, str], dict[str, Any]] = {}
        self._seen: list[Any] = []
        self._patches: dict[str, Any] = {}
        self._add(inspect.unwrap(function))

    def _add(self, function: Any) -> None:
        if not isinstance(function, FunctionType):
            return
        scopes = function.__globals__, vars(functional)
        for scope, name in itertools.product(scopes, function.__code__.co_names):
            if callable(found := scope.get(name)) and (id(scope), name) not in self._places:
                self._places[id(scope), name] = scope
                if getattr(found := inspect.unwrap(found), "__globals__", None) is scopes[0]:
                    self._add(found)

    def patches(self) -> dict[str, Any]:
        """Returns those that the user has replaced, by name."""
        now = [scope.get(name) for (_, name), scope in self._places.items()]
        if now != self._seen:
            pairs = zip(self._places, now, strict=True)
            self._patches = {name: each for (_, name), each in pairs if is_patch(each)}
            self._seen = now
        return self._patches


callees_of = functools.lru_cache(maxsize=1024)(Callees)


def is_patch(found: Any) -> bool:
    """Tells whether it is a function or a callable object that no known library has made."""
    if not isinstance(found, FunctionType):
        found = getattr(found, "__wrapped__", found)  # as of a cache
    if not callable(found) or isinstance(found, type | BuiltinFunctionType):
        return False
    package = getattr(found, "__globals__", {}).get("__name__", "").partition(".")[0]
    return package not in _KNOWN_PACKAGES and wrote(found)


def within(model: nn.Module) -> dict[str, Any]:
    """Returns the user's functions that the model's modules would run, by name. Hooks are none."""
    found = {}
    for kind in dict.fromkeys(type(module) for module in model.modules()):
        if wrote(forward := forward_of(kind)):
            found[f"{kind.__name__}.forward"] = forward
        else:
            found |= callees_of(forward).patches()
    attend = pkgutil.resolve_name(names.ATTENTION_IN_USE).get("sdpa")
    return found | ({"attention": attend} if wrote(attend) else callees_of(attend).patches())


def forward_of(kind: type) -> Any:
    """Returns a module class's `forward`. TorchScript's has none that can be read, so None."""
    return getattr(kind, "forward", None)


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
