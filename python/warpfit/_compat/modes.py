"""Reads and suspends the modes of this thread: dispatch, functorch, autocast and autograd."""

from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

# These are bound once, since every call of an op pays for the look-ups.
dispatch_modes = torch._C._len_torch_dispatch_stack
is_transformed = torch._C._are_functorch_transforms_active
is_autocasting = torch._C._is_any_autocast_enabled
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph
is_batched = torch._C._functorch.is_legacy_batchedtensor
saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_is_jit_tracing = torch._C._is_tracing
_DECORATED = torch.no_grad()(lambda: None).__code__

without_autocast = torch._C._DisableAutocast
without_dispatch_modes = _disable_current_modes
without_torch_function = torch._C.DisableTorchFunction
without_transforms = temporarily_clear_interpreter_stack


def is_watched() -> bool:
    """Tells whether PyTorch traces or transforms this thread's ops, and so would miss a kernel."""
    is_traced = dispatch_modes() or _is_jit_tracing()
    return bool(is_traced or is_transformed() or forward_ad._current_level >= 0)


def under_no_grad(function: Any) -> Any:
    """Returns what `@torch.no_grad()` has wrapped in the function, or None."""
    if function.__code__ is not _DECORATED:
        return None
    cells = dict(zip(_DECORATED.co_freevars, function.__closure__, strict=True))
    context = getattr(cells["ctx_factory"].cell_contents, "__self__", None)
    return cells["func"].cell_contents if type(context) is torch.no_grad else None


def is_in_backward() -> bool:
    """Tells whether autograd's engine has called this code, as it does to recompute."""
    return torch._C._current_graph_task_id() != -1
