"""Gives a program a copy of its input where its caller may go on to change that in place.

A program saves its input for the backward pass. Stock often saves only a wider copy, as a norm in
bfloat16 does, and then allows `x += f(norm(x))`.
"""

import dis
import inspect
import itertools
from types import CodeType
from typing import Any

import torch
from torch import nn

from warpfit._compat.eager import is_on
from warpfit._compat.tensors import PLAIN_TYPES
from warpfit._trace.guards import is_library

exposed: set[type] = set()  # the classes of the modules that such a caller holds


def note_caller(module: nn.Module) -> None:
    """Exposes the module's parts if its `forward` seems to write to a tensor."""
    forward = inspect.unwrap(type(module).forward)
    code = getattr(forward, "__code__", None)
    if code is not None and not is_library(forward.__module__) and _writes(code):
        exposed.update(type(part) for part in itertools.islice(module.modules(), 1, None))


def with_own_input(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns a module and its arguments, with a copy of the first if autograd may save it."""
    may_be_saved = args[1:] and type(args[1]) in PLAIN_TYPES and torch.is_grad_enabled()
    return (args[0], args[1].clone(), *args[2:]) if may_be_saved and is_on() else args


def _writes(code: CodeType) -> bool:
    if any(
        name.endswith("_") and name[0] != "_" and hasattr(torch.Tensor, name)
        for name in code.co_names
    ):
        return True
    for operand, step in itertools.pairwise(dis.get_instructions(code)):
        is_augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        # Tuples of outputs grow that way too, and so do counters.
        if (is_augmented or step.opname.startswith("INPLACE_")) and not _is_python(operand):
            return True
    return False


def _is_python(operand: dis.Instruction) -> bool:
    return operand.opname == "BUILD_TUPLE" or (operand.argval, operand.argrepr) == (1, "1")
