"""Reaches the functions behind PyTorch's Adam and its gradient clipping."""

import importlib
from typing import Any

adam_module = importlib.import_module("torch.optim.adam")
stock_adam = adam_module.adam  # Whoever patches it has imported this module first.

# The two halves of `clip_grad_norm_`, in `torch.nn.utils.clip_grad`.
TOTAL_NORM, CLIP_WITH_NORM = "_get_total_norm", "_clip_grads_with_norm_"


def gather(optimizer: Any, group: dict[str, Any], lists: Any) -> bool:
    """Fills `adam`'s lists of tensors from a group, and tells whether any is complex."""
    return bool(optimizer._init_group(group, *lists))


def set_unscales_gradients(optimizer: Any, unscales: bool) -> None:
    """Tells GradScaler whether the optimizer unscales gradients and skips a step by itself."""
    optimizer._step_supports_amp_scaling = unscales
