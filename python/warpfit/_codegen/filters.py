"""Describes the filters of a convolution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from warpfit._codegen.sizes import Shape, hint

# Past these, a convolution is better off on tensor cores. Transposed ones waste much of those.
_MOST_INPUTS, _MOST_TRANSPOSED_INPUTS, _MOST_WEIGHTS, _MOST_SPAN = 16, 32, 1024, 64


class Filters(NamedTuple):
    """Holds the weights' shape, and then the settings of `aten.convolution`."""

    shape: Shape
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    is_transposed: bool
    output_padding: Sequence[int]
    groups: int

    @property
    def channels(self) -> tuple[int, int]:
        """Counts the inputs and the outputs of one group."""
        pair = hint(self.shape[0]) // self.groups, hint(self.shape[1])
        return pair if self.is_transposed else pair[::-1]

    @property
    def axes(self) -> list[tuple[int, ...]]:
        """Lists taps, stride, padding and dilation for depth, height and width."""
        settings = self.stride, self.padding, self.dilation
        given = [
            (taps, *(each[axis % len(each)] for each in settings))
            for axis, taps in enumerate(self.shape[2:])
        ]
        return [(1, 1, 0, 1)] * (3 - len(given)) + given

    @property
    def is_fixed(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def suits_direct(self) -> bool:
        """Tells whether the ordinary cores may compute it faster than the library."""
        if not self.is_fixed:
            return False
        inputs, (taps, stride, _, dilation) = self.channels[0], self.axes[-1]
        # An output of a transposed filter meets only one tap in each stride.
        skipped = math.prod(each[1] for each in self.axes) if self.is_transposed else 1
        return (
            inputs <= (_MOST_TRANSPOSED_INPUTS if self.is_transposed else _MOST_INPUTS)
            and inputs * math.prod(self.shape[2:]) <= _MOST_WEIGHTS * min(skipped, 4)
            and (taps - 1) * dilation + 8 * stride <= _MOST_SPAN
        )
