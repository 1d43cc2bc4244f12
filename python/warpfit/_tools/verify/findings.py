"""Keeps how far each verified part was from stock, against what rounding allows."""

import math
from collections import Counter

import torch
from torch import Tensor

from warpfit._core import tables
from warpfit._tools import accuracy

# In roundings of the result's dtype: for any result, and for one with no wider run to go by.
_FLOOR, _FLOOR_ALONE = 2, 8
_FLOAT32_FLOOR, _FLOAT32_FLOOR_ALONE = 2e-5, 2e-4

Results = dict[str, Tensor]  # what one run of a part gave, by name

_calls: Counter[str] = Counter()
_worst: dict[str, tuple[str, accuracy.Distance]] = {}  # each part's tensor that is furthest off
failures: dict[str, str] = {}  # why a call of a part could not be run on copies


def note(
    subject: str,
    ours: Results,
    stock: Results,
    wide: Results | None,
    rounded_like: torch.dtype | None,
) -> None:
    """Compares the three runs of one call. `rounded_like` stands in for the results' dtypes."""
    _calls[subject] += 1
    _worst.setdefault(subject, ("", accuracy.Distance(0.0, math.inf)))
    exact = stock if wide is None else wide
    # Some gradients, such as that of a key's bias, are zero but for rounding.
    largest = max((accuracy.norm(x) for name, x in exact.items() if "gradient" in name), default=0)
    for name in sorted(ours.keys() | stock.keys()):
        x, y = ours.get(name), stock.get(name)
        found = accuracy.Distance(math.inf, 0.0)
        if x is not None and y is not None and (x.shape, x.dtype) == (y.shape, y.dtype):
            floor = _floor(rounded_like or y.dtype, is_alone=wide is None)
            least = 1e-2 * largest * ("gradient" in name)
            found = accuracy.distance_in_norm(x, exact[name], y, floor=floor, least_size=least)
        tensor, worst = _worst[subject]
        if not tensor or found.error * worst.allowed > worst.error * found.allowed:
            _worst[subject] = name, found


def show() -> list[str]:
    """Prints the table to standard error, and returns the parts that differ."""
    rows = []
    for subject, (tensor, found) in _worst.items():
        numbers = str(_calls[subject]), f"{found.error:.1e}", f"{found.allowed:.1e}"
        rows.append([subject, tensor, *numbers, "same" if found.is_close else "DIFFERS"])
    table = tables.Table(["Part", "Worst", ">Calls", ">Error", ">Rounding allows", ""], rows)
    tables.show(
        table if rows else "Nothing was verified, since nothing was replaced.",
        *(f"A call of {part} could not be verified: {why}" for part, why in failures.items()),
        colours={"same": "green", "DIFFERS": "red"},
        stderr=True,
    )
    return [subject for subject, (_, found) in _worst.items() if not found.is_close]


def _floor(dtype: torch.dtype, *, is_alone: bool) -> float:
    if not dtype.is_floating_point:
        return 0.0
    kind = "cuda" if torch.cuda.is_initialized() else "cpu"
    if is_alone and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    elif is_alone and dtype is torch.float32 and torch.get_float32_matmul_precision() != "highest":
        dtype = torch.float16  # TF32 has as many bits.
    least = _FLOAT32_FLOOR_ALONE if is_alone else _FLOAT32_FLOOR
    return max(least, (_FLOOR_ALONE if is_alone else _FLOOR) * torch.finfo(dtype).eps)
