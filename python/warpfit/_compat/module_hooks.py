"""The hooks that expect to see each call of a module, and those that libraries leave behind."""

from collections.abc import Mapping
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.modules import module as _all_modules

REGISTRIES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

# These add autocast, or an argument that generate() does not give. Each has what it wraps under
# this name.
_WRAPPERS: dict[tuple[str | None, str], str] = {
    ("accelerate.utils.operations", "forward"): "model_forward",
    ("torch.amp.autocast_mode", "decorate_autocast"): "func",
    ("trl.trainer.utils", "_fused_forward"): "original_forward",
}


def are_on_all_modules() -> bool:
    return bool(
        _all_modules._global_forward_hooks
        or _all_modules._global_forward_pre_hooks
        or _all_modules._global_backward_hooks
        or _all_modules._global_backward_pre_hooks
    )


def of(module: nn.Module) -> list[Any]:
    own = vars(module)
    return [hook for registry in REGISTRIES if own[registry] for hook in own[registry].values()]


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


def is_only_passed_on(model: nn.Module) -> bool:
    """Whether a `forward` of its own is its class's, in no wrappers but those of trainers."""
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
    return _described(hook, "__module__") == "transformers.utils.output_capturing"


def _is_idle(hook: Any) -> bool:
    if not _is_collector(hook):
        return False
    collector = getattr(hook, "__globals__", {}).get("_active_collector")
    if collector is None or (kind := _closed_over(hook, "key")) is None:  # Another release's.
        return False
    return kind not in (collector.get() or ())


def _described(hook: Any, attribute: str) -> str:
    return getattr(getattr(hook, "func", hook), attribute, None) or ""
