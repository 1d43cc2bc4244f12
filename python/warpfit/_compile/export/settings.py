"""Describes what a trace bakes into a program: all that a model reads other than its state.

That is its modules' classes and attributes, and of the user's own code also the text, the defaults,
the closures and the globals. An installed library's code is known only by its name.
"""

import argparse
import enum
import functools
import hashlib
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import PurePath
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from warpfit._compat import module_hooks, modules
from warpfit._compile.export.provenance import (
    fingerprint,
    is_users,
    is_warpfits,
    names_in,
    unpatched,
)

_PLAIN = (
    *(type(None), int, float, complex, str, bytes, range, slice, enum.Enum, PurePath),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_BOOKKEEPING = frozenset(vars(nn.Module()))
_MISSING = "not there"


class _Read:
    """Lets what a function reads of an object be watched, as the items of a dictionary are."""

    def __init__(self, owner: Any, read: Callable[[Any, Any], Any] = getattr) -> None:
        self._owner, self._read = owner, read

    def __getitem__(self, key: Any) -> Any:
        return self._read(self._owner, key)


class Settings:
    """Describes a model's settings as they are now. Attributes count if they are among `names`."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self.described: dict[str, str] = {}
        self.hooked: str | None = None  # a module with a hook that has to be called
        self._names = frozenset(names)
        self._first_paths: dict[int, tuple[str, Any]] = {}
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._counted: list[Any] = []
        self._visit("model", model)
        self._visit("F", nn.functional)
        self._values = list(map(operator.getitem, self._holders, self._keys))
        self._counts = list(map(len, self._counted))

    def are_current(self) -> bool:
        """Tells quickly whether nothing that was described has been changed since."""
        try:
            return (
                list(map(len, self._counted)) == self._counts
                and list(map(operator.getitem, self._holders, self._keys)) == self._values
            )
        except Exception:  # An item is gone, or is an array whose `==` gives no truth value.
            return False

    def difference(self, made_for: Mapping[str, str]) -> str | None:
        """Words the first difference from an earlier description, if there is one."""
        for path in {**made_for, **self.described}:
            if (then := made_for.get(path, _MISSING)) != self.described.get(path, _MISSING):
                return f"{path} was {then}"
        return None

    def _watch(self, holder: Any, key: Any) -> Any:
        self._holders.append(holder)
        self._keys.append(key)
        return holder[key]

    def _items(self, path: str, holder: Any, keys: Iterable[Any]) -> None:
        for key in keys:
            self._visit(f"{path}.{key}", self._watch(holder, key))

    def _is_first(self, path: str, value: Any) -> bool:
        # The value is kept, so that no other gets its id.
        return self._first_paths.setdefault(id(value), (path, value))[0] == path

    def _visit(self, path: str, value: Any) -> None:
        value = unpatched(value)
        if isinstance(value, _PLAIN):
            self.described[path] = repr(value)
        elif isinstance(value, tuple):
            self.described[path] = f"a tuple of {len(value)}"
            for place, each in enumerate(value):
                self._visit(f"{path}.{place}", each)
        elif isinstance(value, type | ModuleType):
            self._namespace(path, value)
        elif not self._is_first(path, value):
            self.described[path] = f"the same as {self._first_paths[id(value)][0]}"
        elif isinstance(value, FunctionType) and is_users(value):
            self._function(path, value)
        elif isinstance(value, Tensor):  # A trace refuses any that is not the model's state.
            self.described[path] = "a tensor"
        elif hasattr(type(value), "tobytes"):
            content = self._watch(_Read(value, lambda array, _: array.tobytes()), None)
            self.described[path] = f"an array of {hashlib.sha256(content).hexdigest()[:16]}"
        elif isinstance(value, list | deque | dict | set | frozenset):
            self._container(path, value)
        else:
            self._object(path, value)

    def _container(self, path: str, value: Any) -> None:
        self._counted.append(value)
        if isinstance(value, set | frozenset):
            self.described[path] = f"the set {sorted(map(repr, value))}"
        elif isinstance(value, dict):
            self.described[path] = f"a dictionary of {list(value)}"
            self._items(path, value, list(value))
        else:
            self.described[path] = f"a list of {len(value)}"
            self._items(path, value, range(len(value)))

    def _function(self, path: str, function: FunctionType) -> None:
        code = self._watch(_Read(function), "__code__")
        self.described[path] = f"the code {fingerprint(code)}"
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if defaults:
            self._visit(f"{path}.defaults", defaults)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and cell != CellType():
                self._visit(f"{path}.{name}", self._watch(_Read(cell), "cell_contents"))
        scope = function.__globals__
        self._items(path, scope, sorted(names_in(code) & scope.keys()))

    def _namespace(self, path: str, owner: Any) -> None:
        """Visits a class or a Python module. Of a library's, only the user's patches count."""
        self.described[path] = owner.__name__.rpartition(".")[2]
        for each in getattr(owner, "__mro__", [owner]):
            if not self._is_first(path, each):
                continue
            members = vars(each)
            keys = sorted(self._names & members.keys())
            if is_users(each):
                self._counted += [members] * isinstance(each, type)
            else:
                if "forward" in members:
                    self._watch(members, "forward")
                keys = [key for key in keys if _is_patch(members[key])]
            self._items(
                f"{path}.{each.__name__}" if isinstance(each, type) else path, members, keys
            )

    def _object(self, path: str, value: Any) -> None:
        kind = type(value)
        for field in _WRAPPERS.get(kind, ()):
            self._visit(f"{path}.{field}", getattr(value, field))
        self._namespace(path, kind)
        fields = getattr(value, "__dict__", {})
        if isinstance(value, nn.Module):
            return self._module(path, value)
        if callable(value) and hasattr(value, "__name__"):
            self.described[path] = value.__name__
            if "__wrapped__" in fields and _is_patch(fields["__wrapped__"]):
                self._items(path, fields, ["__wrapped__"])
        is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
        if is_standard and not isinstance(value, SimpleNamespace | argparse.Namespace):
            return None
        self._counted.append(fields)
        # A library's config says in which dtype it was loaded. The state's own dtypes are guarded.
        names = self._names if is_standard or is_users(kind) else self._names - {"dtype"}
        self._items(path, fields, sorted(names & fields.keys()))
        slots = names & {*getattr(kind, "__slots__", ())}
        return self._items(path, _Read(value), sorted(x for x in slots if hasattr(value, x)))

    def _module(self, path: str, module: nn.Module) -> None:
        own, children = vars(module), modules.children(module)
        tables = modules.parameters(module), modules.buffers(module)
        hooks = [own[name] for name in module_hooks.FORWARD_REGISTRIES]
        self._counted += [own, children, *tables, *hooks]
        self._watch(own, "training")
        keys = sorted(x for x in self._names & own.keys() - _BOOKKEEPING if not is_warpfits(own[x]))
        state = [key for key in keys if isinstance(own[key], Tensor)]
        # A recurrent layer lists its parameters again.
        self._items(path, own, (x for x in keys if x not in state and "_flat_weight" not in x))
        for holder in tables:
            state += [key for key, value in holder.items() if value is not None]
            for key in holder.keys() - state:
                self._watch(holder, key)
        self.described[path] += f" of {[*sorted(state), *children]}"
        self._items(path, children, list(children))
        found = [self._watch(registry, key) for registry in hooks for key in registry]
        for place, hook in enumerate(x for x in found if not module_hooks.is_bookkeeping(x)):
            if type(hook).__module__.startswith("torch.nn.utils."):  # It only computes a weight.
                self._visit(f"{path}.hook{place}", hook)
            else:
                self.hooked = path


def _is_patch(member: Any) -> bool:
    return isinstance(member, FunctionType) and is_users(unpatched(member))


def attribute_names(model: nn.Module, kinds: type | tuple[type, ...] = object) -> set[str]:
    """Finds the names of its modules' public attributes of these kinds."""
    items = (item for module in model.modules() for item in vars(module).items())
    return {key for key, value in items if isinstance(value, kinds) and not key.startswith("_")}
