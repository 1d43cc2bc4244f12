"""The gated delta rule, which keeps packed sequences apart."""

from typing import Any

import torch
from torch import Tensor

from warpfit._core.runtime import builtin
from warpfit._ops import references
from warpfit._ops.layout import dense_like
from warpfit._ops.routing import BARE, RECORDED, Op, route, vjp


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    offsets: Tensor | None,
    initial: Tensor | None,
    keeps_state: bool,
) -> tuple[Tensor, Tensor | None]:
    o, final = dense_like(v), None
    if keeps_state:
        sequences = len(v) if offsets is None else len(offsets) - 1
        final = v.new_empty(sequences, v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)
    builtin("delta_rule")(q, k, v, g, beta, offsets, initial, o, final)
    return o, final


class DeltaRule(Op):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        ctx.save_for_backward(*arguments[:-1])
        ctx.set_materialize_grads(False)
        return _forward(*arguments)

    @staticmethod
    def gradients(ctx: Any, do: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        *tokens, offsets, initial = ctx.saved_tensors
        gradients = [dense_like(x) for x in tokens]
        dinitial = dense_like(initial) if ctx.needs_input_grad[6] else None
        # Rows that are broadcast or misaligned would keep the kernel from the tensor cores.
        do = torch.zeros_like(gradients[2]) if do is None else do.contiguous()
        builtin("delta_rule_backward")(do, *tokens, offsets, initial, dfinal, *gradients, dinitial)
        return *gradients, None, dinitial, None

    @staticmethod
    def plain_gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *vjp(references.delta_rule, ctx.saved_tensors, ctx.needs_input_grad, *grads), None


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
    """The outputs, which are shaped like v, and the final states.

    q and k are [batch, length, groups, key], and are normalised here. v is [batch, length, heads,
    value]. The float32 log of the decay, g, and beta are [batch, length, heads]. The sequences are
    the rows, or the stretches between the int32 `offsets` of the only row. A state is float32
    [sequences, heads, key, value].
    """
    how = route(q, k, v, g, beta, initial)
    if how not in (BARE, RECORDED) or not v.numel():
        o, final = references.delta_rule(q, k, v, g, beta, offsets, initial)
        return o, final if keeps_state else None
    run = _forward if how == BARE else DeltaRule.record
    return run(q, k, v, g, beta, offsets, initial, keeps_state)
