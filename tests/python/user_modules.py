"""Defines modules that count as a user's own code."""

from torch import nn


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
