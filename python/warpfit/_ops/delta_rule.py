"""Implements the gated delta rule, which keeps packed sequences apart.

Tensor cores need 16 bits, sm_80, a key width of 32, 64, 96 or 128, a value width that is a multiple
of 16, and aligned rows. Their backward pass needs the heads to fit 99 KiB, and takes 91 KiB of
workspace for each 64 tokens of a 128 x 128 head. Anything else runs token by token in f32, which on
a GPU can be slower than stock. Each shape of heads takes several seconds to compile.

The state is summed in f32, and rounded where it is an operand. Keys that are nearly alike make
terms cancel: at a mean cosine of 0.94 with almost no decay, the output's error in bf16 is 1.3%,
against 0.3% for random keys.

_hf/linear_attention.py says which of a model's calls are left to stock.
"""

from typing import Any

import torch
from torch import Tensor

from warpfit._ops.layout import dense_like, widened
from warpfit._ops.sequences import count_sequences, each_sequence
from warpfit._ops.spec import Gradients, Kernels, Needs, op


def _forward(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, *args: Any) -> Any:
    g, beta, offsets, initial, keeps_state = args
    o, final = dense_like(v), None
    if keeps_state:
        shape = count_sequences(v, offsets), v.shape[2], k.shape[3], v.shape[3]
        final = v.new_empty(shape, dtype=torch.float32)
    kernels("delta_rule")(q, k, v, g, beta, offsets, initial, o, final)
    return o, final


def _backward(kernels: Kernels, needs: Needs, grads: Any, *args: Any) -> Gradients:
    (do, dfinal), (*tokens, offsets, initial, _) = grads, args
    gradients = [dense_like(x) for x in tokens]
    dinitial = dense_like(initial) if needs[6] else None
    # Rows that are broadcast or misaligned would keep the kernel from the tensor cores.
    do = torch.zeros_like(gradients[2]) if do is None else do.contiguous()
    kernels("delta_rule_backward")(do, *tokens, offsets, initial, dfinal, *gradients, dinitial)
    return *gradients, None, dinitial


def _rule(
    initial: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    (batch, length, heads, value_dim), key_dim = v.shape, k.shape[-1]
    q, k = (widened(x).repeat_interleave(heads // x.shape[2], 2)[..., None] for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(-2, keepdim=True) + 1e-6) for x in (q, k))
    state = k.new_zeros(batch, heads, key_dim, value_dim) if initial is None else initial
    outputs = [v[:, :0]]
    for t in range(length):
        state = state * g[:, t, :, None, None].exp()
        news = (v[:, t] - (state * k[:, t]).sum(-2)) * beta[:, t, :, None]
        state = state + k[:, t] * news[:, :, None]
        outputs.append(((state * q[:, t]).sum(-2) * key_dim**-0.5).to(v.dtype)[:, None])
    return torch.cat(outputs, 1), state


@op(_forward, _backward, is_fused=lambda q, k, v, *_: 0 not in v.shape)
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    offsets: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    keeps_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Returns the outputs, which are shaped like v, and the final states.

    q and k are [batch, length, groups, key], and are normalised here. v is [batch, length, heads,
    value]. The float32 log of the decay, g, and beta are [batch, length, heads]. The sequences are
    the rows, or the stretches between the int32 `offsets` of the only row. A state is float32
    [sequences, heads, key, value].
    """
    o, final = each_sequence(_rule, offsets, initial, q, k, v, g, beta)
    return o, final if keeps_state else None
