"""The written kernels as two opaque ops, forward and backward, that AOTAutograd can trace."""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit._codegen.calls import PLAIN_FORMS
from warpfit._compile import kernels
from warpfit._compile.program import Frame
from warpfit._ops import activation, references
from warpfit._ops.layout import dense_like
from warpfit._ops.rms_norm import normed_dtype, plain_norm, promoted
from warpfit._ops.rope import empty_heads

# By the name of each op's autograd node: how many of its arguments are tensors.
TENSORS = {"RmsNorm": 3, "RmsNormOfSum": 3, "RmsNormRope": 4, "Rope": 4, "Glu": 2}


def call(
    name: str,
    operands: Sequence[Any],
    is_single: bool,
    reference: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    tensors, settings = operands[: TENSORS[name]], tuple(operands[TENSORS[name] :])
    if "Rope" in name and any(table.requires_grad for table in tensors[2:]):
        return kernels.REFERENCES[reference](*args, **kwargs)
    found = _Known.apply(reference, name, repr(settings), *tensors)
    return found[0] if is_single else found


class _Known(torch.autograd.Function):
    """The ops' own autograd nodes touch memory, so a trace sees them only as two opaque ops."""

    @staticmethod
    def forward(ctx: Any, label: str, name: str, settings: str, *tensors: Any) -> Any:
        found = list(torch.ops.warpfit.known(label, name, settings, tensors))
        saved = tensors[2:] if name == "Rope" else tensors[: 2 + 2 * (name == "RmsNormRope")]
        if name == "RmsNormOfSum":
            saved = (*found[1:], *tensors[:1])[0], tensors[1]
            found += [] if len(found) > 1 else [tensors[0].view_as(tensors[0])]
        ctx.save_for_backward(*saved)
        ctx.call, ctx.dtype = (label, name, settings), tensors[0].dtype
        return tuple(found)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        name, needs = ctx.call[1], ctx.needs_input_grad[3:]
        found = torch.ops.warpfit.known_gradients(
            *ctx.call, ctx.saved_tensors, grads, needs[1], ctx.dtype
        )
        addend = {"RmsNorm": grads[0], "RmsNormOfSum": found[0]}.get(name)
        each = found[0], found[-1], addend, None
        return (
            None,
            None,
            None,
            *(x if is_needed else None for x, is_needed in zip(each, needs, strict=False)),
        )


_library = torch.library.Library("warpfit", "FRAGMENT")
_library.define("known(str label, str name, str settings, Tensor?[] tensors) -> Tensor[]")
_library.define(
    "known_gradients(str label, str name, str settings, Tensor?[] saved, Tensor[] grads, "
    "bool needs_second, ScalarType dtype) -> Tensor[]"
)
_settings = functools.cache(ast.literal_eval)


def _forward(_: str, name: str, settings: str, tensors: list[Any]) -> list[Tensor]:
    found = kernels.NODES[name].forward(Frame(), *tensors, *_settings(settings))
    found = found if isinstance(found, tuple) else (found,)
    return [each for each in found if each is not None and each is not tensors[0]]


def _plain_forward(label: str, name: str, settings: str, tensors: list[Any]) -> list[Tensor]:
    (x, second, *rest), given = tensors, _settings(settings)
    if name == "Glu":
        gate, up = x.chunk(2, -1) if second is None else (x, second)
        found = [activation._plain(gate, *given) * up]
    elif "Rope" in name:
        heads = [x, second] if name == "Rope" else [plain_norm(x, second, given[0])]
        (cos, sin), axis = rest, 1 if given[-1] else 2
        found = [references.rotary(each, cos, sin, axis) for each in heads if each is not None]
    elif rest[0] is None:
        found = [plain_norm(x, second, *given)]
    elif name == "RmsNorm":
        found = [plain_norm(x, second, *given) + rest[0]]
    else:
        found = [plain_norm(total := x + rest[0], second, *given), total]
    return [*map(Tensor.copy_, _traced_forward(label, name, settings, tensors), found)]


def _traced_forward(_: str, name: str, settings: str, tensors: list[Any]) -> list[Tensor]:
    x, second = tensors[:2]
    third: Any = tensors[2] if len(tensors) > 2 else None
    if name == "Glu":
        return [x.new_empty(*x.shape[:-1], x.shape[-1] // (2 if second is None else 1))]
    if name == "Rope":
        dtype = promoted(x.dtype, third.dtype)
        return [empty_heads(each, dtype) for each in (x, second) if each is not None]
    dtype = normed_dtype(x, second, _settings(settings)[0])
    if name == "RmsNormRope":
        return [empty_heads(x, promoted(dtype, third.dtype))]
    # The matcher joins a sum with a norm only where both terms are alike.
    return [
        dense_like(x, dtype),
        *([dense_like(x)] if name != "RmsNorm" and third is not None else []),
    ]


def _gradients(
    _: str,
    name: str,
    settings: str,
    saved: list[Any],
    grads: list[Tensor],
    *rest: Any,
    is_plain: bool = False,
) -> list[Tensor]:
    (needs_second, dtype), frame = rest, Frame()
    frame.saved_tensors, frame.needs_input_grad = tuple(saved), (True, needs_second, False)
    given = _settings(settings)
    vars(frame).update(norm=given[0], function=given[0], settings=given)
    padded: list[Any] = [*grads, None] if name == "Rope" and len(grads) == 1 else grads
    if name == "Rope":
        strides = [None if x is None else empty_heads(x, dtype).stride() for x in padded]
        vars(frame).update(layout=(dtype, *strides, *given))
    node = kernels.NODES[name]
    found = (node.plain_gradients if is_plain else node.gradients)(frame, *padded)
    return [each for each in found[:2] if each is not None]


def _plain_gradients(*args: Any) -> list[Tensor]:
    return [*map(Tensor.copy_, _traced_gradients(*args), _gradients(*args, is_plain=True))]


def _traced_gradients(
    _: str, name: str, settings: str, saved: list[Any], grads: list[Tensor], *rest: Any
) -> list[Tensor]:
    needs_second, dtype = rest
    if name == "Rope":
        return [empty_heads(each, dtype) for each in grads]
    x, second = saved[:2]
    first = empty_heads(x, x.dtype) if name == "RmsNormRope" else dense_like(x)
    has_second = second is not None and (needs_second or name == "Glu")
    return [first, dense_like(second)] if has_second else [first]


for _name, _real, _plain, _traced in (
    ("known", _forward, _plain_forward, _traced_forward),
    ("known_gradients", _gradients, _plain_gradients, _traced_gradients),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warpfit::{_name}", _traced, lib=_library)
    PLAIN_FORMS[getattr(torch.ops.warpfit, _name).default] = _plain
