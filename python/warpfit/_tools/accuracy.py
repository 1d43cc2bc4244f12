"""Decides whether a result is as close to the exact one as stock's is, give or take roundings.

The exact one comes from a run in a wider dtype. Where that or stock's is not finite, as after an
overflow, nothing is asked. A kernel is held to this by element, and a whole layer in its norm.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Another order of summation may be this many times further off than stock's.
_LEEWAY, _LEEWAY_IN_NORM = 4, 3
_FLOORS = {torch.float32: 1e-5, torch.float64: 1e-12}
_BESIDE_STOCK = {torch.float16: 1e-2, torch.bfloat16: 8e-2}
_BESIDE_STOCK_OTHERWISE = 1e-4
TF32 = 2**-8
# Comparing takes several float64 copies, for which a large tensor leaves no room.
_PIECE = 2**22


class Distance(NamedTuple):
    """Holds a relative error, what rounding allows, and which element is the worst."""

    error: float
    allowed: float
    place: tuple[int, ...] = ()

    @property
    def is_close(self) -> bool:
        return self.error <= self.allowed


def distance(
    actual: Tensor, exact: Tensor, stock: Tensor, *more: Tensor, floor: float = 0
) -> Distance:
    """Finds the largest error, over an element's size plus the root mean square of all.

    `more` are other results that count as right, as stock's does.
    """
    if not actual.numel():
        return Distance(0.0, 0.0)
    allowed = 0.0
    if actual.is_floating_point():
        typical = _root_mean_square(exact, stock)
        allowed = max(_FLOORS.get(actual.dtype) or 2 * torch.finfo(actual.dtype).eps, floor)
    worst, place = 0.0, 0
    for number, (counts, wide, *others, ours) in enumerate(_pieces(exact, stock, *more, actual)):
        if ours.is_floating_point():
            errors = _errors(ours, wide, counts, typical)
            theirs = (_errors(each, wide, counts & each.isfinite(), typical) for each in others)
            allowed = max(allowed, *(_LEEWAY * float(each.max()) for each in theirs))
        else:
            errors = torch.stack([ours != each for each in (wide, *others)]).all(0).double()
        if (error := float(errors.max())) > worst:
            worst, place = error, number * _PIECE + int(errors.argmax())
    index = torch.unravel_index(torch.tensor(place), actual.shape) if actual.dim() else ()
    return Distance(worst, allowed, tuple(map(int, index)))


def distance_in_norm(
    actual: Tensor, exact: Tensor, stock: Tensor, *, floor: float, least_size: float
) -> Distance:
    """Finds the norm of the error, over the exact result's norm or `least_size`."""

    def error(result: Tensor) -> float:
        pieces = _pieces(exact, stock, result)
        return _norm((counts, x.double() - wide.double()) for counts, wide, _, x in pieces) / size

    size = max(norm(exact), least_size, 1e-30)
    return Distance(error(actual), floor + _LEEWAY_IN_NORM * error(stock))


def allowed_beside_stock(dtype: torch.dtype) -> float:
    """Returns the distance that is allowed where no wider run shows stock's own error."""
    return _BESIDE_STOCK.get(dtype, _BESIDE_STOCK_OTHERWISE)


def norm(x: Tensor) -> float:
    """Returns the norm of the finite elements."""
    return _norm((piece.isfinite(), piece) for piece in x.reshape(-1).split(_PIECE))


def kind_of(x: Tensor) -> str:
    """Words the dtype and the shape, as in "float32[2, 3]". Only results of one kind compare."""
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"


def generator_states() -> list[bytes]:
    """Returns what changes if a run draws random numbers. A wider run would draw other ones."""
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [bytes(state.tolist()) for state in (torch.get_rng_state(), *on_gpu)]


def _pieces(exact: Tensor, stock: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields the same piece of each, after the mask of the elements that count."""
    for row in zip(*(x.reshape(-1).split(_PIECE) for x in (exact, stock, *others)), strict=True):
        yield row[0].isfinite() & row[1].isfinite(), *row


def _norm(pieces: Iterable[tuple[Tensor, Tensor]]) -> float:
    squares = sum(float(x.double().where(counts, 0).square().sum()) for counts, x in pieces)
    return math.inf if math.isnan(squares) else math.sqrt(squares)


def _root_mean_square(exact: Tensor, stock: Tensor) -> float:
    count = sum(int(counts.sum()) for counts, *_ in _pieces(exact, stock))
    return _norm((counts, x) for counts, x, _ in _pieces(exact, stock)) / math.sqrt(max(count, 1))


def _errors(actual: Tensor, exact: Tensor, counts: Tensor, typical: float) -> Tensor:
    exact = exact.double().where(counts, 0)
    scale = exact.abs() + (typical + torch.finfo(actual.dtype).tiny)
    errors = (actual.double() - exact).abs() / scale
    return errors.nan_to_num(torch.inf, torch.inf).where(counts, 0)
