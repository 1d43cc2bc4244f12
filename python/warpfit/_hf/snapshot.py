"""Notices changes to a model. A replay runs no Python, so it checks no program's guards."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from warpfit._compat import module_hooks
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._hf.names import ECHOED, QUANTIZATION_STATE, branches_on_positions

_PLAIN = frozenset((bool, int, float, str, type(None)))
_DEEPEST = 6  # Containers may hold themselves.


class Snapshot:
    """Walks all that a graph fixes: classes, settings, hooks, and where each tensor is.

    Its `facts` compare two calls of generate(), and keep no part of the model alive.
    """

    def __init__(self, model: nn.Module) -> None:
        self.facts: list[Any] = [module_hooks.are_on_all_modules()]
        self._containers: dict[int, Any] = {}
        self._tensors: list[Tensor] = []
        for module in model.modules():
            self.facts += type(module), type(module).forward
            if not branches_on_positions(module):
                own = vars(module)
                self._note_items(_what_matters(module), 0)
                tables = [own, *map(own.get, module_hooks.FORWARD_REGISTRIES)]
                tables += [getattr(own["config"], "__dict__", {})] if "config" in own else []
                self._containers.update(zip(map(id, tables), tables, strict=True))

    def watch(self) -> Callable[[], bool]:
        """Returns a test for any change from now on, which is quick enough for every token."""
        containers, tensors = list(self._containers.values()), self._tensors
        copies, addresses = [x.copy() for x in containers], list(map(Tensor.data_ptr, tensors))

        def has_changed() -> bool:
            try:
                is_same = containers == copies  # It looks no further if two are one object.
            except RuntimeError:  # Two tensors were compared.
                return True
            has_moved = list(map(Tensor.data_ptr, tensors)) != addresses
            return not is_same or has_moved or module_hooks.are_on_all_modules()

        return has_changed

    def _note_items(self, table: dict[Any, Any], depth: int) -> None:
        facts = self.facts
        for key, item in table.items():
            if type(item) in _PLAIN:
                facts.append((key, item))
            elif not isinstance(item, dict | set) or item:  # Most are empty hook tables.
                facts.append(key)
                self._note(item, depth + 1)

    def _note(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            place: Any = id(value)
            state = getattr(value, QUANTIZATION_STATE, None)
            if state is not None or (type(value) in PLAIN_TYPES and not value.is_sparse):
                place = value.data_ptr(), value.stride()
                self._tensors.append(value)
            self.facts.append((place, value.shape, value.dtype))
            while state is not None:  # With double quantisation it has one of its own.
                self._containers[id(vars(state))] = vars(state)
                self._note_items(vars(state), depth)
                state = state.state2
        elif isinstance(value, dict | list | tuple | set):
            if value and depth == 1 and not isinstance(value, tuple):
                self._containers[id(value)] = value
            if depth < _DEEPEST:
                items = value if isinstance(value, dict) else dict(enumerate(value))
                self._note_items(items, depth)
        elif not hasattr(type(value), "get_text_config"):
            is_code = callable(value)
            self.facts.append(id(getattr(value, "__func__", value)) if is_code else type(value))
        elif id(settings := vars(value)) not in self._containers:
            self._containers[id(settings)] = settings
            self._note_items(settings, 0)


def _what_matters(module: nn.Module) -> dict[str, Any]:
    """Leaves out an echo, and the hooks of which a trainer adds more at every step."""
    own = vars(module)
    simpler: dict[str, Any] = {ECHOED: None} if ECHOED in own else {}
    for name in filter(own.get, module_hooks.FORWARD_REGISTRIES):
        simpler[name] = dict(enumerate(module_hooks.of_user(module, (name,))))
    return own | simpler if simpler else own
