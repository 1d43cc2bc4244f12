"""Says whether a patch may act on this call, and keeps Dynamo out of a patch's own code."""

from collections.abc import Callable
from typing import Any

import torch

from warpfit._compat import checkpoints, modes


def is_on() -> bool:
    """Tells whether warpfit is on, and PyTorch neither compiles, traces nor transforms the call."""
    return not torch.compiler.is_compiling() and checkpoints.is_enabled() and not modes.is_watched()


def never_compile(function: Callable[..., Any], *, nor_callees: bool) -> None:
    """Does what `torch.compiler.disable` does, without a wrapper and without importing Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if nor_callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
