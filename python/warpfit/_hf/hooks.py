"""Recognises the hooks and wrappers that Transformers, Accelerate and TRL leave on a model."""

from types import FunctionType
from typing import Any

from torch import nn

from warpfit._compat import module_hooks

# These add autocast, or an argument that generate() does not give. Each has what it wraps under
# this name.
_WRAPPERS: dict[tuple[str | None, str], str] = {
    ("accelerate.utils.operations", "forward"): "model_forward",
    ("torch.amp.autocast_mode", "decorate_autocast"): "func",
    ("trl.trainer.utils", "_fused_forward"): "original_forward",
}


def install() -> None:
    """Tells the layers below which hooks are Transformers' own."""
    module_hooks.register(is_bookkeeping=is_transformers_own, is_idle=_is_idle)


def is_transformers_own(hook: Any) -> bool:
    """Tells whether checkpointing or a call for hidden states left the hook there."""
    name = module_hooks.attribute(hook, "__name__")
    return _is_collector(hook) or name.startswith("make_inputs_require_grad")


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
        inner = _closed_over(function, _WRAPPERS.get(place))
        forward = getattr(inner, "model_forward", inner)  # Accelerate has an object in between.
    return False


def _closed_over(function: Any, name: str | None) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells[name].cell_contents if name in cells else None


def _is_collector(hook: Any) -> bool:
    return module_hooks.attribute(hook, "__module__") == "transformers.utils.output_capturing"


def _is_idle(hook: Any) -> bool:
    """A collector does nothing until a caller asks for its kind of output."""
    if not _is_collector(hook):
        return False
    collector = getattr(hook, "__globals__", {}).get("_active_collector")
    if collector is None or (kind := _closed_over(hook, "key")) is None:  # Another release's.
        return False
    return kind not in (collector.get() or ())
