"""Recognises the hooks and wrappers that Transformers, Accelerate and TRL leave on a model."""

from types import FunctionType
from typing import Any

from torch import nn

from warpfit._compat import module_hooks
from warpfit._hf import names


def install() -> None:
    """Tells the layers below which hooks are Transformers' own."""
    module_hooks.register(is_bookkeeping=_is_bookkeeping, is_idle=_is_idle)


def is_only_passed_on(model: nn.Module) -> bool:
    """Tells whether a `forward` of its own is its class's, in no wrappers but those of trainers."""
    forward, of_class = vars(model)["forward"], [type(model).forward]
    while hasattr(of_class[-1], "__wrapped__"):  # Accelerate's unwrapping strips decorators too.
        of_class.append(of_class[-1].__wrapped__)
    while getattr(forward, "__self__", model) is model:
        function = getattr(forward, "__func__", forward)
        if function in of_class or not isinstance(function, FunctionType):
            return function in of_class
        place = function.__globals__.get("__name__"), function.__code__.co_name
        inner = _closed_over(function, names.FORWARD_WRAPPERS.get(place))
        forward = getattr(inner, names.ACCELERATE_FORWARD, inner)  # It has an object in between.
    return False


def _closed_over(function: Any, name: str | None) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells[name].cell_contents if name in cells else None


def _is_bookkeeping(hook: Any) -> bool:
    """Checkpointing leaves a hook on the embeddings, and a call for hidden states on each layer."""
    name = module_hooks.attribute(hook, "__name__")
    return _is_collector(hook) or name.startswith(names.INPUT_GRADIENTS_HOOK)


def _is_collector(hook: Any) -> bool:
    return module_hooks.attribute(hook, "__module__") == names.COLLECTOR_MODULE


def _is_idle(hook: Any) -> bool:
    """A collector does nothing until a caller asks for its kind of output."""
    if not _is_collector(hook):
        return False
    requests: Any = getattr(hook, "__globals__", {}).get(names.COLLECTOR_REQUESTS)
    kind = None if requests is None else _closed_over(hook, names.COLLECTOR_KIND)
    return kind is not None and kind not in (requests.get() or ())
