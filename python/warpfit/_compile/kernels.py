"""The ops that a program may call. In a graph each is named by its reference."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from warpfit import ops
from warpfit._ops import activation as _activation
from warpfit._ops import gated_rms_norm as _gated_rms_norm
from warpfit._ops import linears as _linears
from warpfit._ops import references
from warpfit._ops import registered as _registered
from warpfit._ops import rms_norm as _rms_norm
from warpfit._ops import rope as _rope
from warpfit._ops.routing import Op


def rms_norm_passing(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return references.rms_norm(x, *args, **kwargs), x


def linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    return tuple(functional.linear(x, *pair) for pair in zip(weights, biases, strict=True))


def linear_add(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
    return residual + functional.linear(x, weight, bias)


def registered(name: str, *operands: Any) -> Tensor:
    return _registered.find(name).by_reference(*operands)


REFERENCES: dict[str, Callable[..., Any]] = {
    op.__name__: op
    for op in (
        references.rms_norm,
        references.add_rms_norm,
        references.rms_norm_add,
        references.rms_norm_rotary,
        references.gated_rms_norm,
        references.layer_norm,
        references.rotate_half,
        references.rotary,
        references.rope,
        references.silu,
        references.gelu,
        references.swiglu,
        references.geglu,
        references.softmax,
        rms_norm_passing,
        linears,
        linear_add,
        registered,
    )
}


# The autograd nodes whose work a segment does itself.
NODES: dict[str, type[Op]] = {
    "RmsNorm": _rms_norm.RmsNorm,
    "RmsNormOfSum": _rms_norm.RmsNormOfSum,
    "RmsNormRope": _rope.RmsNormRope,
    "GatedRmsNorm": _gated_rms_norm.GatedRmsNorm,
    "Rope": _rope.Rope,
    "Glu": _activation.Glu,
}

IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in REFERENCES if hasattr(ops, name)},
    "rms_norm_passing": _rms_norm.rms_norm_passing,
    "gated_rms_norm": _gated_rms_norm.gated_rms_norm,
    "linears": _linears.linears,
    "linear_add": _linears.linear_add,
    "registered": _registered.registered,
}
