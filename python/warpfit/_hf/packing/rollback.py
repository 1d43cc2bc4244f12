"""Takes back what a dry run does to the user's variables, objects, tensors and random generators.

The run itself sees the real ones, since a copy could hide a branch that mixes tokens. What it
does to a file, an iterator or a queue cannot be taken back.
"""

import contextlib
import itertools
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from warpfit._compat.modes import TorchDispatchMode
from warpfit._compat.pytree import tree_leaves
from warpfit._compat.schemas import is_random, named_arguments, schema
from warpfit._hf.packing.reach import Reach, attributes, slots

# An OrderedDict is a dict that keeps a second list of its keys, so it comes first.
_REFILLS: dict[Any, Callable[[Any, list[Any]], object]] = {
    OrderedDict: lambda table, items: [OrderedDict.__setitem__(table, *each) for each in items],
    dict: dict.update,
    list: list.extend,
    deque: deque.extend,
    set: set.update,
}


@contextlib.contextmanager
def afterwards(reach: Reach) -> Iterator[None]:
    """Restores all within reach when the block ends, and each real tensor that the block writes."""
    with contextlib.ExitStack() as undo:
        for each in reach.objects:
            _save_variables(each, reach, undo)
            _save_contents(each, undo)
        if reach.names:  # Only the user's code touches these.
            undo.callback(random.setstate, random.getstate())
            _save_numpy(reach.objects, undo)
        with _RealEffects(undo):
            yield


class _RealEffects(TorchDispatchMode):
    """Saves each tensor with memory that an op writes, and each generator that an op draws from."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._undo = undo

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        declared, given = schema(op).arguments, named_arguments(op, args, kwargs)
        written = [given[x.name] for x in declared if x.alias_info and x.alias_info.is_write]
        for each in tree_leaves(written):
            if isinstance(each, Tensor) and not each.is_meta:
                self._undo.callback(torch.inference_mode()(each.detach().copy_), each.clone())
        if is_random(op):
            self._save_generator(given)
        return op(*args, **kwargs or {})

    def _save_generator(self, given: dict[str, Any]) -> None:
        devices = (each.device for each in given.values() if isinstance(each, Tensor))
        device = given.get("device") or next(devices, torch.device("cpu"))
        if (generator := given.get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        elif device.type != "meta":
            self._undo.enter_context(torch.random.fork_rng([device] * (device.type == "cuda")))


def _save_variables(value: Any, reach: Reach, undo: contextlib.ExitStack) -> None:
    """Saves an object's attributes, and a function's globals and cells."""

    def save(owner: Any, names: set[str] | None = reach.names) -> None:
        undo.callback(_rebind, owner, dict(_table(owner)), names)

    kind = type(value)
    if issubclass(kind, type):
        save(value)
    elif kind is FunctionType and reach.is_users(value):
        save(vars(value))
        save(value.__globals__)
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
    elif issubclass(kind, ModuleType):
        if reach.is_users(value):
            save(vars(value))
    else:
        # In a library's object, what the user does not name may be another thread's to change.
        save(attributes(value), None if reach.is_users(kind) else reach.names)
        for slot in slots(kind, reach.names):
            with contextlib.suppress(AttributeError):  # The slot is empty.
                undo.callback(slot.__set__, value, slot.__get__(value))


def _table(owner: Any) -> Any:
    return vars(owner) if isinstance(owner, type) else owner


def _rebind(owner: Any, before: dict[str, Any], names: set[str] | None) -> None:
    """Restores these names, or all, in a class or in a table of variables."""
    now, is_class = _table(owner), isinstance(owner, type)
    held = now.keys() | before
    for name in held if names is None else held & names:
        if name not in before:
            if not issubclass(type(now[name]), ModuleType):  # An import binds its name only once.
                (type.__delattr__ if is_class else operator.delitem)(owner, name)
        elif name not in now or now[name] is not before[name]:
            (type.__setattr__ if is_class else operator.setitem)(owner, name, before[name])


def _save_contents(value: Any, undo: contextlib.ExitStack) -> None:
    """Saves what a container or a random generator holds."""
    kind = type(value)
    if base := next((base for base in _REFILLS if issubclass(kind, base)), None):
        undo.callback(_refill, base, value, _items(base, value))
    elif kind is random.Random:
        undo.callback(value.setstate, value.getstate())


def _save_numpy(objects: list[Any], undo: contextlib.ExitStack) -> None:
    """Saves the arrays and generators among the objects, and NumPy's global generator."""
    import numpy as np  # Transformers needs it, but PyTorch and `warpfit.auto` do not.

    for each in np.random, *objects:
        if each is np.random or type(each) is np.random.RandomState:
            undo.callback(each.set_state, each.get_state(legacy=False))
        elif type(each) is np.random.Generator:
            undo.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
        elif type(each) is np.ndarray and each.flags.writeable:
            undo.callback(np.copyto, each, each.copy())


def _items(base: Any, container: Any) -> list[Any]:
    return list((base.items if issubclass(base, dict) else base.__iter__)(container))


def _refill(base: Any, container: Any, before: list[Any]) -> None:
    now = _items(base, container)
    flat = itertools.chain.from_iterable if issubclass(base, dict) else iter
    if len(now) != len(before) or any(map(operator.is_not, flat(now), flat(before))):
        base.clear(container)
        _REFILLS[base](container, before)
