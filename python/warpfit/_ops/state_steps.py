"""Advances a convolution's state, or the delta rule's, by one token and without gradients."""

from torch import Tensor

from warpfit._core.runtime import builtin


class Slots:
    """Holds [slots, batch, ...]. A step reads slot `position` and writes the next in turn."""

    def __init__(self, states: Tensor, position: Tensor | None = None) -> None:
        self.states, self.position = states, position


def conv_step(
    x: Tensor, weight: Tensor, bias: Tensor | None, slots: Slots, *, activated: bool = True
) -> Tensor:
    """Runs `causal_conv` on one token. A state is [channels, kept]: each one's last inputs."""
    y = x.new_empty(x.shape)
    builtin("conv_step")(
        x[:, 0], weight, bias, slots.states, slots.position, y[:, 0], int(activated)
    )
    return y


def delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    slots: Slots,
    log_speed: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Runs `delta_rule` on one token.

    With the last two, its gates are `-exp(log_speed) * softplus(g + bias)` and `sigmoid(beta)`.
    """
    o = v.new_empty(v.shape)
    tokens = (x[:, 0] for x in (q, k, v, g, beta))
    builtin("delta_step")(*tokens, slots.states, slots.position, o[:, 0], log_speed, bias)
    return o
