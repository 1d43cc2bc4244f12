"""What a model's modules do in place of their `forward` while it takes a decoding step."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from warpfit._compat import module_hooks
from warpfit._compile.program import STOCK
from warpfit._compile.region import Region
from warpfit._core.errors import Declined
from warpfit._hf.generate import user_code
from warpfit._hf.hooks import is_only_passed_on
from warpfit._ops import decoding
from warpfit._ops.linears import as_autocast
from warpfit._trace.guards import STOCKS

if TYPE_CHECKING:
    from warpfit._compile.build import Builder

Forward = Callable[..., Any]


class _DecodingRegion(Region):
    is_decoding = True

    def _new_builder(self) -> "Builder":
        from warpfit._compile.build import Builder
        from warpfit._compile.decode import translate

        return Builder(self.stock, translate)

    def subject(self, args: tuple[Any, ...]) -> str:
        return f"{super().subject(args)}, decoding"


@functools.cache
def _region(forward: Any) -> Region:
    return _DecodingRegion(forward, lambda: None)


def _layer(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    _require_no_casts(layer)
    forward = type(layer).forward
    result = _region(STOCKS.get(forward, forward)).run((layer, *args), kwargs)
    if result is STOCK:
        raise Declined(f"{type(layer).__name__} has no decoding program")
    return result


def _linear(linear: nn.Linear, x: Tensor) -> Tensor:
    _require_no_casts(linear)
    x, weight, bias = as_autocast(x, linear.weight, linear.bias)
    return decoding.project(x, [weight], [bias])


def _require_no_casts(module: nn.Module) -> None:
    """A graph would go on reading autocast's copy of a weight, or make it anew for each token."""
    for weight in module.parameters():
        kind = weight.device.type
        is_cast = torch.is_autocast_enabled(kind) and weight.dtype != torch.get_autocast_dtype(kind)
        if is_cast and weight.dim() > 1:
            raise Declined("autocast would cast its weights")


def branches_on_positions(module: nn.Module) -> bool:
    """Whether it makes rotary tables, and chooses their frequencies on the host."""
    kinds = vars(module).get("rope_type", "")
    each = kinds.values() if isinstance(kinds, dict) else [kinds]
    return any("dynamic" in kind or kind == "longrope" for kind in map(str, each))


class Tables:
    """The results of such modules, which are made before each step and outside its graph."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self._positions = inputs["position_ids"]
        self._calls: list[tuple[Callable[[], Any], tuple[Tensor, ...]]] = []
        self._served = 0

    @property
    def is_empty(self) -> bool:
        return not self._calls

    def refresh(self) -> None:
        for call, tables in self._calls:
            for table, fresh in zip(tables, call(), strict=True):
                table.copy_(fresh)

    def rewind(self) -> None:
        self._served = 0

    def serve(self, module: nn.Module, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Of `x` such a module takes only the dtype and the device."""
        if self._served == len(self._calls):
            tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
            if any(each is not self._positions for each in tensors):
                raise Declined("its rotary frequencies depend on positions that it computes")
            call = functools.partial(type(module).forward, module, x, *args, **kwargs)
            self._calls.append((call, tuple(table.clone() for table in call())))
        self._served += 1
        return self._calls[self._served - 1][1]


def forwards(model: nn.Module, tables: Tables) -> dict[nn.Module, Forward]:
    """Everything else in the model runs as it always does, and its kernels join the graph."""
    if module_hooks.are_on_all_modules():
        raise Declined("there are hooks on all modules")
    for name, module in model.named_modules():
        is_wrapped = _has_own_forward(module) and (name or not is_only_passed_on(model))
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        if is_wrapped or not all(map(module_hooks.is_bookkeeping, hooks)):
            raise Declined(f"{name or 'the model'} has hooks")
    return dict(_forwards(model, tables))


def _has_own_forward(module: nn.Module) -> bool:
    """Transformers 4 leaves the class's on a module from which it has collected outputs."""
    return module.forward != MethodType(type(module).forward, module)


def _forwards(module: nn.Module, tables: Tables) -> Iterator[tuple[nn.Module, Forward]]:
    if isinstance(module, nn.ModuleList):
        yield from ((layer, _layer) for layer in module)
    elif user_code.wrote(type(module).forward):
        # A replay runs no Python, and only a trace shows that this has no effects of its own.
        if any(isinstance(part, nn.ModuleList) for part in module.modules()):
            raise Declined(f"{type(module).__name__} has its own forward around its layers")
        yield module, _layer
    elif branches_on_positions(module):
        yield module, tables.serve
    elif type(module) is nn.Linear and type(module.weight) is nn.Parameter:
        yield module, _linear
    else:
        for child in module.children():
            yield from _forwards(child, tables)


@contextlib.contextmanager
def replaced(replacements: dict[nn.Module, Forward]) -> Iterator[None]:
    """Only for this thread: others may be running the same model."""
    owner = threading.get_ident()

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        chosen = replacements[module] if threading.get_ident() == owner else type(module).forward
        return chosen(module, *args, **kwargs)

    own = {module: vars(module).get("forward") for module in replacements}
    try:
        for module in replacements:
            vars(module)["forward"] = functools.partial(forward, module)
        yield
    finally:
        for module, original in own.items():
            if original is None:
                vars(module).pop("forward", None)
            else:
                vars(module)["forward"] = original
