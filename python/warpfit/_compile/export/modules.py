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


class _Fit(NamedTuple):
    """Says how the model stood to the program when it was last looked at."""

    settings: Settings
    obstacle: str | None
    slots: list[tuple[dict[str, Any], str]]
    rebound: list[tuple[dict[str, Any], str]]


class _Guarded:
    """Runs a program behind its guards. It is no Module, whose attributes are slow to set."""

    def __init__(
        self, model: nn.Module, run: Run, signature: Signature, results: pytree.TreeSpec
    ) -> None:
        self._model, self._run, self._signature, self._results = model, run, signature, results
        self._subject, self._is_single = type(model).__name__, results.is_leaf()
        self._is_known: Callable[..., bool] = lambda *_: False
        for name in signature.state:
            _slot(model, name)  # It raises for a model of another build.
        self._fit = self._fitted()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not switch.enabled():
            return self._model(*args, **kwargs)
        fit = self._fit
        if not fit.settings.are_current():
            fit = self._fit = self._fitted()
        inputs = [holder.get(key) for holder, key in fit.slots]
        inputs += (*args, *kwargs.values()) if kwargs else args
        if obstacle := fit.obstacle or self._obstacle(inputs, kwargs):
            return self._as_stock(obstacle, args, kwargs)
        try:
            found = self._run(inputs)
        except FrozenError:
            raise
        except Error as error:  # The model's state changes only after the last kernel.
            obstacle = f"with a kernel that fails: {error}"
            result = self._as_stock(obstacle, args, kwargs)  # If it raises, the call is at fault.
            ledger.decline(self._subject, f"it was optimized {obstacle}", warn=True, calls=0)
            self._fit = fit._replace(obstacle=obstacle)
            return result
        if count := len(fit.rebound):
            for (holder, key), tensor in zip(fit.rebound, found[-count:], strict=True):
                holder[key] = tensor
            found = found[:-count]
        return found[0] if self._is_single else pytree.tree_unflatten(found, self._results)

    def _as_stock(self, obstacle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ledger.decline(self._subject, f"it was optimized {obstacle}")
        return self._model(*args, **kwargs)

    def _fitted(self) -> _Fit:
        model, signature = self._model, self._signature
        settings = Settings(model, signature.names)
        if settings.hooked:
            return _Fit(settings, f"without the hook on {settings.hooked}", [], [])
        if difference := settings.difference(signature.settings or {}):
            obstacle = f"when {difference}"
            ledger.decline(self._subject, f"it was optimized {obstacle}", warn=True, calls=0)
            return _Fit(settings, obstacle, [], [])
        if tuple(each.training for each in model.modules()) != signature.training:
            return _Fit(settings, "in another mode", [], [])
        slots, rebound = (
            [_slot(model, x) for x in names] for names in (signature.state, signature.rebound)
        )
        return _Fit(settings, None, slots, rebound)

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
