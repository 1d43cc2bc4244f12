"""Decides which shapes are worth a cuDNN plan.

From Hopper on, PyTorch's attention prefers cuDNN. That is faster than flash attention, but first
builds a plan for each shape, which takes longer than a training step. So a shape that stays is left
to PyTorch, and shapes that come and go run on flash attention.

A checkpointed layer must recompute with the kernel that it first ran. A shape that needs gradients
therefore changes sides only at an optimizer's step, when no backward is pending.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from warpfit._ops.contests import FEWEST_FLOPS

# Once a shape has done this much work on flash attention, its plan would have paid for itself.
PAYBACK_FLOPS = 4e14

_Shape = tuple[int, int, bool]  # batch, tokens, and whether a backward follows

_planned: set[_Shape] = set()
_flops_on_flash: defaultdict[_Shape, float] = defaultdict(float)
_this_step: set[_Shape] = set()
_last_step: set[_Shape] = set()


def install() -> None:
    """Has the shapes reviewed after each step of any optimizer."""
    register_optimizer_step_post_hook(_after_optimizer_step)


def deserves_plan(query: Tensor) -> bool:
    """Tells whether this call is left to PyTorch, and otherwise counts its work."""
    batch, heads, length, width = query.shape
    flops = 7 * batch * heads * length * length * width  # causal, forward and backward
    if flops < FEWEST_FLOPS:
        return False
    trains = torch.is_grad_enabled()
    shape = batch, length, trains
    if shape in _planned:
        return True
    is_first = not any(planned[-1] == trains for planned in _planned)
    if is_first or (not trains and _flops_on_flash[shape] >= PAYBACK_FLOPS):
        _planned.add(shape)
        return True
    _flops_on_flash[shape] += flops
    _this_step.add(shape)
    return False


def _after_optimizer_step(*_: Any) -> None:
    if torch.compiler.is_compiling() or not _this_step:
        return
    is_steady = len(_this_step) == 1 and _this_step == _last_step
    _planned.update(s for s in _this_step if is_steady or _flops_on_flash[s] >= PAYBACK_FLOPS)
    _last_step.clear()
    _last_step.update(_this_step)
    _this_step.clear()
