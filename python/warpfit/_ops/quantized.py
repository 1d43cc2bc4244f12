"""Describes a frozen weight in 4 bits, which never has a lasting 16-bit copy.

NF4 and FP4 are read as bitsandbytes stores them, with or without double quantisation, and expanded
for each product. The first use of each kind is compared with the module's own product. Decoding
reads them in registers, for up to 8 rows and blocks of 64.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from warpfit._core import ledger
from warpfit._core.errors import Error
from warpfit._core.runtime import builtin

GROUP = 256  # With double quantisation, so many absmax share a scale.


@dataclass(eq=False, slots=True)
class Weight4Bit:
    """Holds NF4 or FP4 codes in the layout that `_expand_4bit.cu` describes."""

    shape: torch.Size
    block: int
    codes: Tensor
    table: Tensor
    absmax: Tensor  # in float32, or as codes of their own
    # For such codes: their table, scales and offset.
    nested: tuple[Tensor, ...] = ()
    kind: str = ""  # Weights of one kind have equal tables.

    def numel(self) -> int:
        """Returns the number of weights."""
        return self.shape.numel()

    def signature(self) -> Hashable:
        """Returns all that a CUDA Graph fixes of it."""
        tensors = self.codes, self.table, self.absmax, *self.nested
        return self.shape, self.block, *map(Tensor.data_ptr, tensors)

    def expanded(self, dtype: torch.dtype) -> Tensor:
        """Returns the weights as a new matrix."""
        y = self.table.new_empty(self.numel(), dtype=dtype)
        absmax = (None, self.absmax, *self.nested) if self.nested else (self.absmax,)
        try:
            builtin("_expand_4bit")(y, self.block, self.codes, self.table, *absmax)
        except Error as error:
            ledger.decline("expanding 4-bit weights", error)
            y = self.reference().to(dtype)
        return y.view(self.shape)

    def reference(self) -> Tensor:
        """Computes the same weights in PyTorch, in float32 and as one row."""
        absmax = self.absmax
        if self.nested:
            table, scales, offset = self.nested
            absmax = table[absmax.int()] * scales.repeat_interleave(GROUP)[: len(absmax)] + offset
        codes = torch.stack((self.codes >> 4, self.codes & 15), 1).flatten()[: self.numel()]
        return self.table[codes.int()] * absmax.repeat_interleave(self.block)[: len(codes)]
