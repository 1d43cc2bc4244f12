"""Implements a depthwise causal convolution with SiLU, which keeps packed sequences apart."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpfit._ops.layout import dense_like, widened
from warpfit._ops.sequences import count_sequences, each_sequence
from warpfit._ops.spec import Gradients, Kernels, Needs, op


def _forward(kernels: Kernels, x: Tensor, weight: Tensor, *args: Any) -> Any:
    bias, offsets, initial, activated, keeps_state = args
    y, final = dense_like(x), None
    if keeps_state:
        final = x.new_empty(count_sequences(x, offsets), weight.shape[1] - 1, x.shape[2])
    kernels("causal_conv")(x, weight, bias, offsets, initial, y, final, int(activated))
    return y, final


def _backward(kernels: Kernels, needs: Needs, grads: Any, *args: Any) -> Gradients:
    (dy, dfinal), (*tensors, activated, _), x = grads, args, args[0]
    dx = dense_like(x)
    dweight, dbias, dinitial = (dense_like(args[i]) if needs[i] else None for i in (1, 2, 4))
    kernels("causal_conv_backward")(
        *(x.new_zeros(x.shape) if dy is None else dy, *tensors, dfinal),
        *(dx, dweight, dbias, dinitial, int(activated)),
    )
    return dx, dweight, dbias, None, dinitial


@op(_forward, _backward, is_fused=lambda x, *_: 0 not in x.shape)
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
    """Convolves [batch, length, channels] with [channels, width], and gives the final states.

    The sequences are the rows, or the stretches between the int32 `offsets` of the only row. A
    state is [sequences, width - 1, channels]: each sequence's last inputs.
    """

    def rule(initial: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
        (batch, length, channels), width = x.shape, weight.shape[1]
        history = x.new_zeros(batch, width - 1, channels) if initial is None else initial
        inputs = torch.cat((history, x), 1)
        wide = widened(inputs)
        terms = torch.stack([wide[:, tap : tap + length] * weight[:, tap] for tap in range(width)])
        sums = terms.sum(0) if bias is None else terms.sum(0) + bias
        return (functional.silu(sums) if activated else sums).to(x.dtype), inputs[:, length:]

    y, final = each_sequence(rule, offsets, initial, x)
    return y, final if keeps_state else None
