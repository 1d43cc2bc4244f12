"""A model under each way of speeding it up, each at its best settings."""

import importlib
from functools import partial
from typing import Any

import torch

from benchmarks import models
from benchmarks.machine import HAS_GPU
from benchmarks.rows import Row
from warpfit._hf.bench import peers

STACKS = ("stock", "liger", "compile", "warpfit")
# "libraries" is warpfit as on cards before Hopper, with GEMMs and attention on cuBLAS and cuDNN.
OURS = ("warpfit", "libraries")

# On a smaller card stock cannot train these without gradient checkpointing, so every stack gets it.
_LARGE_MODELS = ("llama-3.1-8b", "mistral-7b", "gemma-4-e4b")
_LARGE_CARD = 100 << 30


def build(
    stack: str, name: str, *, varying: bool = False, may_checkpoint: bool = True, **overrides: Any
) -> Any:
    """`varying` says that the length will change at every step."""
    if stack in OURS:
        importlib.import_module("warpfit.auto")
    elif varying:
        # cuDNN builds a plan for each new length, which takes longer than the step.
        torch.backends.cuda.enable_cudnn_sdp(False)
    model_type = models.DIMENSIONS[name]["model_type"]
    plain = partial(models.build, name, **overrides)
    model = peers.sped_up(stack, model_type, plain, varying=varying)
    is_large = HAS_GPU and may_checkpoint and name in _LARGE_MODELS
    if is_large and torch.cuda.get_device_properties(0).total_memory < _LARGE_CARD:
        model.gradient_checkpointing_enable()
    return model


def counts(stack: str) -> Row:
    """What shows that warpfit's kernels ran, and what they left to stock."""
    if stack not in OURS:
        return {}
    import warpfit
    from warpfit._core import ledger

    left = [f"{entry.subject}: {entry.detail}" for entry in ledger.entries() if not entry.replaced]
    return {"stats": {name: round(n, 2) for name, n in warpfit.stats().items()}, "left": left}
