"""Whether a result is as close to the exact one as PyTorch's own is, give or take its roundings."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

# Another order of summation may be this many times further off than PyTorch's.
_LEEWAY = 4
_FLOORS = {torch.float32: 1e-5, torch.float64: 1e-12}
# Comparing takes several float64 copies, for which a large tensor leaves no room.
_PIECE = 2**22


class Distance(NamedTuple):
    """Errors are relative to an element's size plus the root mean square of all."""

    error: float
    allowed: float
    place: tuple[int, ...] = ()

    @property
    def is_close(self) -> bool:
        return self.error <= self.allowed


def distance(actual: Tensor, exact: Tensor, *acceptable: Tensor, floor: float = 0) -> Distance:
    """`acceptable` are other results that count as right, PyTorch's in the same dtype first.

    Where that one is not finite, as after an overflow, nothing is asked of `actual`.
    """
    if not actual.numel():
        return Distance(0.0, 0.0)
    pieces = [each.reshape(-1).split(_PIECE) for each in (actual, exact, *acceptable)]
    rows = list(zip(*pieces, strict=True))
    allowed = 0.0
    if actual.is_floating_point():
        typical = _root_mean_square((row[1], row[1].isfinite() & row[2].isfinite()) for row in rows)
        allowed = max(_FLOORS.get(actual.dtype) or 2 * torch.finfo(actual.dtype).eps, floor)
    worst, place = 0.0, 0
    for number, (ours, wide, *others) in enumerate(rows):
        if ours.is_floating_point():
            counts = wide.isfinite() & others[0].isfinite()
            errors = _errors(ours, wide, counts, typical)
            theirs = (_errors(each, wide, counts & each.isfinite(), typical) for each in others)
            allowed = max(allowed, *(_LEEWAY * float(each.max()) for each in theirs))
        else:
            errors = torch.stack([ours != each for each in (wide, *others)]).all(0).double()
        if (error := float(errors.max())) > worst:
            worst, place = error, number * _PIECE + int(errors.argmax())
    index = torch.unravel_index(torch.tensor(place), actual.shape) if actual.dim() else ()
    return Distance(worst, allowed, tuple(map(int, index)))


def _root_mean_square(pieces: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Of the elements that count."""
    squares, count = 0.0, 0
    for values, counts in pieces:
        squares += float(values.double().where(counts, 0).square().sum())
        count += int(counts.sum())
    return math.sqrt(squares / max(count, 1))


def _errors(actual: Tensor, exact: Tensor, counts: Tensor, typical: float) -> Tensor:
    exact = exact.double().where(counts, 0)
    scale = exact.abs() + (typical + torch.finfo(actual.dtype).tiny)
    return (
        ((actual.double() - exact).abs() / scale).nan_to_num(torch.inf, torch.inf).where(counts, 0)
    )
