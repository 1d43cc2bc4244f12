"""Lowers the ops that move elements about, or make them from nothing."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from warpfit._codegen import tensors
from warpfit._codegen.indices import Index, Position
from warpfit._codegen.rules.table import Result, rule
from warpfit._codegen.scalars import ALWAYS, Scalar, below, choose, constant, inside, kind_of, where
from warpfit._codegen.sizes import Size, hint, replaced, tidy, unknowns_in
from warpfit._codegen.tensors import Read, Tensor, Unsupported, broadcast_position, view

# Each part and each varying length is one of a template's arguments.
MOST_PARTS, _MOST_LENGTHS = 8, 12


def _from_start(position: Size, size: Size) -> Size:
    return tidy(position + size) if hint(position) < 0 else position


# ---- Views ----


@rule(
    *("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"),
    is_view=True,
)
def _reshape(out: Result, x: Tensor, *_: Any) -> Tensor:
    return tensors.reshape(x, out.shape)


@rule("permute", is_view=True)
def _permute(out: Result, x: Tensor, order: Sequence[int]) -> Tensor:
    return tensors.permute(x, [axis % len(order) for axis in order])


@rule("t", "transpose.int", is_view=True)
def _transpose(out: Result, x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    order = list(range(len(x.shape)))
    if order:
        order[a], order[b] = order[b], order[a]
    return tensors.permute(x, order)


@rule("expand", is_view=True)
def _expand(out: Result, x: Tensor, *_: Any) -> Tensor:
    return view(x, out.shape, lambda at: broadcast_position(x, at))


@rule("prims.broadcast_in_dim", is_view=True)
def _broadcast_in_dim(out: Result, x: Tensor, _: Any, axes: Sequence[int]) -> Tensor:
    return view(x, out.shape, lambda at: broadcast_position(x, tuple(at[axis] for axis in axes)))


def _part(x: Tensor, axis: int, start: Size, length: Size, step: Size = 1) -> Tensor:
    shape = replaced(x.shape, axis, length)
    return view(x, shape, lambda at: replaced(at, axis, at[axis] * step + start))


def _start_of_slice(size: Size, length: Size, start: Any, end: Any, step: Any) -> Size:
    if start is None or hint(start) >= 0:
        return start or 0
    if isinstance(size, int) and isinstance(start, int):
        return max(size + start, 0)
    # A start before the first element is clamped, which only the slice's length shows.
    if step == 1 and (end is None or hint(end) < 0 or hint(end) >= 2**62):
        return tidy(size - length + (end if end is not None and hint(end) < 0 else 0))
    raise Unsupported("where it starts depends on a length")


@rule("slice.Tensor", is_view=True, selects=True)
def _slice(out: Result, x: Tensor, axis: int, start: Any, end: Any, step: Any) -> Tensor:
    length = out.shape[axis]
    return _part(x, axis, _start_of_slice(x.shape[axis], length, start, end, step), length, step)


@rule("select.int", is_view=True, selects=True)
def _select(out: Result, x: Tensor, axis: int, position: Size) -> Tensor:
    return _part(x, axis, _from_start(position, x.shape[axis]), 1)


@rule("split_with_sizes", "unsafe_split_with_sizes", is_view=True, selects=True)
def _split_with_sizes(out: Result, x: Tensor, sizes: Sequence[Size], axis: int) -> list[Tensor]:
    starts = itertools.accumulate(sizes, initial=0)
    return [_part(x, axis, tidy(start), size) for size, start in zip(sizes, starts, strict=False)]


@rule("split.Tensor", "unsafe_split.Tensor", is_view=True, selects=True)
def _split(out: Result, x: Tensor, size: Size, axis: int) -> list[Tensor]:
    # The trace has fixed how many parts there are.
    whole = (hint(x.shape[axis]) - 1) // hint(size)
    return _split_with_sizes(out, x, [*[size] * whole, tidy(x.shape[axis] - whole * size)], axis)


@rule("unbind.int", is_view=True, selects=True)
def _unbind(out: Result, x: Tensor, axis: int) -> list[Tensor]:
    return [_part(x, axis, position, 1) for position in range(hint(x.shape[axis]))]


@rule("unfold", is_view=True, selects=True)
def _unfold(out: Result, x: Tensor, axis: int, _: Size, step: Size) -> Tensor:
    if not x.shape:
        return x
    axis %= len(x.shape)
    return view(x, out.shape, lambda at: replaced(at[:-1], axis, at[axis] * step + at[-1]))


@rule("diagonal.default", is_view=True, selects=True)
def _diagonal(out: Result, x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    starts = {rows % len(x.shape): max(-offset, 0), columns % len(x.shape): max(offset, 0)}

    def locate(at: Position) -> list[Index]:
        rest = iter(at)
        return [at[-1] + starts[a] if a in starts else next(rest) for a in range(len(x.shape))]

    return view(x, out.shape, locate)


# ---- Copies ----


@rule("flip")
def _flip(out: Result, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes if x.shape else ():
        x = _part(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return tensors.copied(x)


@rule("roll")
def _roll(out: Result, x: Tensor, shifts: Sequence[Size], axes: Sequence[int]) -> Tensor:
    if not axes:
        return _roll(out, tensors.reshape(x, [x.numel]), shifts, [0])
    if not all(isinstance(n, int) for n in (*shifts, *(x.shape[axis] for axis in axes))):
        raise Unsupported("its distance or its length varies")

    def locate(at: Position) -> Position:
        for shift, axis in zip(shifts, axes, strict=True):
            at = replaced(at, axis, (at[axis] + -shift % x.shape[axis]) % x.shape[axis])
        return at

    return tensors.copied(view(x, x.shape, locate))


@rule("repeat")
def _repeat(out: Result, x: Tensor, _: Any) -> Tensor:
    def locate(at: Position) -> list[Index]:
        own = at[len(at) - len(x.shape) :]
        return [index % size for index, size in zip(own, x.shape, strict=True)]

    return tensors.copied(view(x, out.shape, locate))


@rule("cat")
def _cat(out: Result, parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if 0 not in part.shape]
    if len(parts) > MOST_PARTS:
        raise Unsupported(f"it joins more than {MOST_PARTS} tensors")
    if len({n for part in parts for n in unknowns_in(part.numel)}) > _MOST_LENGTHS:
        raise Unsupported(f"its parts have more than {_MOST_LENGTHS} lengths that vary")
    edges = [*itertools.accumulate((part.shape[axis] for part in parts), initial=0)]

    def element(read: Read, at: Position) -> Scalar:
        values = [
            read(part, replaced(at, axis, at[axis] - start)).widened(kind_of(out.dtype))
            for part, start in zip(parts, edges, strict=False)
        ]
        value = values.pop()
        while values:
            value = choose(below(at[axis], edges[len(values)]), values.pop(), value)
        return value

    return Tensor(out.shape, out.dtype, tuple(parts), element)


@rule("constant_pad_nd")
def _pad(out: Result, x: Tensor, pads: Sequence[Size], value: Any) -> Tensor:
    before = [0] * (len(x.shape) - len(pads) // 2) + list(pads[::2])[::-1]

    def element(read: Read, at: Position) -> Scalar:
        own = tuple(index - pad for index, pad in zip(at, before, strict=True))
        exists = ALWAYS
        for index, size in zip(own, x.shape, strict=True):
            exists &= inside(index, size)
        return choose(exists, read(x, own), value)

    return Tensor(out.shape, out.dtype, (x,), element)


@rule("slice_scatter", selects=True)
def _slice_scatter(
    out: Result, x: Tensor, part: Tensor, axis: int, start: Any, end: Any, step: Any
) -> Tensor:
    length = part.shape[axis]
    start = _start_of_slice(x.shape[axis], length, start, end, step)

    def element(read: Read, at: Position) -> Scalar:
        index = at[axis] - start
        is_replaced = inside(index, tidy(length * step)) & below(index % step, 1)
        value = read(part, replaced(at, axis, index // step)).widened(kind_of(out.dtype))
        return choose(is_replaced, value, read(x, at))

    return Tensor(out.shape, out.dtype, (x, part), element)


@rule("select_scatter", selects=True)
def _select_scatter(out: Result, x: Tensor, part: Tensor, axis: int, position: Size) -> Tensor:
    part = tensors.reshape(part, replaced(x.shape, axis, 1))
    return _slice_scatter(out, x, part, axis, _from_start(position, x.shape[axis]), None, 1)


def _triangle(x: Tensor, diagonal: Size, sign: int) -> Tensor:
    def element(read: Read, at: Position) -> Scalar:
        distance = constant((at[-1] - at[-2] - diagonal) * sign, "i64")
        return where(distance >= 0, read(x, at), 0)

    return Tensor(x.shape, x.dtype, (x,), element)


rule("triu")(lambda out, x, diagonal: _triangle(x, diagonal, 1))
rule("tril")(lambda out, x, diagonal: _triangle(x, diagonal, -1))


# ---- From nothing ----


def _fill(out: Result, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return tensors.copied(_expand(out, value), out.dtype)
    return tensors.filled(out.shape, value, out.dtype)


_EMPTY = "empty.memory_format", "empty_like", "new_empty", "new_empty_strided"
rule("zeros", "zeros_like", "new_zeros", "zero", *_EMPTY)(lambda out, *_: _fill(out, 0))
rule("ones", "ones_like", "new_ones")(lambda out, *_: _fill(out, 1))
rule("scalar_tensor")(lambda out, value, *_: _fill(out, value))
rule("full", "full_like", "fill")(lambda out, _, value, *__: _fill(out, value))
rule("new_full")(lambda out, _, __, value, *___: _fill(out, value))


def _steps(out: Result, start: Any, step: Any) -> Tensor:
    kind = kind_of(out.dtype)
    if out.dtype == torch.bool or (kind == "i64" and float in (type(start), type(step))):
        raise Unsupported("it rounds its steps")
    return Tensor(out.shape, out.dtype, (), lambda _, at: constant(at[0], kind) * step + start)


rule("arange.default")(lambda out, *_: _steps(out, 0, 1))
rule("arange.start")(lambda out, start, *_: _steps(out, start, 1))
rule("arange.start_step")(lambda out, start, _, step, *__: _steps(out, start, step))
rule("prims.iota")(lambda out, _, start, step, *__: _steps(out, start, step))
