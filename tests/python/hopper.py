"""Helps to test the templates that need Hopper. The fixture `hopper` says where they run."""

import functools

import torch

from warpfit._core import runtime


def is_there():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


@functools.cache
def emulating():
    """A runtime that runs a CPU tensor's kernels as an sm_90 would, and a GPU's on the GPU."""
    return runtime.create(emulate=True)


def random(*shape, like):
    return torch.randn(shape).to(like)


def within(rows, cols, *, like):
    """Returns a matrix inside a larger one, and a check that nothing around it has changed."""
    whole = like.new_full((rows + 2, cols + 16), 7)

    def has_margins():
        rest = whole.clone()
        rest[1:-1, 8:-8] = 7
        return bool((rest == 7).all())

    return whole[1:-1, 8:-8], has_margins


def assert_rounded(ours, exact, roundings=1):
    """Each element is the exact one, rounded that often. Long sums may add a hundredth of that."""
    bound = roundings * torch.finfo(ours.dtype).eps / 2
    slack = 0.01 * bound * exact.abs().max()
    torch.testing.assert_close(ours.double(), exact.detach(), rtol=bound, atol=slack.item())
