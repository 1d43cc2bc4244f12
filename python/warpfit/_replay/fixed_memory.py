"""Lends memory that is freed after each use, and comes again at the addresses that a graph has."""

import ctypes
import mmap
import weakref
from typing import Any

import torch
from torch import Tensor

from warpfit._replay import driver

_SPARE_BYTES = 1 << 30  # The driver and NCCL cannot draw on what PyTorch has cached.


class FixedMemory:
    """Keeps a range of addresses, which has memory only while some tensor lies in it."""

    def __init__(self) -> None:
        self._key: tuple[int, torch.device] | None = None
        self._pages: _HostPages | _DevicePages | None = None
        self._loan: weakref.finalize[[], Any] | None = None

    def lend(self, size: int, device: torch.device) -> Tensor | None:
        """Returns so many bytes, or None if the device cannot give them in this way.

        They lie where the last did, unless those had another size or are still in use. So whoever
        replays a graph must still compare its addresses.
        """
        if (kind := _KINDS.get(device.type)) is None:
            return None
        try:
            is_in_use = self._loan is not None and self._loan.alive
            if self._pages is None or is_in_use or self._key != (size, device):
                self._pages, self._key = kind(size, device), (size, device)
            owner = self._pages.map()
            self._loan = weakref.finalize(owner, self._pages.unmap)
            self._loan.atexit = False
            return self._pages.tensor(owner)  # Its storage keeps the owner alive.
        except (OSError, RuntimeError):
            return None


class _HostPages:
    def __init__(self, size: int, _: torch.device) -> None:
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def map(self) -> object:
        return (ctypes.c_uint8 * len(self._pages)).from_buffer(self._pages)

    def tensor(self, owner: object) -> Tensor:
        return torch.frombuffer(owner, dtype=torch.uint8)

    def unmap(self) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED)


class _DevicePages:
    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._device = size, device
        self._addresses = driver.Addresses(device.index, size)
        self.unmap = self._addresses.unmap

    def map(self) -> object:
        if torch.cuda.mem_get_info(self._device)[0] < self._size + _SPARE_BYTES:
            torch.cuda.empty_cache()
        self._addresses.map()
        return _DeviceBytes(self._addresses.start, self._size)

    def tensor(self, owner: object) -> Tensor:
        return torch.as_tensor(owner, device=self._device)


class _DeviceBytes:
    def __init__(self, start: int, size: int) -> None:
        layout = {"shape": (size,), "typestr": "|u1", "strides": None}
        self.__cuda_array_interface__ = layout | {"data": (start, False), "version": 2}


_KINDS: dict[str, type[_HostPages | _DevicePages]] = {"cpu": _HostPages, "cuda": _DevicePages}
