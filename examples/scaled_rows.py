"""A function for `warpfit write`: it scales each row of x + bias to a root mean square of 1."""

import torch
from torch import Tensor


def reference(x: Tensor, bias: Tensor) -> Tensor:
    total = x + bias
    return total * torch.rsqrt(total.square().mean(-1, keepdim=True) + 1e-6)


def get_inputs() -> list[Tensor]:
    return [torch.randn(512, 1000), torch.randn(1000)]
