"""Gives sinks to a kernel that has none, by way of the logarithms of its sums.

A head's sink is one more score in each softmax, with no value. It only shrinks the output, and a
backward kernel that is given the shrunk output and the larger sums needs no other change.
"""

import torch
from torch import Tensor


def absorb(output: Tensor, log_sums: Tensor, sinks: Tensor) -> None:
    """Corrects [..., width] and its sums in place. The sinks broadcast against the sums."""
    output.mul_((log_sums - sinks).sigmoid_().unsqueeze(-1))
    log_sums.copy_(torch.logaddexp(log_sums, sinks))


def gradient(values: Tensor, dvalues: Tensor, log_sums: Tensor, sinks: Tensor) -> Tensor:
    """Returns the sinks' gradient, from the output or the weights, and the gradient of that."""
    terms = (sinks - log_sums).exp_() * (values.float() * dvalues).sum(-1).view(log_sums.shape)
    return -terms.sum_to_size(sinks.shape)
