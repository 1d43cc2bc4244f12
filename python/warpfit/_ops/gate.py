"""Describes an expert's gated activation, and finds that description for a model's function."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

UNCLAMPED, CLAMPED_BEFORE, CLAMPED_AFTER = range(3)
# In the order of the templates' option FUNCTION.
_FUNCTIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    functional.silu,
    functional.gelu,
    lambda x: functional.gelu(x, approximate="tanh"),
)
_HUGE = 1e9  # No activation comes near a limit above this.


class Gate(NamedTuple):
    """Has the arguments that templates/experts/gate.cuh explains, and then the operands' layout."""

    function: int = 0
    clamp: int = UNCLAMPED
    limit: float = _HUGE
    alpha: float = 1.0
    shift: float = 0.0
    is_interleaved: bool = False

    def __call__(self, both: Tensor) -> Tensor:
        """Computes it in PyTorch."""
        gate, up = (both[..., ::2], both[..., 1::2]) if self.is_interleaved else both.chunk(2, -1)
        if self.clamp == UNCLAMPED:
            return _FUNCTIONS[self.function](gate) * up
        gate = gate.clamp(max=self.limit) if self.clamp == CLAMPED_BEFORE else gate
        gate = _FUNCTIONS[self.function](gate * self.alpha) / self.alpha
        gate = gate.clamp(max=self.limit) if self.clamp == CLAMPED_AFTER else gate
        return gate * (up.clamp(-self.limit, self.limit) + self.shift)


@torch.random.fork_rng(devices=[])  # The function may have dropout.
def fitted(function: Callable[[Tensor], Tensor], width: int) -> Gate | None:
    """Returns the Gate that has the function's values and gradients on rows of that width."""
    sample = torch.randn(
        8, width, generator=torch.Generator().manual_seed(0), device="cpu"
    ).double()
    sample *= sample.new_tensor([1e-3, 1, 1, 3, 10, 1e2, 1e4, 1e6])[:, None]

    def results(of: Callable[[Tensor], Tensor]) -> Tensor:
        # A trace or a checkpoint must not get what this saves.
        own_saves = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        with torch.inference_mode(False), torch.enable_grad(), own_saves:
            y = of((both := sample.clone().requires_grad_()).clone())
            return torch.cat((y.detach(), *torch.autograd.grad(y.sum(), both)), -1)

    state, expected = torch.get_rng_state(), results(function)
    if not state.equal(torch.get_rng_state()):  # Dropout may happen to spare the whole sample.
        return None
    # The tolerance leaves room for a function that works in float32.
    slack = 1e-6 * sample.abs().amax(-1, keepdim=True)
    for gate in _candidates(function, sample[:1]):
        found = results(gate.__call__)
        if (
            found.shape == expected.shape
            and ((found - expected).abs() <= 1e-5 * found.abs() + slack).all()
        ):
            return gate
    return None


def _candidates(function: Callable[[Tensor], Tensor], row: Tensor) -> Iterator[Gate]:
    for is_interleaved in (False, True):
        yield from (Gate(each, is_interleaved=is_interleaved) for each in range(len(_FUNCTIONS)))
        # At a gate of a half the result is linear in `up`, as far as the limit.
        pairs = row.new_tensor([[0.5, 0], [0.5, 0.5], [0.5, _HUGE]])[:, :, None]
        pairs = pairs.expand(-1, -1, row.shape[1] // 2)
        rows = (pairs.mT if is_interleaved else pairs).reshape(3, -1).clone()
        at_zero, at_half, at_huge = function(rows)[:, 0].tolist()
        if not 0 < (slope := 2 * (at_half - at_zero)) < 0.5:
            continue
        settings = (at_huge - at_zero) / slope, 2 * math.log(slope / (0.5 - slope)), at_zero / slope
        limit, alpha, shift = (round(each, 5) for each in settings)
        for each, clamp in itertools.product(
            range(len(_FUNCTIONS)), (CLAMPED_BEFORE, CLAMPED_AFTER)
        ):
            yield Gate(each, clamp, limit, 1.0 if each else alpha, shift, is_interleaved)
