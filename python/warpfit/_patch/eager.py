"""Whether a patch may act on this call."""

import torch

from warpfit import _checkpoints


def is_on() -> bool:
    """Not while PyTorch compiles, traces or transforms the call: it would miss the kernels."""
    return (
        not torch.compiler.is_compiling()
        and _checkpoints.is_enabled()
        and not torch._C._is_tracing()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
    )
