"""Registers an operator that keeps a resize whole in a trace. Delivered modules call it by name."""

import ast
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

_parsed = functools.cache(ast.literal_eval)
_library = torch.library.Library("warpfit", "FRAGMENT")


def _resized(x: Tensor, op: str, shape: Sequence[int], settings: str) -> Tensor:
    """Runs one of ATen's resizes, or its backward pass, for a result of that shape."""
    sizes = (x.shape[2:], shape) if op.endswith("_backward") else (shape[2:],)
    found: Tensor = getattr(torch.ops.aten, op).default(x, *sizes, *_parsed(settings))
    return found


_library.define("resized(Tensor x, str op, SymInt[] shape, str settings) -> Tensor")
_library.impl("resized", _resized, "CompositeExplicitAutograd")
resized = torch.ops.warpfit.resized.default
