"""Lets a trace hold steps that written templates will run, as calls of one opaque operator."""

import abc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit._export.plan import Plan

_library = torch.library.Library("warpfit", "FRAGMENT")
_library.define("macro(Tensor?[] operands, int place) -> Tensor[]")
OPERATOR = torch.ops.warpfit.macro.default

_macros: list["Macro"] = []  # The operator is told its macro by its place here.


class Macro(abc.ABC):
    """Is a job for which a plan has several steps, each for its own sizes and cards.

    A subclass is a frozen dataclass of the job's settings.
    """

    @abc.abstractmethod
    def results(self, *operands: Any) -> list[Tensor]:
        """Returns new dense tensors like the results, for operands without memory."""

    @abc.abstractmethod
    def emit(self, plan: Plan, results: Sequence[Any], *operands: Any) -> None:
        """Adds the steps. Results and operands are views of the plan's buffers."""

    @property
    def place(self) -> int:
        """Returns the number by which the operator knows it."""
        if self not in _macros:
            _macros.append(self)
        return _macros.index(self)

    def __call__(self, *operands: Tensor | None) -> list[Tensor]:
        return OPERATOR(list(operands), self.place)  # type: ignore[no-any-return]


def at(place: int) -> Macro:
    """Returns the macro of one of the operator's calls."""
    return _macros[place]


def by_rows(x: Tensor) -> Tensor:
    """Returns the tensor, or a copy if its rows are not dense."""
    return x if x.stride(-1) == 1 else x.contiguous()


torch.library.register_fake(
    OPERATOR, lambda operands, place: at(place).results(*operands), lib=_library
)
