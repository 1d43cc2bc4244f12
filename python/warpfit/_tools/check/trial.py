"""Runs one case on one back end, between canaries, and holds its results to the reference's."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpfit import _native
from warpfit._core import arrays
from warpfit._core.errors import ArgumentError, Error
from warpfit._tools import accuracy
from warpfit._tools.check.cases import Case, Failure, Inventor, Skipped

_MARGIN = 256  # elements on each side, which keeps every alignment
_ROW_GAP = 8
# A byte that makes a NaN of every float, and one that makes a plausible number.
POISONS = (0xFF, 0x3C)


class Place(NamedTuple):
    """Is a back end and a device on which the template runs."""

    name: str
    device: torch.device
    kernel: _native.Kernel


class _Fenced:
    """A tensor amid poisoned memory: a read past it spoils the result, and a write shows."""

    def __init__(self, like: Tensor, device: torch.device, layout: str, poison: int) -> None:
        *outer, width = like.shape or (1,)
        pitch = width + _ROW_GAP * (layout == "strided" and bool(outer))
        start, count = _MARGIN + (layout == "misaligned"), math.prod(outer) * pitch
        size = (start + count + _MARGIN) * like.element_size()
        self._bytes = torch.full((size,), poison, dtype=torch.uint8, device=device)
        rows = self._bytes.view(like.dtype)[start : start + count].view(*outer, pitch)
        self.tensor, self._poison = rows[..., :width].view(like.shape), poison

    def take(self) -> Tensor:
        """Returns a copy of the tensor, whose place is then poisoned again."""
        copy = self.tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        self.tensor.copy_(self._bytes.new_full((8,), self._poison).view(self.tensor.dtype)[0])
        return copy

    def is_intact(self) -> bool:
        """Returns whether all the memory still holds the poison."""
        return bool((self._bytes == self._poison).all())


class Trial:
    """Runs one case in one place."""

    def __init__(self, inventor: Inventor, place: Place, case: Case) -> None:
        self._inventor, self._place, self._case = inventor, place, case

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """Returns the case's inputs and numbers, on the CPU."""
        return self._inventor.arguments(self._case)

    def values(self, tensors: dict[str, Any]) -> tuple[Any, ...]:
        """Returns the kernel's arguments, in its order."""
        given = self._case.numbers | tensors
        return tuple(given.get(name) for name in self._inventor.parameters)

    def on_device(self) -> dict[str, Any]:
        """Returns the inputs, and outputs that hold anything."""
        inventor, (_, device, kernel) = self._inventor, self._place
        tensors = {name: self.arguments[name].to(device, copy=True) for name in inventor.inputs}
        first = next(iter(tensors.values()))
        for index, name in enumerate(inventor.parameters):
            if name in inventor.results and name not in tensors:
                layout = _accepted(kernel.output, self.values(tensors), index)
                tensors[name] = arrays.empty(first, *layout)
        return tensors

    def configurations(self) -> list[str]:
        """Returns the search space of this case."""
        text: str = _accepted(self._place.kernel.configurations, self.values(self.on_device()))
        return text.splitlines()

    def run(self, poison: int = POISONS[0]) -> list[Tensor]:
        """Returns the template's results, and raises Failure if it has written anything else."""
        inventor, case, fences = self._inventor, self._case, {}
        for name, tensor in self.on_device().items():
            may_stride = inventor.parameters[name].strided
            layout = case.layout if may_stride or case.layout != "strided" else ""
            byte = poison if tensor.dtype is not torch.bool else int(poison == POISONS[0])
            fences[name] = _Fenced(tensor, self._place.device, layout, byte)
            if name in inventor.inputs:
                fences[name].tensor.copy_(tensor)
        values = self.values({name: fence.tensor for name, fence in fences.items()})
        _accepted(self._place.kernel.run, values, case.configuration)
        after = {name: fence.take() for name, fence in fences.items()}
        for name, fence in fences.items():
            if not fence.is_intact():
                raise Failure(f"it writes outside {name}")
            if name not in inventor.results and not same_bits(after[name], self.arguments[name]):
                raise Failure(f"it changes its input {name}")
        return [after[name] for name in inventor.results]

    def expected(self, change: Callable[[Tensor], Tensor] = torch.clone) -> list[Tensor]:
        """Returns the reference's results, for the floating-point inputs after `change`."""
        tensors = {name: x for name, x in self.arguments.items() if isinstance(x, Tensor)}
        changed = {n: change(x) if x.is_floating_point() else x.clone() for n, x in tensors.items()}
        return self._inventor.expected(self.arguments | changed)

    def verify(self) -> list[Tensor]:
        """Returns the template's results, and raises Failure unless they are accurate."""
        stock, ours = self.expected(), self.run()
        try:
            exact = self.expected(lambda x: x.to(torch.float64, copy=True))
            nudged = self.expected(_nudged)
        except Skipped:  # It holds a constant of one dtype.
            exact = nudged = stock
        for name, *results in zip(self._inventor.results, ours, exact, stock, nudged, strict=True):
            _compare(name, *results)
        return ours


def _compare(name: str, actual: Tensor, exact: Tensor, stock: Tensor, nudged: Tensor) -> None:
    if (kind := accuracy.kind_of(actual)) != accuracy.kind_of(stock):
        raise Failure(f"{name} is {kind}, but the reference's is {accuracy.kind_of(stock)}")
    if not (found := accuracy.distance(actual, exact, stock, nudged)).is_close:
        value, right = actual[found.place], exact[found.place].item()
        wrong = f"{name}{list(found.place)} is {value.item():.8g}, but should be {right:.8g}"
        if same_bits(value, torch.full((value.element_size(),), POISONS[0], dtype=torch.uint8)):
            raise Failure(f"{wrong}: is it ever written? Unwritten shared memory gives this too")
        raise Failure(f"{wrong} (error {found.error:.2g}, allowed {found.allowed:.2g})")


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Returns whether two tensors hold the same bytes."""
    return torch.equal(*(x.contiguous().view(-1).view(torch.uint8) for x in (first, second)))


def _nudged(x: Tensor) -> Tensor:
    """By a rounding of float32, in which kernels compute. It shows how touchy the function is."""
    signs = torch.randint(2, x.shape, generator=torch.Generator().manual_seed(1)) * 2 - 1
    step = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return x.double() * (1 + step * signs.double())


def _accepted(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except ArgumentError as error:
        raise Skipped(str(error)) from error
    except Error as error:
        raise Failure(str(error)) from error
