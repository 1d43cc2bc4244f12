"""Keeps a tensor's values in the host's memory, against a change that no version counter shows."""

import torch
from torch import Tensor

from warpfit._core.runtime import builtin

_MOST_THREADS = 1 << 17


class Mirror:
    """Holds the values that a tensor had. Each comparison reads the tensor once, and waits."""

    def __init__(self, x: Tensor) -> None:
        self._form, self._hashes = _form(x), _hashes(x)
        self._copy = x.detach().to("cpu", copy=True)

    @staticmethod
    def takes(x: Tensor) -> bool:
        """Tells whether it lies as the kernel needs. Offloading may have freed its storage."""
        is_dense = x.is_contiguous() and x.data_ptr() % 16 == x.nbytes % 16 == 0
        return is_dense and x.untyped_storage().nbytes() >= x.nbytes > 0

    def matches(self, x: Tensor) -> bool:
        """Tells whether x has these values."""
        return self.takes(x) and _form(x) == self._form and torch.equal(_hashes(x), self._hashes)

    def values(self, x: Tensor) -> Tensor:
        """Returns them on the device: as x itself, if that still has them."""
        return x if self.matches(x) else self._copy.to(self._hashes.device)


def _form(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.dtype, x.device


def _hashes(x: Tensor) -> Tensor:
    words = x.view(-1).view(torch.int64)
    hashes = words.new_empty(min(_MOST_THREADS, 256 * (len(words) // 4096 + 1)))
    builtin("_fingerprint")(words, hashes)
    return hashes
