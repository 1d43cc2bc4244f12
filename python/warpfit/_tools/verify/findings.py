"""How far each verified part was from stock, against what rounding allows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warpfit._core.errors import summary

# Another order of summation may be this many times further from the wider result than stock's.
_LEEWAY = 3
# In roundings of the result's dtype: for any result, and for one with no wider run to go by.
_FLOOR, _FLOOR_ALONE = 2, 8
_FLOAT32_FLOOR, _FLOAT32_FLOOR_ALONE = 2e-5, 2e-4


class Results(NamedTuple):
    tensors: dict[str, Tensor]
    draws: bool  # Random numbers were drawn, which another dtype may draw otherwise.


@dataclass
class Finding:
    """A part's worst tensor. Errors are relative to the tensor's norm."""

    calls: int = 0
    tensor: str = ""
    error: float = 0.0
    allowed: float = math.inf

    @property
    def differs(self) -> bool:
        return self.error > self.allowed


_findings: dict[str, Finding] = {}
_failures: dict[str, str] = {}


def note_failure(subject: str, error: Exception) -> None:
    """Notes that a call of the part could not be run on copies."""
    _failures.setdefault(subject, f"{type(error).__name__}: {summary(error)}")


def note(
    subject: str,
    ours: Results,
    stock: Results,
    wide: Results | None,
    rounded_like: torch.dtype | None,
) -> None:
    finding = _findings.setdefault(subject, Finding())
    finding.calls += 1
    exact = (wide or stock).tensors
    # Some gradients, such as that of a key's bias, are zero but for rounding.
    least = 1e-2 * max((_norm(x) for name, x in exact.items() if "gradient" in name), default=0)
    for name in sorted(ours.tensors.keys() | stock.tensors.keys()):
        actual, expected = ours.tensors.get(name), stock.tensors.get(name)
        error, allowed = math.inf, 0.0
        if actual is not None and expected is not None and _form(actual) == _form(expected):
            size = max(_norm(exact[name]), least * ("gradient" in name), 1e-30)
            floor = _floor(rounded_like or expected.dtype, is_alone=wide is None)
            error = _distance(actual, exact[name], expected) / size
            allowed = floor + _LEEWAY * _distance(expected, exact[name], expected) / size
        if not finding.tensor or error * finding.allowed > finding.error * allowed:
            finding.tensor, finding.error, finding.allowed = name, error, allowed


def show() -> list[str]:
    """Prints the table to standard error, and returns the parts that differ."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    numbers = [Column(name, justify="right") for name in ("Calls", "Error", "Rounding allows")]
    table = Table(Column("Part", overflow="fold"), "Worst", *numbers, "", box=box.SIMPLE_HEAD)
    for subject, each in _findings.items():
        verdict = Text("DIFFERS", "red") if each.differs else Text("same", "green")
        cells = each.tensor, str(each.calls), f"{each.error:.1e}", f"{each.allowed:.1e}"
        table.add_row(Text(subject), *cells, verdict)
    console = Console(highlight=False, stderr=True)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    console.print(table if _findings else "Nothing was verified, since nothing was replaced.")
    for subject, reason in _failures.items():
        console.print(Text(f"A call of {subject} could not be verified: {reason}"))
    return [subject for subject, each in _findings.items() if each.differs]


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _norm(tensor: Tensor) -> float:
    return float(tensor.float().nan_to_num(0, 0, 0).norm())


def _distance(actual: Tensor, exact: Tensor, stock: Tensor) -> float:
    """Where stock's result is not finite, as after an overflow, nothing is asked."""
    difference = (actual.float() - exact.float()).where(stock.isfinite() & exact.isfinite(), 0)
    return float(difference.norm().nan_to_num(math.inf, math.inf))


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
