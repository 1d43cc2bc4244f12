"""Keeps track of what a step uses besides its arguments: modules, optimizers and gradients.

A replay runs no Python. So all that the step's Python reads from these is checked before a replay,
and the gradients that it would leave are put in place afterwards.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from warpfit._compat import modules
from warpfit._core.context import scoped
from warpfit._core.errors import Declined
from warpfit._replay.threads import Spy

Gradients = Sequence[Tensor | None]

_training, _requires_grad, _grad = map(attrgetter, ("training", "requires_grad", "grad"))

# A hook on all modules would keep every thread's layers from being fused.
_module_calls = Spy(nn.Module, "__call__")
_backward_calls = Spy(torch.autograd, "backward")
_scheduler_steps = Spy(LRScheduler, "step")
# Where this thread's watch notes the optimizers that take a step.
_stepped: ContextVar[dict[int, Optimizer] | None] = ContextVar("warpfit_stepped", default=None)


@dataclass
class Observation:
    """Says what a step did in its warm-up."""

    ran_backward: bool = False
    changed_rates: bool = False


class StepState:
    """Keeps the modules and optimizers that a step has been seen to use."""

    def __init__(self) -> None:
        self._modules: dict[int, nn.Module] = {}
        self._optimizers: dict[int, Optimizer] = {}
        self._tensor_tables: list[dict[str, Any]] = []
        self.parameters: list[Tensor] = []
        # Outside the graphs' pool, where gradients are safe from the replay of another graph.
        self._kept_gradients: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[Observation]:
        """Learns which modules and optimizers the code inside uses."""
        seen, rates = Observation(), self._rates()

        def on_module(module: nn.Module, *_: object) -> None:
            self._modules.update((id(part), part) for part in module.modules())

        _hook_optimizers()
        with (
            scoped(_stepped, self._optimizers),
            _module_calls.telling(on_module),
            _backward_calls.telling(lambda *_: setattr(seen, "ran_backward", True)),
            _scheduler_steps.telling(lambda *_: setattr(seen, "changed_rates", True)),
        ):
            yield seen
        seen.changed_rates |= rates != self._rates()[: len(rates)]
        tables = [*map(modules.parameters, self._modules.values())]
        parameters: list[Tensor] = [p for table in tables for p in table.values() if p is not None]
        self._tensor_tables = [*filter(None, map(modules.buffers, self._modules.values()))]
        self._tensor_tables += filter(None, tables)
        parameters += [p for group in self._groups() for p in group["params"]]
        self.parameters = list({id(p): p for p in parameters}.values())

    def check(self, seen: Observation, device: torch.device) -> None:
        """Raises Declined if a replay would leave out some of the step's work."""
        if seen.changed_rates:
            raise Declined("it changes a learning rate: step the scheduler outside it")
        if any(isinstance(m, nn.parallel.DistributedDataParallel) for m in self._modules.values()):
            raise Declined("it uses DistributedDataParallel")
        for parameter in self.parameters:
            if type(parameter) not in (nn.Parameter, Tensor):
                raise Declined(f"a parameter is a {type(parameter).__qualname__}")
            if parameter.device != device:
                raise Declined(f"it uses both {device} and {parameter.device}")
        for optimizer in self._optimizers.values():
            values = [value for state in optimizer.state.values() for value in state.values()]
            if any(x is not None and getattr(x, "device", None) != device for x in values):
                name = type(optimizer).__name__
                raise Declined(f"{name} counts on the host unless it is fused or capturable")

    def placement(self) -> list[object]:
        """Returns what every graph has built in. When it changes they are all out of date."""
        tensors = [t for table in self._tensor_tables for t in table.values() if t is not None]
        facts: list[object] = [*map(Tensor.data_ptr, tensors + self.parameters)]
        for optimizer in self._optimizers.values():
            facts += (_identity(optimizer.state), len(optimizer.state))
        for group in self._groups():
            skipped = ("params", "lr") if _takes_rate_from_device(group) else ("params",)
            facts.append([_setting(value) for name, value in group.items() if name not in skipped])
        return facts

    def mode(self) -> Hashable:
        """Returns what a job switches back and forth, so that each value gets graphs of its own."""
        return (
            bytes(map(_training, self._modules.values())),
            bytes(map(_requires_grad, self.parameters)),
            bytes([grad is None for grad in self.gradients()]),
        )

    def gradients(self) -> Gradients:
        return list(map(_grad, self.parameters))

    def set_gradients(self, gradients: Gradients) -> None:
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def reserve_gradients(self) -> None:
        """Makes a lasting place for each gradient that there is now."""
        for parameter, gradient in zip(self.parameters, self.gradients(), strict=True):
            if gradient is not None:
                self._kept_gradients.setdefault(id(parameter), gradient)

    def move_gradients_home(self) -> None:
        """Moves each gradient to its lasting place, which is where graphs read and write it."""
        for parameter, gradient in zip(self.parameters, self.gradients(), strict=True):
            if gradient is None or gradient is (kept := self._kept_gradients.get(id(parameter))):
                continue
            if kept is None or gradient.is_sparse:
                raise Declined("its gradients are sparse, or not the same ones at each call")
            parameter.grad = kept.copy_(gradient)

    def forget_gradients(self) -> None:
        self._kept_gradients.clear()

    def new_rates(self, device: torch.device) -> "Rates":
        return Rates([group for group in self._groups() if _takes_rate_from_device(group)], device)

    def _groups(self) -> list[dict[str, Any]]:
        return [
            group for optimizer in self._optimizers.values() for group in optimizer.param_groups
        ]

    def _rates(self) -> list[object]:
        return [_setting(group.get("lr")) for group in self._groups()]


class Rates:
    """Keeps learning rates on the device, where a graph reads what a scheduler has set."""

    def __init__(self, groups: list[dict[str, Any]], device: torch.device) -> None:
        self._rates = [(g, torch.zeros((), dtype=torch.float32, device=device)) for g in groups]

    def upload(self) -> None:
        for group, rate in self._rates:
            rate.fill_(group["lr"].reshape(()) if isinstance(group["lr"], Tensor) else group["lr"])

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.upload()
        originals = [
            {name: group[name] for name in ("lr", "capturable")} for group, _ in self._rates
        ]
        for group, rate in self._rates:
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for (group, _), original in zip(self._rates, originals, strict=True):
                group.update(original)


def _identity(value: object) -> tuple[int, object]:
    """Compares by identity, and keeps the object from passing its identity on."""
    return id(value), value


def _takes_rate_from_device(group: dict[str, Any]) -> bool:
    return "capturable" in group and bool(group["capturable"] or group.get("fused"))


def _setting(value: object) -> object:
    if isinstance(value, Tensor):
        return value.tolist() if value.is_cpu else _identity(value)
    return [*map(_setting, value)] if isinstance(value, tuple | list) else value


@functools.cache
def _hook_optimizers() -> None:
    """Adds a hook for good: to remove one would break another thread's loop over the hooks."""

    def tell(optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and (stepped := _stepped.get()) is not None:
            stepped[id(optimizer)] = optimizer

    register_optimizer_step_pre_hook(tell)
