"""What a model's graph has frozen. A replay runs no Python, so it checks no program's guards."""

from typing import Any

from torch import Tensor, nn

from warpfit._compat import module_hooks
from warpfit._hf.generate.parts import branches_on_positions

# Multimodal models set this at each prompt. A step is given its positions, and only echoes it.
ECHOED = "rope_deltas"

_PLAIN = frozenset((bool, int, float, str, type(None)))
_DEEPEST = 6  # Containers may hold themselves.


def snapshot(model: nn.Module) -> list[Any]:
    """Classes, settings, hooks and where each tensor is. It keeps no part of the model alive."""
    facts: list[Any] = [module_hooks.are_on_all_modules()]
    configurations: set[int] = set()

    def note(value: Any, depth: int) -> None:
        if type(value) in _PLAIN:
            facts.append(value)
        elif isinstance(value, dict):
            if depth < _DEEPEST:
                for key, item in value.items():
                    if type(item) in _PLAIN:
                        facts.append((key, item))
                    elif not isinstance(item, dict | set) or item:  # Most are empty hook tables.
                        facts.append(key)
                        note(item, depth + 1)
        elif isinstance(value, Tensor):
            is_plain = type(value) in (Tensor, nn.Parameter) and not value.is_sparse
            place = (value.data_ptr(), value.stride()) if is_plain else id(value)
            facts.append((place, value.shape, value.dtype))
        elif isinstance(value, list | tuple | set):
            note(dict(enumerate(value)), depth)
        elif hasattr(type(value), "get_text_config"):
            if id(value) not in configurations:
                configurations.add(id(value))
                note(vars(value), 0)
        else:
            facts.append(id(getattr(value, "__func__", value)) if callable(value) else type(value))

    for module in model.modules():
        facts += type(module), type(module).forward
        if not branches_on_positions(module):
            own = vars(module)
            note(own | {ECHOED: None} if ECHOED in own else own, 0)
    return facts
