"""Defines the steps of a program that PyTorch runs, and the values that those are given."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from warpfit._codegen.loop_nests import Product
from warpfit._codegen.tensors import next_serial
from warpfit._ir.plan import Step

# For each op that launches a written kernel, the same in PyTorch's ops.
PLAIN_FORMS: dict[Any, Callable[..., Any]] = {}
# An exported plan has none, so there a template runs even what a library would run faster.
has_libraries = ContextVar("warpfit_has_libraries", default=True)


@dataclass(eq=False)
class Call(Step):
    """Is a step that PyTorch runs. Tensors among its arguments are References."""

    reason: str = ""  # why it is not fused, unless it is meant not to be
    product: Product | None = None
    serial: int = field(default_factory=next_serial)


@dataclass(frozen=True)
class Code:
    """Is an expression in the names that a script's scope has."""

    text: str
