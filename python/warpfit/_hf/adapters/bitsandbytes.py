"""Stands for bitsandbytes' Linear4bit, whose product becomes a Linear node on 4-bit weights."""

import inspect
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._compat import checkpoints, modes
from warpfit._compat.capture import capturing
from warpfit._compat.tensors import KERNEL_DTYPES
from warpfit._hf import names, patching
from warpfit._ir.calls import QUANTIZED_PRODUCT
from warpfit._ops.quantized import GROUP, Weight4Bit
from warpfit._trace.objects import Object, Reader

if TYPE_CHECKING:
    from warpfit._trace.guards import Source
    from warpfit._trace.tracer import Tracer

_SUBJECT = "4-bit weights"
_ROUNDING = 2**-6

_is_known: dict[Hashable, bool] = {}  # for each kind of weight that has been probed


def adapt(tracer: "Tracer", module: Any, source: "Source") -> Any:
    """Returns the module's proxy, which answers as any module's does but for its `forward`."""
    return Object(_Reader(tracer, module, source))


def weight_of(module: Any) -> Weight4Bit | None:
    """Describes the module's weight as it is now, if a program can serve it. Guards call this."""
    weight, bias, dtype = module.weight, module.bias, module.compute_dtype
    state = getattr(weight, names.QUANTIZATION_STATE, None)
    # The module's first call may still change its dtypes.
    is_set = getattr(module, names.COMPUTE_DTYPE_IS_SET)
    if not is_set or (bias is not None and bias.dtype is not dtype):
        checkpoints.note_first_call()
        return None
    if dtype not in KERNEL_DTYPES or state is None or getattr(state, names.REPACKED_FOR_CPU, False):
        return None
    if (found := described(weight, state)) is None:
        return None
    kind = state.quant_type, state.nested, found.block, found.codes.device
    if kind not in _is_known and not capturing(found.codes.device):
        _is_known[kind] = patching.passes(_SUBJECT, lambda _: (_agrees(module, found), True))
    return found if _is_known.get(kind) else None


def described(weight: Tensor, state: Any) -> Weight4Bit | None:
    """Describes packed codes and their `quant_state`, unless their layout is unknown."""
    nested: tuple[Tensor, ...] = ()
    if state.nested:
        if state.state2.blocksize != GROUP:
            return None
        nested = state.state2.code, state.state2.absmax, state.offset.view(1)
    with modes.without_torch_function():  # Its class would run Python for each step.
        codes = weight.detach().view(-1).view(torch.uint8)
    floats = state.code, *(nested or (state.absmax,))
    stored = codes, state.code, state.absmax, nested
    found = Weight4Bit(torch.Size(state.shape), state.blocksize, *stored, state.quant_type)
    is_whole = len(found.shape) == 2 and len(codes) == (found.numel() + 1) // 2
    is_usual = all(x.dtype is torch.float32 and x.device == codes.device for x in floats)
    return found if is_whole and is_usual else None


def _agrees(module: Any, weight: Weight4Bit) -> bool:
    """Tells whether the module's product picks the same columns as we find in its weight."""
    dtype, count = module.compute_dtype, min(weight.shape[1], 2 * weight.block)
    picks = torch.eye(count, weight.shape[1], dtype=dtype, device=weight.codes.device)
    # On a CPU, an input that needs no gradient would make the module repack its weight.
    stock = inspect.unwrap(type(module).forward)(module, picks.requires_grad_())
    ours = functional.linear(picks, weight.expanded(dtype), module.bias)
    return bool((stock - ours).float().norm() <= _ROUNDING * ours.float().norm())


class _Reader(Reader):
    def member(self, name: str) -> Any:
        traced = super().member(name)
        function = inspect.unwrap(inspect.getattr_static(type(self.real), name))
        place = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
        return self._forward if place == f"{names.LINEAR_4BIT_CLASS}.forward" else traced

    def _forward(self, x: Tensor) -> Tensor:
        tracer, guards, label = self.tracer, self.tracer.guards, self.source.label
        with tracer.outside():
            weight = weight_of(self.real)
            device = weight and weight.codes.device
        variable = guards.fetch(f"import_module({__name__!r}).weight_of({self.source.variable})")
        if guards.outcome(f"{variable} is None", weight is None) or weight is None:
            tracer.refuse(f"{label} has not run yet, or keeps its weights in an unknown layout")
        guards.equal(f"tuple({variable}.shape)", tuple(weight.shape))
        guards.equal(f"{variable}.codes.device", device)

        rows, bias = x.to(self.attribute("compute_dtype")), self.attribute("bias")
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else rows.dtype
        is_usual = x.dim() >= 2 and x.shape[-1] == weight.shape[1] and dtype in KERNEL_DTYPES
        if not is_usual or x.device != device:
            tracer.refuse(f"{label} is given an unusual input")
        step = tracer.call(QUANTIZED_PRODUCT, tracer.passable(weight, variable), rows, bias)
        y = tracer.result(step, None, (*x.shape[:-1], weight.shape[0]), dtype, x.device)
        return y.to(x.dtype)
