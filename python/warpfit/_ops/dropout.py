"""Implements a dropout mask that is drawn again from its seed, and so is never stored.

The seed comes from PyTorch's generator, so a run is repeatable, but the masks are other ones than
stock draws. The rate is rounded to a multiple of 2^-16. PyTorch's own dropout stays for float32
activations, a width that is no multiple of 8, and a rate below 1/256. If a hook or a dispatch mode
comes between the two passes of reentrant checkpointing, the masks cannot be repeated, and that is
an error.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from warpfit._ops.layout import Layout, dense_like
from warpfit._ops.spec import Gradients, Kernels, Needs, op

LEVELS = 1 << 16  # An element draws one of these.
# Whoever compares a program with stock has to know which draws became seeds.
draw_listener: ContextVar[Callable[[], None]] = ContextVar("warpfit_draws", default=lambda: None)

_WORD = 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def draw_seed(device: torch.device) -> Tensor:
    """Draws from PyTorch's generator, which checkpoints restore and CUDA Graphs advance."""
    draw_listener.get()()
    return torch.randint(1 << 62, (1,), device=device)


@contextlib.contextmanager
def counting_draws() -> Iterator[list[None]]:
    """Gives a list that grows by one item for each seed that is drawn."""
    draws: list[None] = []
    outer = draw_listener.get()
    token = draw_listener.set(lambda: draws.append(outer()))
    try:
        yield draws
    finally:
        draw_listener.reset(token)


def threshold_for(rate: float) -> int:
    """Returns the level below which an element is dropped."""
    return round(rate * LEVELS)


def philox(seed: Tensor, counters: Tensor) -> Tensor:
    """Returns the four words of Philox 4x32 for each counter, as `lora/philox.cuh` does."""
    a, b = counters & _WORD, counters >> 32
    c = d = torch.zeros_like(a)
    for turn in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a = (second >> 32 ^ b ^ seed + turn * _KEY_STEPS[0]) & _WORD
        c = (first >> 32 ^ d ^ (seed >> 32) + turn * _KEY_STEPS[1]) & _WORD
        b, d = second & _WORD, first & _WORD
    return torch.stack((a, b, c, d), -1)


def _forward(kernels: Kernels, x: Tensor, seed: Tensor, threshold: int) -> Tensor:
    kernels("_drop")(x.contiguous(), seed, y := dense_like(x), threshold)
    return y


def _backward(
    kernels: Kernels, _: Needs, dy: Tensor, x: Layout, seed: Tensor, threshold: int
) -> Gradients:
    return (_forward(kernels, dy, seed, threshold),)


@op(_forward, _backward, unsaved={"x": 0}, is_fused=lambda x, *_: x.dtype.itemsize == 2)
def drop(x: Tensor, seed: Tensor, threshold: int) -> Tensor:
    """Zeroes the elements that the seed's mask drops, of a multiple of eight. It scales none."""
    words = philox(seed, torch.arange(x.numel() // 8, device=x.device))
    levels = torch.stack((words % LEVELS, words // LEVELS), -1)
    return x.masked_fill((levels < threshold).view(x.shape), 0)
