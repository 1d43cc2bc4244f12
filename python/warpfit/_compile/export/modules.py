"""Calls a forward pass that was fused for one set of argument shapes, without Dynamo."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpfit._compat import module_hooks, modules, pytree
from warpfit._compat.fast_paths import likeness
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._compile.export.settings import Settings, attribute_names
from warpfit._core import ledger, switch
from warpfit._core.errors import ArgumentError, Error, FrozenError
from warpfit._ir.running import Run, allows_tf32, is_autocast_enabled

_is_grad_enabled = torch.is_grad_enabled


class Signature(NamedTuple):
    """Holds all that a program was made for, as plain data."""

    state: tuple[str, ...]  # the names of the model's tensors, which come first among its inputs
    rebound: tuple[str, ...]  # those that the model replaces, by the program's last results
    keywords: tuple[str, ...]
    inputs: tuple[Any, ...]  # each one's `described`
    training: tuple[bool, ...]
    uses_tf32: bool
    names: tuple[str, ...] = ()  # of the attributes and globals that the model's code reads
    settings: dict[str, str] | None = None  # without them, those of the model as it is given


def described(value: Any) -> Any:
    """Returns what a program fixes of an input, or an object that equals nothing."""
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, bool | int | float | str | None) else object()
    if type(value) not in PLAIN_TYPES or value.layout != torch.strided or value.is_nested:
        return object()
    strides = tuple(
        0 if size == 1 else step for size, step in zip(value.shape, value.stride(), strict=True)
    )
    return tuple(value.shape), strides, str(value.dtype), str(value.device)


def state_of(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yields each tensor's full name, the dictionary that holds it, and its key there."""
    for path, module in model.named_modules():
        for holder in _tables(module):
            for key, value in holder.items():
                if isinstance(value, Tensor):
                    yield f"{path}.{key}".removeprefix("."), holder, key


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    return [modules.parameters(module), modules.buffers(module), vars(module)]


def _slot(model: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """Finds where a tensor belongs. A plain attribute may be missing until the first call."""
    path, _, key = name.rpartition(".")
    try:
        module = model.get_submodule(path)
    except AttributeError:
        raise ArgumentError(f"the {type(model).__name__} has no tensor {name!r}") from None
    return next((table for table in _tables(module) if key in table), vars(module)), key


class Specialised(nn.Module):
    """Runs a program in a model's place, or the model itself if either it or the call differs."""

    def __init__(
        self, model: nn.Module, run: Run, signature: Signature, results: pytree.TreeSpec
    ) -> None:
        super().__init__()
        if signature.settings is None:
            state = {name.rpartition(".")[2] for name in signature.state}
            names = "forward", *attribute_names(model) - state
            signature = signature._replace(names=names, settings=Settings(model, names).described)
        self.model = model
        self.training = model.training
        self.signature, self.results, self._run = signature, results, run
        self._call = _Guarded(model, run, signature, results).call

    def __deepcopy__(self, memo: dict[int, Any]) -> "Specialised":
        """Makes a new one, since a plain copy would go on reading the original's tensors."""
        return Specialised(copy.deepcopy(self.model, memo), self._run, self.signature, self.results)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Module's own call takes as long as a launch.
        if module_hooks.see_forward(self):
            return super().__call__(*args, **kwargs)
        return self._call(args, kwargs)


class _Guarded:
    """Runs a program behind its guards. It is no Module, whose attributes are slow to set."""

    _settings: Settings  # as they were when the model was last looked at
    _misfit: str | None  # why the program did not fit it then

    def __init__(
        self, model: nn.Module, run: Run, signature: Signature, results: pytree.TreeSpec
    ) -> None:
        self._model, self._run, self._signature, self._results = model, run, signature, results
        self._subject, self._is_single = type(model).__name__, results.is_leaf()
        self._is_known: Callable[..., bool] = lambda *_: False
        self._find_slots()  # It raises for a model of another build.
        self._look_at_model()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not switch.enabled():
            return self._model(*args, **kwargs)
        if not self._settings.are_current():
            self._look_at_model()
        inputs = [holder.get(key) for holder, key in self._slots]
        inputs += (*args, *kwargs.values()) if kwargs else args
        if obstacle := self._misfit or self._obstacle(inputs, kwargs):
            return self._as_stock(obstacle, args, kwargs)
        try:
            found = self._run(inputs)
        except FrozenError:
            raise
        except Error as error:  # The model's state changes only after the last kernel.
            obstacle = f"with a kernel that fails: {error}"
            result = self._as_stock(obstacle, args, kwargs)  # If it raises, the call is at fault.
            ledger.decline(self._subject, f"it was optimized {obstacle}", warn=True, calls=0)
            self._misfit = obstacle
            return result
        if count := len(self._rebound):
            for (holder, key), tensor in zip(self._rebound, found[-count:], strict=True):
                holder[key] = tensor
            found = found[:-count]
        return found[0] if self._is_single else pytree.tree_unflatten(found, self._results)

    def _as_stock(self, obstacle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ledger.decline(self._subject, f"it was optimized {obstacle}")
        return self._model(*args, **kwargs)

    def _find_slots(self) -> None:
        self._slots = [_slot(self._model, name) for name in self._signature.state]
        self._rebound = [_slot(self._model, name) for name in self._signature.rebound]

    def _look_at_model(self) -> None:
        signature, misfit = self._signature, None
        settings = Settings(self._model, signature.names)
        if settings.hooked:
            misfit = f"without the hook on {settings.hooked}"
        elif difference := settings.difference(signature.settings or {}):
            misfit = f"when {difference}"
            ledger.decline(self._subject, f"it was optimized {misfit}", warn=True, calls=0)
        elif tuple(each.training for each in self._model.modules()) != signature.training:
            misfit = "in another mode"
        else:
            self._find_slots()
        # In this order, since another thread trusts the rest once the settings are current.
        self._misfit, self._settings = misfit, settings

    def _obstacle(self, inputs: list[Any], kwargs: dict[str, Any]) -> str | None:
        signature = self._signature
        if len(inputs) != len(signature.inputs) or tuple(kwargs) != signature.keywords:
            return "for other arguments"
        if signature.uses_tf32 and not allows_tf32("matmul"):
            return "in another mode"
        if _is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs):
            return "without gradients"
        if module_hooks.are_on_all_modules():
            return "without hooks on every module"
        if is_autocast_enabled():
            return "without autocast"
        if self._is_known(*inputs):
            return None
        if tuple(map(described, inputs)) != signature.inputs:
            return "for other arguments"
        if all(isinstance(each, Tensor) for each in inputs):
            self._is_known = likeness(inputs)
        return None
