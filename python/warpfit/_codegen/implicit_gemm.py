"""Chooses the tiles of a convolution on tensor cores, and declares them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warpfit._codegen.filters import Filters
from warpfit._codegen.sizes import Size, hint
from warpfit._codegen.sources import Draft

# Past these, cuDNN's faster main loop makes up for its transposes and the epilogue's own pass.
_MOST_INPUTS, _MOST_TERMS = 64, 512
# With fewer, most of each instruction would be wasted.
_FEWEST_OUTPUTS = 8
_MOST_CHANNELS = 64
# A block's warps, and each one's pixels. The first that fits is the default.
_BLOCKS, _MOST_BLOCKS = ((4, 64), (8, 64), (8, 32), (4, 32)), 3
_LINE_BYTES, _WIDEST_VEC = 16, 4


class _Block(NamedTuple):
    """Holds one candidate's settings, which the template has in upper case."""

    warps: int
    pixels: int  # of each warp
    rows: int
    columns: int
    shared_bytes: int


@dataclass(frozen=True)
class Tiling:
    """Holds the blocks whose shared memory fits, for results of this height and width."""

    filters: Filters
    height: Size
    width: Size
    most_bytes: int

    @staticmethod
    def of(filters: Filters, volume: Sequence[Size], most_bytes: int) -> "Tiling | None":
        """Returns None unless the filters suit the template."""
        if not filters.is_fixed or filters.is_transposed or filters.groups != 1:
            return None
        inputs, outputs = filters.channels
        is_short = inputs <= _MOST_INPUTS and inputs * math.prod(filters.shape[2:]) <= _MOST_TERMS
        tiling = Tiling(filters, volume[1], volume[2], most_bytes)
        return tiling if is_short and outputs >= _FEWEST_OUTPUTS and tiling._blocks() else None

    def declare(self, draft: Draft, planes: Size) -> None:
        """Declares the search space and the launch, for so many planes of results."""
        blocks, size = self._blocks(), draft.code.size
        draft.tune("BLOCK", range(len(blocks)))
        for name in _Block._fields:
            *others, last = (getattr(each, name) for each in blocks)
            choices = "".join(f"BLOCK == {at} ? {value} : " for at, value in enumerate(others))
            draft.declare("let", f"{name.upper()} = {choices}{last}")
        draft.declare("let", f"CHANNELS = {self._channels}")
        slices = math.ceil(self.filters.channels[1] / self._channels)
        # The sums take CHANNELS * PIXELS / 32 registers, and all else about 64.
        draft.declare("let", "RESIDENT = max(2048 / (WARPS * (CHANNELS * PIXELS / 32 + 64)), 1)")
        draft.declare("let", "resident = clamp(shared_limit / (SHARED_BYTES + 1024), 1, RESIDENT)")
        tiles = f"ceil_div({size(self.height)}, ROWS) * ceil_div({size(self.width)}, COLUMNS)"
        draft.declare("let", f"tiles = {size(planes)} * {tiles}")
        grid = f"clamp(resident * processors / {slices}, 1, tiles), {slices}"
        flags = "block(32 * WARPS) shared(SHARED_BYTES) occupancy(RESIDENT)"
        draft.declare("launch", f"grid({grid}) {flags}")

    @property
    def _channels(self) -> int:
        """Deals the outputs evenly to the fewest blocks, in slabs of 16."""
        outputs = self.filters.channels[1]
        return 16 * math.ceil(outputs / math.ceil(outputs / _MOST_CHANNELS) / 16)

    def _blocks(self) -> list[_Block]:
        """Lists those that fit, with their weights, their patch and each warp's results."""
        steps = math.ceil(self._octets * math.prod(self.filters.shape[2:]) / 2)
        weights = self._channels * (2 * steps + 1)
        found = []
        for warps, pixels in _BLOCKS:
            tile = self._best_tile(warps * pixels)
            lines = weights + self._patch_lines(*tile) + warps * 4 * (pixels + 8)
            found.append(_Block(warps, pixels, *tile, lines * _LINE_BYTES))
        return [each for each in found if each.shared_bytes <= self.most_bytes][:_MOST_BLOCKS]

    def _best_tile(self, pixels: int) -> tuple[int, int]:
        """Finds the rows and columns that cover a plane with the least computing and copying."""
        height, width = hint(self.height), hint(self.width)

        def cost(tile: tuple[int, int]) -> float:
            rows, columns = tile
            # A run of results that is shorter than a few sectors is dear to store.
            work = pixels * self._channels * (1 + 4 / columns) + 16 * self._patch_lines(*tile)
            return math.ceil(height / rows) * math.ceil(width / columns) * work

        step = math.gcd(self.width, _WIDEST_VEC) if isinstance(self.width, int) else _WIDEST_VEC
        widths = range(step, pixels + 1, step)
        return min(((min(pixels // each, max(height, 1)), each) for each in widths), key=cost)

    @property
    def _octets(self) -> int:
        return math.ceil(self.filters.channels[0] / 8)

    def _patch_lines(self, rows: int, columns: int) -> int:
        (planes, *_), *axes = self.filters.axes
        spans = (
            (outputs - 1) * stride + (taps - 1) * dilation + 1
            for outputs, (taps, stride, _, dilation) in zip((rows, columns), axes, strict=True)
        )
        return self._octets * planes * math.prod(spans)
