"""Puts traceable functions in the place of a model's experts, 4-bit layers and attention."""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn

from warpfit._core.errors import ArgumentError
from warpfit._export import experts
from warpfit._export.linear import quantized_linear
from warpfit._hf import names
from warpfit._hf.adapters import bitsandbytes
from warpfit._ops.gate import Gate, fitted
from warpfit._ops.quantized import Weight4Bit

_IMPLEMENTATION = "warpfit_export"
# They are found before a trace, in which no probe could run.
_gates = weakref.WeakKeyDictionary[nn.Module, Gate | None]()


def configs_of(model: nn.Module) -> list[Any]:
    """Returns the configuration of each part of the model, once."""
    held = (vars(each).get("config") for each in model.modules())
    return list({id(x): x for x in held if hasattr(x, names.ATTENTION_IMPLEMENTATION)}.values())


@contextlib.contextmanager
def configured(model: nn.Module, setting: str, value: str) -> Iterator[None]:
    """Chooses an implementation in every configuration that has the setting."""
    before = [
        (each, getattr(each, setting)) for each in configs_of(model) if hasattr(each, setting)
    ]
    try:
        for config, _ in before:
            setattr(config, setting, value)
        yield
    finally:
        for config, chosen in before:
            setattr(config, setting, chosen)


@contextlib.contextmanager
def installed(model: nn.Module) -> Iterator[None]:
    """Makes a model traceable for as long as the context lasts."""
    with contextlib.ExitStack() as stack:
        if any(hasattr(each, names.EXPERTS_IMPLEMENTATION) for each in configs_of(model)):
            interface = importlib.import_module("transformers.integrations.moe").ExpertsInterface
            interface.register(_IMPLEMENTATION, _experts)
            _gates.update(
                (each, _gate_of(each)) for each in model.modules() if names.is_experts(each)
            )
            stack.enter_context(configured(model, names.EXPERTS_IMPLEMENTATION, _IMPLEMENTATION))
        kinds = {getattr(each, names.ATTENTION_IMPLEMENTATION) for each in configs_of(model)}
        if not kinds <= {"sdpa", "eager", None}:
            stack.enter_context(configured(model, names.ATTENTION_IMPLEMENTATION, "sdpa"))
        for kind in ("sdpa", "eager") if kinds else ():
            stack.enter_context(_windows_always_masked(kind))
        for path, module in model.named_modules():
            lineage = (f"{each.__module__}.{each.__qualname__}" for each in type(module).__mro__)
            if names.LINEAR_4BIT_CLASS in lineage:
                forward = functools.partial(_quantized, module, _weight_of(path, module))
                stack.enter_context(mock.patch.object(module, "forward", forward))
        yield


@contextlib.contextmanager
def _windows_always_masked(kind: str) -> Iterator[None]:
    """Stock leaves a mask out while the tokens fit its window, which would bound their number."""
    interface = importlib.import_module("transformers").AttentionMaskInterface
    stock = interface()[kind]

    def mask(*args: Any, **given: Any) -> Any:
        if given.get("local_size") is not None:
            given |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return stock(*args, **given)

    interface.register(kind, mask)
    try:
        yield
    finally:
        interface.register(kind, stock)


def _gate_of(module: Any) -> Gate | None:
    """Describes the experts' activation, unless it is of an unknown kind."""
    if module.has_gate:
        with contextlib.suppress(RuntimeError):  # It has tensors of its own, on a GPU.
            width = module.gate_up_proj.shape[1 + module.is_transposed]
            return fitted(getattr(module, names.APPLY_GATE), width)
    return None


def _experts(module: Any, x: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
    def projection(name: str) -> experts.Projection:
        return getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None

    up = projection("gate_up_proj" if module.has_gate else "up_proj")
    own = getattr(module, names.APPLY_GATE if module.has_gate else "act_fn")
    activation: Any = _gates.get(module) or own
    return experts.mixture(
        x, (choices, scores), (up, projection("down_proj")), activation, module.is_transposed
    )


def _weight_of(path: str, module: Any) -> Weight4Bit:
    state = getattr(module.weight, names.QUANTIZATION_STATE, None)
    is_usual = state is not None and not getattr(state, names.REPACKED_FOR_CPU, False)
    if not is_usual or (weight := bitsandbytes.described(module.weight, state)) is None:
        raise ArgumentError(
            f"{path} keeps its 4-bit weights in an unknown layout. On a CPU, export a model before "
            "its first call, which repacks them"
        )
    return weight


def _quantized(module: Any, weight: Weight4Bit, x: Tensor) -> Tensor:
    # At its first call, a layer without a dtype of its own takes that of its input.
    dtype = module.compute_dtype if getattr(module, names.COMPUTE_DTYPE_IS_SET) else x.dtype
    bias = None if module.bias is None else module.bias.to(dtype)
    return quantized_linear(x.to(dtype), weight, bias).to(x.dtype)
