"""Says whether a patch may act on this call."""

import torch

from warpfit._compat import checkpoints, modes


def is_on() -> bool:
    """Tells whether warpfit is on, and PyTorch neither compiles, traces nor transforms the call."""
    return not torch.compiler.is_compiling() and checkpoints.is_enabled() and not modes.is_watched()
