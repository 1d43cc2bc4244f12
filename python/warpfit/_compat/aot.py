"""Reaches AOTAutograd and the parts of PyTorch's compiler around it. The import is a slow one."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import _decomp, fx
from torch._functorch import aot_autograd, config, partitioners
from torch._subclasses import fake_tensor

aot_function = aot_autograd.aot_function
get_decompositions = _decomp.get_decompositions
is_fake = fake_tensor.is_fake


def min_cut_partition(*args: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Leaves out the partitioner's own CSE, which takes two calls of `randn_like` for one draw."""
    with config.patch(cse=False):
        return partitioners.min_cut_rematerialization_partition(*args, **options)


def fake_mode_of(values: Iterable[Any]) -> fake_tensor.FakeTensorMode:
    """Returns the mode in which the first fake tensor among the values was made."""
    return next(each.fake_mode for each in values if isinstance(each, fake_tensor.FakeTensor))


def as_compiling() -> contextlib.AbstractContextManager[Any]:
    """Makes `torch.compiler.is_compiling()` true. Older releases do so for the whole process."""
    from torch._export import utils

    return getattr(utils, "_compiling_state_context", contextlib.nullcontext)()
