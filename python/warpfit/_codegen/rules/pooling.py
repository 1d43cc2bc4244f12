"""Lowers pooling and its gradients. Each element is one thread's short loop over a window."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from warpfit._codegen import tensors
from warpfit._codegen.indices import Axis, Index, Position, flattened
from warpfit._codegen.rules.elementwise import equal, maximum, minimum
from warpfit._codegen.rules.table import Result, rule
from warpfit._codegen.scalars import ALWAYS, Scalar, below, constant, fold, inside, result, where
from warpfit._codegen.sizes import Size
from warpfit._codegen.tensors import Read, Tensor, Unsupported, terms_of

# A larger window is worth a team of threads.
_MOST_SERIAL_TAPS = 128


class Window(NamedTuple):
    """Slides along one axis of `size` inputs."""

    size: Size
    taps: int
    stride: int
    padding: int = 0
    dilation: int = 1

    def tap(self, output: Index, tap: Index) -> tuple[Index, Scalar]:
        """Returns which input it reads, and whether that exists."""
        index = output * self.stride + tap * self.dilation - self.padding
        return index, inside(index, self.size)

    def terms(self, output: Index, counts_padding: bool) -> Any:
        start, margin = output * self.stride - self.padding, self.padding * counts_padding
        if (start + margin + self.taps - 1).lies_below(self.size + 2 * margin) and (
            counts_padding or self.padding == 0
        ):
            return self.taps
        first = constant(start, "i64")
        return minimum(first + self.taps, self.size + margin) - maximum(first, -margin)


class AdaptiveWindow(NamedTuple):
    size: int
    outputs: int

    @property
    def taps(self) -> int:
        ends = ((i, -(-(i + 1) * self.size // self.outputs)) for i in range(self.outputs))
        return max(end - i * self.size // self.outputs for i, end in ends)

    def _span(self, output: Index) -> tuple[Index, Index]:
        end = ((output + 1) * self.size + (self.outputs - 1)) // self.outputs
        return output * self.size // self.outputs, end

    def tap(self, output: Index, tap: Index) -> tuple[Index, Scalar]:
        start, end = self._span(output)
        return start + tap, below(start + tap, end)

    def terms(self, output: Index, _: bool) -> Any:
        start, end = self._span(output)
        return constant(end - start, "i64")


Windows = Sequence[Window | AdaptiveWindow]


def _windows(x: Tensor, y: Tensor | Result, rank: int, settings: Sequence[Any]) -> list[Any]:
    """Returns the windows that make y. Only an adaptive op has one setting, which is y's size."""
    if len(settings) == 1:
        return [*map(_adaptive_window, x.shape[-rank:], y.shape[-rank:])]
    taps, stride, *rest = settings
    settings = [[each] if isinstance(each, int) else each for each in (taps, stride or taps, *rest)]
    if not x.dtype.is_floating_point or not all(type(n) is int for ns in settings for n in ns):
        raise Unsupported("it pools integers, or its window varies")
    return [
        Window(size, *(each[axis % len(each)] for each in settings))
        for axis, size in enumerate(x.shape[-rank:])
    ]


def _adaptive_window(size: Size, outputs: Size) -> Window | AdaptiveWindow:
    if type(size) is not int or type(outputs) is not int:
        raise Unsupported("its window varies")
    return AdaptiveWindow(size, outputs) if size % outputs else Window(size, *[size // outputs] * 2)


def _taps(windows: Windows, at: Position, taps: Sequence[Index]) -> tuple[Position, Scalar]:
    """Returns the input that these taps of an output read, and whether it exists."""
    position, exists = list(at[: -len(windows)]), ALWAYS
    for window, output, tap in zip(windows, at[-len(windows) :], taps, strict=True):
        index, is_inside = window.tap(output, tap)
        position.append(index)
        exists &= is_inside
    return tuple(position), exists


def _pool(x: Tensor, out: Result, windows: Windows, reducer: str) -> Tensor:
    taps, rank, is_placed = [each.taps for each in windows], len(windows), reducer.startswith("Arg")
    axes = [Axis(count) for count in taps]

    def element(read: Read, at: Position) -> Scalar:
        position, exists = _taps(windows, at, [Index.of(axis) for axis in axes])
        value = read(x, position)
        place = flattened(position[-rank:], x.shape[-rank:])
        terms = terms_of(reducer, value.held_in(x.dtype) if is_placed else value, place)
        return result(fold(reducer, axes, exists, *terms), "second" if is_placed else "first")

    def locate(at: Position) -> tuple[Position, Scalar]:
        return _taps(windows, at[:-rank], at[-rank:])

    shape = [*out.shape, *taps]
    if math.prod(taps) > _MOST_SERIAL_TAPS and not is_placed:
        anywhere = tuple(Index.of(Axis(size)) for size in shape)
        if locate(anywhere)[1] is ALWAYS:
            unfolded = tensors.view(x, shape, lambda at: locate(at)[0])
            reduced = tensors.reduce(unfolded, range(len(out.shape), len(shape)), reducer)[0]
            return tensors.reshape(reduced, out.shape)
    dtype = torch.int64 if is_placed else x.dtype
    return Tensor(out.shape, dtype, (x,), element, window=math.prod(taps))


def _divided_by_counts(
    x: Tensor, windows: Windows, counts_padding: bool = False, divisor: Any = None
) -> Tensor:
    if divisor == 0:
        raise Unsupported("its divisor is 0")

    def element(read: Read, at: Position) -> Scalar:
        pairs = zip(windows, at[-len(windows) :], strict=True)
        counts = (window.terms(output, counts_padding) for window, output in pairs)
        return read(x, at) / (divisor or math.prod(counts))

    return Tensor(x.shape, torch.float32, (x,), element)


def _max_pool(rank: int, out: Result, x: Tensor, *settings: Any) -> Sequence[Tensor]:
    windows = _windows(x, out, rank, settings[:4])
    return _pool(x, out, windows, "Max"), _pool(x, out, windows, "ArgMax")


def _average_pool(rank: int, out: Result, x: Tensor, *settings: Any) -> Tensor:
    windows = _windows(x, out, rank, settings[:3])
    sums = _pool(tensors.retyped(x, torch.float32), out, windows, "Sum")
    return _divided_by_counts(sums, windows, *settings[4:])


def _spread(out: Result, grad: Tensor, windows: Sequence[Window], places: Tensor | None) -> Tensor:
    """Gathers for each input the gradients of the windows that cover it, so it needs no atomics."""
    rank = len(windows)
    spans = [(each.taps - 1) * each.dilation + 1 for each in windows]
    axes = [Axis(-(-span // each.stride)) for span, each in zip(spans, windows, strict=True)]

    def element(read: Read, at: Position) -> Scalar:
        position, covers = list(at[:-rank]), ALWAYS
        for axis, (window, back) in enumerate(zip(windows, map(Index.of, axes), strict=True)):
            padded = at[axis - rank] + window.padding
            position.append(padded // window.stride - back)
            covers &= inside(position[-1], grad.shape[axis - rank])
            covers &= below(padded % window.stride + back * window.stride, spans[axis])
        value = read(grad, tuple(position))
        if places is not None:
            own = flattened(at[-rank:], out.shape[-rank:])
            value = where(equal(read(places, tuple(position)), own), value, 0)
        return result(fold("Sum", axes, covers, value), "first")

    inputs = (grad,) if places is None else (grad, places)
    return Tensor(out.shape, torch.float32, inputs, element, window=math.prod(a.size for a in axes))


def _max_pool_backward(rank: int, out: Result, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    return _spread(out, grad, _windows(x, grad, rank, settings[:4]), settings[-1])


def _average_pool_backward(
    rank: int, out: Result, grad: Tensor, x: Tensor, *settings: Any
) -> Tensor:
    windows = _windows(x, grad, rank, settings[:3])
    return _spread(out, _divided_by_counts(grad, windows, *settings[4:]), windows, None)


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices", f"adaptive_max_pool{_rank}d")(partial(_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))
    rule(f"avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d")(partial(_average_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(partial(_average_pool_backward, _rank))
