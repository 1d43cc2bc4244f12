"""The user's own code in a call of generate(), and what it can see or change between two tokens."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from warpfit._compat import module_hooks

_LIBRARIES = frozenset(("torch", "transformers", "peft", "warpfit"))
_CONTAINERS = (dict, list, set)

# By id, those that generate() made for itself. Any other cache may be in its caller's hands.
private_caches: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def wrote(code: Any) -> bool:
    """Whether a stranger wrote this function, one that it wraps, or this object's class."""
    function = getattr(code, "__func__", code)
    scope = getattr(function, "__globals__", None)  # Unlike `__module__`, no decorator copies it.
    home = type(code).__module__ if scope is None else scope.get("__name__", "")
    if home.partition(".")[0] not in _LIBRARIES:
        return True
    return scope is not None and hasattr(function, "__wrapped__") and wrote(function.__wrapped__)


def are_behind(callback: Any) -> bool:
    """Whether a streamer, a processor, a criterion or a list of them runs a stranger's code."""
    if callback is None:
        return False
    held = filter(callable, getattr(callback, "__dict__", {}).values())
    if wrote(callback) or any(map(wrote, held)):
        return True
    return isinstance(callback, list) and any(map(are_behind, callback))


def can_reach(cache: Any, model: nn.Module) -> bool:
    """Whether the cache is the caller's, is kept on the model, or will pass by a hook."""
    hooks = (hook for module in model.modules() for hook in module_hooks.of(module))
    return (
        id(cache) not in private_caches
        or any(each is cache for each in vars(model).values())
        or module_hooks.are_on_all_modules()
        or not all(map(module_hooks.is_bookkeeping, hooks))
    )


class Watch:
    """Notices a change to a model, as a snapshot would, but quickly enough for every token."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._tables = list({id(each): each for x in modules for each in _tables(x)}.values())
        self._copies = [each.copy() for each in self._tables]
        tensors = (
            x for each in modules for x in (*each._parameters.values(), *each.buffers(False))
        )
        self._tensors = [each for each in tensors if each is not None]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def sees_change(self) -> bool:
        try:
            is_same = self._tables == self._copies  # It looks no further if two are one object.
        except RuntimeError:  # Two tensors were compared.
            return True
        addresses = list(map(Tensor.data_ptr, self._tensors))
        return not is_same or addresses != self._addresses or module_hooks.are_on_all_modules()


def _tables(module: nn.Module) -> Iterator[Any]:
    own = vars(module)
    yield from (own, module._forward_pre_hooks, module._forward_hooks)
    yield from (each for each in own.values() if isinstance(each, _CONTAINERS) and each)
    if "config" in own:
        yield getattr(own["config"], "__dict__", {})
