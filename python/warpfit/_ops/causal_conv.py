"""A depthwise causal convolution with SiLU, which keeps packed sequences apart."""

from functools import partial
from typing import Any

from torch import Tensor

from warpfit._core.runtime import builtin
from warpfit._ops import references
from warpfit._ops.layout import dense_like
from warpfit._ops.routing import BARE, RECORDED, Op, route, vjp

# For the names that Transformers gives activations, whether it is SiLU or none.
ACTIVATED = {None: False, "silu": True, "swish": True}


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offsets: Tensor | None,
    initial: Tensor | None,
    activated: bool,
    keeps_state: bool,
) -> tuple[Tensor, Tensor | None]:
    y, final = dense_like(x), None
    if keeps_state:
        sequences = len(x) if offsets is None else len(offsets) - 1
        final = x.new_empty(sequences, weight.shape[1] - 1, x.shape[2])
    builtin("causal_conv")(x, weight, bias, offsets, initial, y, final, int(activated))
    return y, final


class CausalConv(Op):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        *tensors, ctx.activated, _ = arguments
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return _forward(*arguments)

    @staticmethod
    def gradients(ctx: Any, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *_ = tensors = ctx.saved_tensors
        dx = dense_like(x)
        dweight, dbias, dinitial = (
            dense_like(tensors[i]) if ctx.needs_input_grad[i] else None for i in (1, 2, 4)
        )
        builtin("causal_conv_backward")(
            *(x.new_zeros(x.shape) if dy is None else dy, *tensors, dfinal),
            *(dx, dweight, dbias, dinitial, int(ctx.activated)),
        )
        return dx, dweight, dbias, None, dinitial, None, None

    @staticmethod
    def plain_gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        plain = partial(references.causal_conv, activated=ctx.activated)
        return *vjp(plain, ctx.saved_tensors, ctx.needs_input_grad, *grads), None, None


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    activated: bool = True,
    keeps_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The convolution of [batch, length, channels] with [channels, width], and the final states.

    The sequences are the rows, or the stretches between the int32 `offsets` of the only row. A
    state is [sequences, width - 1, channels]: each sequence's last inputs.
    """
    how = route(x, weight, bias, initial)
    if how not in (BARE, RECORDED) or not x.numel():
        y, final = references.causal_conv(x, weight, bias, offsets, initial, activated=activated)
        return y, final if keeps_state else None
    run = _forward if how == BARE else CausalConv.record
    return run(x, weight, bias, offsets, initial, activated, keeps_state)
