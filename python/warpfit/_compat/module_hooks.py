"""Finds the hooks that expect to see each call of a module.

Libraries leave hooks behind for their own bookkeeping. Whoever knows a library says which those
are, with `register`. Until then every hook counts as the user's.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.modules import module as _all_modules

FORWARD_REGISTRIES = ("_forward_pre_hooks", "_forward_hooks")
REGISTRIES = (*FORWARD_REGISTRIES, "_backward_pre_hooks", "_backward_hooks")

_Predicate = Callable[[Any], bool]
_bookkeeping: set[_Predicate] = set()
_idle: set[_Predicate] = set()


def register(*, is_bookkeeping: _Predicate, is_idle: _Predicate) -> None:
    """Adds a library's tests for `is_bookkeeping` and `any_is_busy`."""
    _bookkeeping.add(is_bookkeeping)
    _idle.add(is_idle)


def are_on_all_modules() -> bool:
    """Tells whether any hook is registered for all modules at once."""
    return bool(
        _all_modules._global_forward_hooks
        or _all_modules._global_forward_pre_hooks
        or _all_modules._global_backward_hooks
        or _all_modules._global_backward_pre_hooks
    )


def on_all_modules() -> list[Any]:
    """Returns the forward hooks that are registered for all modules at once."""
    before, after = _all_modules._global_forward_pre_hooks, _all_modules._global_forward_hooks
    return [*before.values(), *after.values()]


def see_forward(module: nn.Module) -> bool:
    """Tells whether the module has a forward hook, or all modules have a hook."""
    return bool(module._forward_hooks or module._forward_pre_hooks or are_on_all_modules())


def of(module: nn.Module, registries: tuple[str, ...] = REGISTRIES) -> list[Any]:
    """Returns the module's own hooks."""
    own = vars(module)
    return [hook for registry in registries if own[registry] for hook in own[registry].values()]


def of_user(module: nn.Module, registries: tuple[str, ...] = REGISTRIES) -> list[Any]:
    """Returns the module's own hooks that are more than a library's bookkeeping."""
    return [hook for hook in of(module, registries) if not is_bookkeeping(hook)]


def is_bookkeeping(hook: Any) -> bool:
    """Tells whether a library left the hook there, and it changes no value."""
    return any(test(hook) for test in _bookkeeping)


def any_is_busy(registry: Mapping[int, Any]) -> bool:
    """Tells whether any hook in the registry would do something if its module were called now."""
    for hook in registry.values():
        for is_idle in _idle:
            if is_idle(hook):
                break
        else:
            return True
    return False


def is_fsdp2s(hook: Any) -> bool:
    """Tells whether the hook is one with which `fully_shard` gathers and frees parameters."""
    return attribute(hook, "__module__").startswith("torch.distributed.fsdp.")


@contextlib.contextmanager
def suspended(module: nn.Module, is_meant: _Predicate) -> Iterator[None]:
    """Takes some of the module's forward hooks away, and then puts them back in their places."""
    saved = [(table, dict(table)) for table in map(vars(module).__getitem__, FORWARD_REGISTRIES)]
    for table, before in saved:
        for key in [key for key, hook in before.items() if is_meant(hook)]:
            del table[key]
    try:
        yield
    finally:
        for table, before in saved:
            kept = {key: hook for key, hook in before.items() if key in table or is_meant(hook)}
            hooks = kept | table
            table.clear()
            table.update(hooks)


def attribute(hook: Any, name: str) -> str:
    """Returns the hook's `__module__` or `__name__`, looking through a `functools.partial`."""
    return getattr(getattr(hook, "func", hook), name, None) or ""
