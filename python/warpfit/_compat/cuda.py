"""Reaches the private parts of PyTorch's CUDA streams and caching allocator.

A build for CPUs lacks them, so each is looked up when it is called.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Pool = tuple[int, int]

_DEVICE_WAITS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")


def current_stream(index: int) -> int:
    """Returns the driver's handle of that GPU's current stream."""
    return torch._C._cuda_getCurrentRawStream(index)


def generator_of(device: torch.device) -> torch.Generator:
    """Returns the generator from which PyTorch draws on this GPU, or on the CPU."""
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator


def begin_pool(index: int, pool: Pool) -> None:
    """Has the current stream allocate from a graph's pool, and takes a reference to the pool."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(index, pool)


def end_pool(index: int, pool: Pool) -> None:
    """Ends the allocations from the pool."""
    torch._C._cuda_endAllocateToPool(index, pool)


def release_pool(index: int, pool: Pool) -> None:
    """Drops a reference to the pool. Its memory is freed with the last one."""
    torch._C._cuda_releasePool(index, pool)


def unowned(tensor: Tensor) -> Tensor:
    """Returns a tensor on the same memory, which the allocator is still free to give out again."""
    storage = tensor.untyped_storage()
    view = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(view, tensor.storage_offset(), tensor.shape, tensor.stride())


def wrap_device_waits(wrap: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
    """Wraps what `torch.cuda.synchronize` calls, for good: a wait may be under way at any time."""
    for name in _DEVICE_WAITS:
        if hasattr(torch._C, name):
            setattr(torch._C, name, wrap(getattr(torch._C, name)))
