"""Stands for Transformers' stacked experts, and for PEFT's adapters on their parameters."""

import copy
import functools
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from warpfit._compat import modules
from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._core import switch
from warpfit._hf import names, patching
from warpfit._ir.calls import EXPERTS
from warpfit._ops import experts
from warpfit._ops.gate import Gate, fitted
from warpfit._ops.grouped import has_kernels
from warpfit._trace.guards import STOCKS
from warpfit._trace.objects import is_proxy, reader_of, real_of

if TYPE_CHECKING:
    from warpfit._trace.guards import Source
    from warpfit._trace.tracer import Tracer

_PROBED_WIDTH, _PROBED_TOKENS = 8, 5


class _Adapted(NamedTuple):
    """Stands for a stack of weights to which PEFT would add `left @ right`."""

    weight: Tensor
    left: Tensor
    right: Tensor


class _Unserved(Exception):
    """Gives the reason why the experts' own steps are traced, which seldom succeeds."""


def of_function(tracer: "Tracer", function: Any, source: "Source", traced: Any) -> Any:
    """Returns what traced code gets for a function: a stand-in if it is one of the two."""
    real = STOCKS.get(function, function)
    home = real.__globals__.get("__name__")
    if (home, real.__code__.co_name) == (names.EXPERTS_MODULE, "forward"):
        stand_in: Any = functools.partial(_forward, tracer, function, source.variable, traced)
    elif f"{home}.{real.__qualname__}" == f"{names.PARAMETER_WRAPPER}.forward":
        stand_in = functools.partial(_with_adapter, traced)
    else:
        return traced
    return lambda *args, **kwargs: stand_in(*args, **kwargs)  # It must bind as a method does.


def implementation_of(forward: Any, module: nn.Module) -> Any:
    """Returns the function that `forward` would call, unless it has shards. Guards call this."""
    if names.is_parallel(module):
        return None
    forward = STOCKS.get(forward, forward)
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__, strict=True))
    table, own = (cells[name].cell_contents for name in names.EXPERTS_CELLS)
    return table.get(getattr(module.config, names.EXPERTS_IMPLEMENTATION), own)


def _forward(
    tracer: "Tracer",
    real: Any,
    variable: str,
    traced: Any,
    module: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    try:
        if kwargs or len(args) != 3 or not is_proxy(module):
            raise _Unserved("they are called in an unknown way")
        return _typed_call(tracer, _implementation(tracer, real, variable, module), module, *args)
    except _Unserved as reason:
        blame = f"its experts have no kernel, since {reason}"
    with tracer.blaming(blame):
        return traced(module, *args, **kwargs)


def _implementation(tracer: "Tracer", forward: Any, variable: str, module: Any) -> Any:
    function, own = implementation_of(forward, real_of(module)), reader_of(module).source.variable
    found = tracer.guards.fetch(f"import_module({__name__!r}).implementation_of({variable}, {own})")
    if tracer.guards.outcome(f"{found} is None", function is None):
        tracer.refuse("its experts are spread over several GPUs")
    tracer.guards.same(found, function)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if home.partition(".")[0] not in names.LIBRARIES:
        raise _Unserved("they run a function that is not Transformers' own")
    return function


def _typed_call(
    tracer: "Tracer", implementation: Any, module: Any, x: Tensor, choices: Tensor, scores: Tensor
) -> Tensor:
    for name, (usual, reason) in names.EXPERTS_SETTINGS.items():
        if bool(getattr(module, name, usual)) != usual:
            raise _Unserved(reason)
    first, last = (_projection(module, name) for name in names.EXPERTS_WEIGHTS)
    is_transposed, dtype = bool(module.is_transposed), first.weight.dtype
    _require_usual(x, choices, scores, first, last, is_transposed)
    if module.num_experts != len(first.weight):
        raise _Unserved("they have more weights than experts")
    gate = _gate(tracer, module, x.new_empty(2, first.weight.shape[1 + is_transposed], dtype=dtype))
    with tracer.outside():
        if not _agrees(implementation, real_of(module), gate):
            raise _Unserved("they compute something other than gated MLPs")
    # A class's own loop also checks its choices, and gives its result the strides of x.
    is_loop = implementation.__globals__["__name__"] != names.EXPERTS_MODULE
    if is_loop and not x.is_contiguous():
        raise _Unserved("their input is not contiguous")
    operands = x.to(dtype), choices, scores, None, tuple(first), tuple(last)
    step = tracer.call(EXPERTS, experts.experts, *operands, tuple(gate), is_transposed)
    step.meta["checked_count"] = is_loop and len(first.weight)
    return tracer.result(step, None, x.shape, dtype, x.device).to(x.dtype)


def _projection(module: Any, name: str) -> experts.Projection:
    if name not in modules.parameters(real_of(module)):
        raise _Unserved(f"{name} is not a plain parameter")
    bias = getattr(module, names.EXPERTS_BIAS.format(name)) if module.has_bias else None
    weight = getattr(module, name)
    weight, *factors = weight if type(weight) is _Adapted else (weight,)
    return experts.Projection(weight, bias, *factors)


def _require_usual(
    x: Tensor, choices: Tensor, scores: Tensor, first: Any, last: Any, is_transposed: bool
) -> None:
    parameters = [each for each in (*first, *last) if isinstance(each, Tensor)]
    dtype, device = first.weight.dtype, x.device
    if {each.dtype for each in parameters} != {dtype} or dtype not in KERNEL_DTYPES:
        raise _Unserved("their weights are quantised, or differ in dtype")
    if {each.device for each in (choices, scores, *parameters)} != {device}:
        raise _Unserved("their weights are on another device")
    shapes = [
        each.weight.mT.shape if is_transposed else each.weight.shape for each in (first, last)
    ]
    count, width, inner = shapes[1] if len(shapes[1]) == 3 else (0, 0, 0)
    is_mlp = shapes[0] == (count, 2 * inner, width) and 0 < count <= experts.MOST_EXPERTS
    is_routed = choices.dim() == 2 and choices.shape == scores.shape and choices.shape[1] > 0
    is_typed = choices.dtype is torch.int64 and {scores.dtype, x.dtype} <= {*KERNEL_DTYPES}
    if not (is_mlp and is_routed and is_typed and x.shape == (choices.shape[0], width)):
        raise _Unserved("they are given unusual shapes")
    if not has_kernels(dtype, device, (width, inner)):
        raise _Unserved(f"this GPU's tensor cores do not take their {dtype} or their widths")


def _gate(tracer: "Tracer", module: Any, both: Tensor) -> Gate:
    """The trace of the activation is dropped, but leaves the guards on all that it has read."""

    def count_tensors() -> int:
        return sum(isinstance(real, Tensor) for real, *_ in tracer.met.values())

    before, width = count_tensors(), int(both.shape[1])
    getattr(module, names.APPLY_GATE)(both)
    gate = None
    if count_tensors() == before:
        with tracer.outside(), switch.suspended():
            gate = fitted(getattr(real_of(module), names.APPLY_GATE), width)
    if gate is None:
        raise _Unserved("their activation is no gated SiLU or GELU")
    return gate


def _agrees(implementation: Any, module: Any, gate: Gate) -> bool:
    """Tells whether the function computes the op, on a narrow copy of the experts."""

    def probe(sample: patching.Sample) -> tuple[Tensor, Tensor]:
        count, *sizes = getattr(module, names.EXPERTS_WEIGHTS[1]).shape
        inner, twin = sizes[not module.is_transposed], copy.copy(module)
        vars(twin).update({name: {} for name in modules.TABLES[:2]})
        shapes, projections = ((2 * inner, _PROBED_WIDTH), (_PROBED_WIDTH, inner)), []
        for name, shape in zip(names.EXPERTS_WEIGHTS, shapes, strict=True):
            weight = (
                sample(count, *(shape[::-1] if module.is_transposed else shape)) / shape[1] ** 0.5
            )
            bias = sample(count, shape[0]) if module.has_bias else None
            vars(twin).update({name: weight, names.EXPERTS_BIAS.format(name): bias})
            projections.append(experts.Projection(weight, bias))
        x = sample(_PROBED_TOKENS, _PROBED_WIDTH)
        scores, choices = sample(_PROBED_TOKENS, count).topk(min(2, count))
        operands = experts.Operands(x, choices, scores, None, *projections)
        ours = experts.reference(operands, gate, module.is_transposed)
        return implementation(twin, x, choices, scores), ours

    return patching.passes(experts.SUBJECT, probe)


def _with_adapter(traced: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PEFT parametrizes the weight for the time of a call. A trace is handed the same instead."""
    is_disabled, is_merged = wrapper.disable_adapters, wrapper.merged
    if "adapter_names" in kwargs or (is_disabled and is_merged):
        return traced(wrapper, *args, **kwargs)
    active = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if is_disabled or is_merged or not active:
        return wrapper.base_layer(*args, **kwargs)
    base, weight = reader_of(wrapper.get_base_layer()), wrapper.get_param()
    if names.is_experts(base.real) and wrapper.parameter_name in names.EXPERTS_WEIGHTS:
        factors = [wrapper.get_delta_factors(name) for name in active]
        lefts = [left if scale == 1 else left * scale for left, _, scale in factors]
        rights = [right for _, right, _ in factors]
        joined = (torch.cat(lefts, 2), torch.cat(rights, 1)) if factors[1:] else (*lefts, *rights)
        weight = _Adapted(weight, *joined)
    else:
        weight = weight + functools.reduce(operator.add, map(wrapper.get_delta_weight, active))
    base.overrides[wrapper.parameter_name] = weight
    try:
        return wrapper.base_layer(*args, **kwargs)
    finally:
        del base.overrides[wrapper.parameter_name]
