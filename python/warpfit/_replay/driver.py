"""Makes streams, graphs and ranges of addresses with the CUDA driver itself.

PyTorch deals out 32 streams in turn, so another thread's work may be queued on one that is being
captured. And before 2.13 its capture takes over the default generator, from which no other thread
can then draw. Nor can PyTorch free memory and keep its addresses.
"""

import ctypes
import functools
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from warpfit._compat import cuda

_NON_BLOCKING = 1
# PyTorch's allocator may not know of the capture, and go on polling its events.
_RELAXED = 2
_AUTO_FREE_ON_LAUNCH = 1  # For the allocator on cudaMallocAsync.
_PINNED, _ON_DEVICE, _READ_WRITE = 1, 1, 3
_NO_FLAGS = c_uint64(0)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


@functools.cache
def _context(index: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    _check("cuInit", 0)
    _check("cuDeviceGet", byref(device), index)
    _check("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


def _call(index: int, name: str, *args: Any) -> None:
    """Makes the call in the context of that GPU, since a new thread has none."""
    _check("cuCtxPushCurrent_v2", _context(index))
    try:
        _check(name, *args)
    finally:
        _check("cuCtxPopCurrent_v2", byref(c_void_p()))


def new_stream(index: int) -> torch.cuda.Stream:
    """Makes a stream that lasts as long as the process, as PyTorch's allocator expects."""
    handle = c_void_p()
    _call(index, "cuStreamCreate", byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, index)


def _current_stream(index: int) -> c_void_p:
    return c_void_p(cuda.current_stream(index))


class Addresses:
    """Reserves at least `size` addresses of one GPU, which have memory from `map` to `unmap`."""

    def __init__(self, index: int, size: int) -> None:
        self._index = index
        self._kind = (c_int * 8)(_PINNED, 0, _ON_DEVICE, index)  # a CUmemAllocationProp
        page, start = c_size_t(), c_uint64()
        _call(index, "cuMemGetAllocationGranularity", byref(page), self._kind, 0)
        whole = c_size_t(size + -size % page.value)
        _call(index, "cuMemAddressReserve", byref(start), whole, page, c_uint64(0), _NO_FLAGS)
        self.start, self._range = start.value, (start, whole)
        weakref.finalize(self, _call, index, "cuMemAddressFree", start, whole).atexit = False

    def map(self) -> None:
        index, handle = self._index, c_uint64()
        _call(index, "cuMemCreate", byref(handle), self._range[1], self._kind, _NO_FLAGS)
        try:
            _call(index, "cuMemMap", *self._range, c_size_t(0), handle, _NO_FLAGS)
        finally:
            _call(index, "cuMemRelease", handle)  # The memory lasts for as long as it is mapped.
        access = (c_int * 3)(_ON_DEVICE, index, _READ_WRITE)  # a CUmemAccessDesc
        try:
            _call(index, "cuMemSetAccess", *self._range, access, c_size_t(1))
        except RuntimeError:
            self.unmap()
            raise

    def unmap(self) -> None:
        torch.cuda.synchronize(self._index)  # The driver does not wait for kernels that use it.
        _call(self._index, "cuMemUnmap", *self._range)


class Graph:
    """Captures the current stream of one GPU. A random draw in the capture raises."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._executable = c_void_p()

    def begin(self, pool: cuda.Pool) -> None:
        self.pool = pool
        cuda.begin_pool(self._index, pool)
        self._at_the_end(cuda.release_pool, self._index, pool)
        try:
            _call(self._index, "cuStreamBeginCapture_v2", _current_stream(self._index), _RELAXED)
        except RuntimeError:
            cuda.end_pool(self._index, pool)
            raise

    def end(self) -> None:
        index, graph = self._index, c_void_p()
        try:
            _call(index, "cuStreamEndCapture", _current_stream(index), byref(graph))
        finally:
            cuda.end_pool(index, self.pool)
        try:
            flags = c_uint64(_AUTO_FREE_ON_LAUNCH)
            _call(index, "cuGraphInstantiateWithFlags", byref(self._executable), graph, flags)
        finally:
            _call(index, "cuGraphDestroy", graph)
        self._at_the_end(_call, index, "cuGraphExecDestroy", self._executable)

    abandon = end

    def replay(self) -> None:
        _call(self._index, "cuGraphLaunch", self._executable, _current_stream(self._index))

    def misses_memory(self) -> bool:
        """Tells whether the capture has spread to a stream whose tensors are not in the pool."""
        own = cuda.current_stream(self._index)
        segments = torch.cuda.memory_snapshot()
        others = {each["stream"] for each in segments if each["device"] == self._index} - {0, own}
        return self._capture_on(own) in map(self._capture_on, others)

    def _capture_on(self, stream: int) -> int | None:
        status, number = c_int(), c_uint64()
        _call(self._index, "cuStreamGetCaptureInfo", c_void_p(stream), byref(status), byref(number))
        return number.value if status.value else None

    def _at_the_end(self, function: Any, *args: Any) -> None:
        weakref.finalize(self, function, *args).atexit = False  # By then CUDA may be gone.
