"""Implements SiLU and GELU, alone and as the gate of an MLP (SwiGLU and GeGLU)."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._core.errors import ArgumentError
from warpfit._ops.layout import dense_like, in_memory_order
from warpfit._ops.patterns import Pattern, settings, tensors
from warpfit._ops.routing import Choices
from warpfit._ops.spec import Gradients, Kernels, Needs, op

Approximation = Literal["none", "tanh"]
_GELU = Choices("approximate", none=1, tanh=2)

_x, _gate, _up, _approximate = *tensors("x gate up"), *settings("approximate")


def function_of(approximate: str | None = None) -> int:
    """Returns the templates' option FUNCTION: for SiLU, or for the GELU that is named."""
    return 0 if approximate is None else _GELU[approximate]


def _gelu(x: Pattern) -> Pattern:
    return x.gelu(approximate=_approximate | None)


def _activate(kernels: Kernels, x: Tensor, *form: str, dy: Tensor | None = None) -> Tensor:
    y = torch.empty_like(x)
    *upstream, x, out = in_memory_order(*(() if dy is None else (dy,)), x, y)
    kernels("activation")(x, out, function_of(*form), *upstream)
    return y


def _activate_back(kernels: Kernels, _: Needs, dy: Tensor, *args: Any) -> Gradients:
    return (_activate(kernels, *args, dy=dy),)


@op(_activate, _activate_back, spelling=_x.silu(), is_one_stock_kernel=True)
def silu(x: Tensor) -> Tensor:
    """Computes `x * sigmoid(x)`."""
    return functional.silu(x)


@op(_activate, _activate_back, spelling=_gelu(_x), is_one_stock_kernel=True)
def gelu(x: Tensor, approximate: Approximation = "none") -> Tensor:
    """Computes `torch.nn.functional.gelu`."""
    return functional.gelu(x, approximate=approximate)


def halves(gate: Tensor, up: Tensor | None) -> Sequence[Tensor]:
    """Returns the gate and up, which without `up` are the halves of the last axis."""
    if up is not None:
        return gate, up
    if gate.dim() == 0 or gate.shape[-1] % 2:
        raise ArgumentError(
            f"without `up` the last axis must be even, but the shape is {list(gate.shape)}"
        )
    return gate.chunk(2, dim=-1)


def glu(kernels: Kernels, gate: Tensor, up: Tensor | None, *form: str) -> Tensor:
    """Launches the gated activation that `function_of(*form)` names."""
    gate, up = halves(gate, up)
    y = dense_like(gate)
    kernels("glu")(gate, up, y, function_of(*form))
    return y


def _glu_back(
    kernels: Kernels, _: Needs, dy: Tensor, gate: Tensor, up: Tensor | None, *form: str
) -> Gradients:
    dgate = dense_like(gate)
    dup = None if up is None else torch.empty_like(dgate)
    kernels("glu_backward")(dy, *halves(gate, up), *halves(dgate, dup), function_of(*form))
    return dgate, dup


def _are_alike(gate: Any, up: Any, *_: Any) -> bool:
    return up is None or (up.shape == gate.shape and up.dtype is gate.dtype and len(up.shape) > 0)


_GATED: dict[str, Any] = {"is_fused": _are_alike, "rows": 2, "beats_generated": True}
_half = _gate.columns()


@op(glu, _glu_back, spelling=_half.silu() * _half | _gate.silu() * _up, **_GATED)
def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """Computes `silu(gate) * up`. Without `up`, they are the halves of the last axis."""
    gate, up = halves(gate, up)
    return silu(gate) * up


@op(glu, _glu_back, spelling=_gelu(_half) * _half | _gelu(_gate) * _up, **_GATED)
def geglu(gate: Tensor, up: Tensor | None = None, approximate: Approximation = "none") -> Tensor:
    """Computes `gelu(gate) * up`. Without `up`, they are the halves of the last axis."""
    gate, up = halves(gate, up)
    return gelu(gate, approximate) * up
