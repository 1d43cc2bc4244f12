"""Chooses what a model's modules do in place of their `forward` while it takes a decoding step."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from warpfit._compat import module_hooks, modules
from warpfit._compile.layer.program import STOCK
from warpfit._compile.layer.region import Region, may_trace
from warpfit._core.errors import Declined
from warpfit._hf import names, user_code
from warpfit._hf.adapters import ADAPTERS
from warpfit._hf.generate.patience import Postponed
from warpfit._ops.linear import as_autocast, linear
from warpfit._trace.guards import STOCKS

Forward = Callable[..., Any]


@functools.cache
def _region(forward: Any) -> Region:
    return Region(forward, ADAPTERS, decodes=True)


def _layer(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = type(layer).forward
    result = _region(STOCKS.get(forward, forward)).run((layer, *args), kwargs)
    if result is STOCK:
        kind = Declined if may_trace.get() else Postponed
        raise kind(f"{type(layer).__name__} has no decoding program")
    return result


def _linear(module: nn.Linear, x: Tensor) -> Any:
    x, weight, bias = as_autocast(x, module.weight, module.bias)
    # A decoding kernel may read its weight before the cast of it has ended.
    return linear(x, [weight], [bias], decodes=weight is module.weight)


class Tables:
    """Makes rotary tables that depend on the length before each step, and outside its graph."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self._positions = inputs["position_ids"]
        self._calls: list[tuple[Callable[[], Any], tuple[Tensor, ...]]] = []
        self._used = 0

    @property
    def is_empty(self) -> bool:
        return not self._calls

    def refresh(self) -> None:
        """Makes the tables again in place, for the step's present positions."""
        for call, tables in self._calls:
            for table, fresh in zip(tables, call(), strict=True):
                table.copy_(fresh)

    def rewind(self) -> None:
        """Starts a step, whose calls get the tables in the order of the first step's."""
        self._used = 0

    def forward(self, module: nn.Module, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the tables of the step's next call. Of `x` they take only dtype and device."""
        if self._used == len(self._calls):
            tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
            if any(each is not self._positions for each in tensors):
                raise Declined("its rotary frequencies depend on positions that it computes")
            call = functools.partial(type(module).forward, module, x, *args, **kwargs)
            self._calls.append((call, tuple(table.clone() for table in call())))
        self._used += 1
        return self._calls[self._used - 1][1]


def forwards(model: nn.Module, tables: Tables) -> dict[nn.Module, Forward]:
    """Returns the overrides for a step. The rest runs as ever, and its kernels join the graph."""
    if module_hooks.are_on_all_modules():
        raise Declined("there are hooks on all modules")
    for name, module in model.named_modules():
        is_wrapped = user_code.has_wrapper(module, is_root=not name)
        if is_wrapped or module_hooks.of_user(module, module_hooks.FORWARD_REGISTRIES):
            raise Declined(f"{name or 'the model'} has hooks")
    return dict(_forwards(model, tables))


def _forwards(module: nn.Module, tables: Tables) -> Iterator[tuple[nn.Module, Forward]]:
    if isinstance(module, nn.ModuleList):
        for layer in module:
            yield from _layer_forwards(layer)
    elif user_code.wrote(type(module).forward):
        # A replay runs no Python, and only a trace shows that this has no effects of its own.
        if any(isinstance(part, nn.ModuleList) for part in module.modules()):
            raise Declined(f"{type(module).__name__} has its own forward around its layers")
        yield module, _layer
    elif names.branches_on_positions(module):
        yield module, tables.forward
    elif type(module) is nn.Linear and type(module.weight) is nn.Parameter:
        yield module, _linear
    else:
        for child in module.children():
            yield from _forwards(child, tables)


def _layer_forwards(layer: nn.Module) -> Iterator[tuple[nn.Module, Forward]]:
    if (inner := modules.checkpointed_by(layer)) is None:
        yield layer, _layer
    else:  # A step has no backward pass to save for.
        yield layer, lambda _, /, *args, **kwargs: inner(*args, **kwargs)
        yield from _layer_forwards(inner)
