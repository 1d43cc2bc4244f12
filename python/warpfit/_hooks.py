"""The hooks that expect to see each call of a module, and those that libraries leave behind."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.modules import module as _all_modules

REGISTRIES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

_were_busy: weakref.WeakSet[Any] = weakref.WeakSet()


def are_on_all_modules() -> bool:
    return bool(
        _all_modules._global_forward_hooks
        or _all_modules._global_forward_pre_hooks
        or _all_modules._global_backward_hooks
        or _all_modules._global_backward_pre_hooks
    )


def of(module: nn.Module) -> Iterator[Any]:
    return (hook for registry in REGISTRIES for hook in vars(module)[registry].values())


def is_fsdp2s(hook: Any) -> bool:
    return _described(hook, "__module__").startswith("torch.distributed.fsdp.")


def is_transformers_own(hook: Any) -> bool:
    """Checkpointing leaves one on the embeddings, and a call for hidden states on each layer."""
    return _is_collector(hook) or _described(hook, "__name__").startswith(
        "make_inputs_require_grad"
    )


def any_is_busy(registry: Mapping[int, Any]) -> bool:
    """A collector does nothing until a caller asks for its kind of output."""
    return not all(map(_is_idle, registry.values()))


def is_only_autocast(model: nn.Module) -> bool:
    """Whether its own `forward` is its class's, as Accelerate wraps it for mixed precision."""
    own = vars(model)
    inner = getattr(own.get("_original_forward"), "__func__", None)
    wrapper = type(getattr(own["forward"], "__wrapped__", None))
    return inner is type(model).forward and wrapper.__name__ == "ConvertOutputsToFp32"


def _is_collector(hook: Any) -> bool:
    return _described(hook, "__module__") == "transformers.utils.output_capturing"


def _is_idle(hook: Any) -> bool:
    if not _is_collector(hook) or hook in _were_busy:
        return False
    try:
        kind = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents
        is_wanted = kind in (hook.__globals__["_active_collector"].get() or ())
    except (AttributeError, KeyError, TypeError, ValueError):  # Another release's.
        return False
    if is_wanted:
        # A checkpointed layer is recomputed after the request has ended, and must run as it did.
        _were_busy.add(hook)
    return not is_wanted


def _described(hook: Any, attribute: str) -> str:
    return getattr(getattr(hook, "func", hook), attribute, None) or ""
