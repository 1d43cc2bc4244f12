"""Lowers the ops that read or write at positions which a tensor holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from warpfit._codegen import tensors
from warpfit._codegen.indices import Index, Lookup, Position
from warpfit._codegen.rules.table import Result, rule
from warpfit._codegen.scalars import Scalar, call, constant, kind_of, walk, where
from warpfit._codegen.sizes import Size, replaced
from warpfit._codegen.tensors import CHECKS, Read, Tensor, Unsupported, broadcast_position, load


def _checked(position: Scalar, size: Size) -> Scalar:
    return call("checked", position, size, load(CHECKS, Index()))


def _after(checks: Sequence[Scalar], value: Scalar) -> Scalar:
    """Keeps the checks of a value that is the same at any position, and so does not read them."""
    needed = set(walk([value]))
    for check in checks:
        value = value if check in needed else where(call("equal", check, check), value, value)
    return value


def _looked_up(
    out: Result, x: Tensor, keys: dict[int, Tensor], *, is_checked: bool = True, wraps: bool = False
) -> Tensor:
    """Indexes x. The keys are broadcast together, and take the place of their axes."""
    first, last = min(keys), max(keys)

    def element(read: Read, at: Position) -> Scalar:
        end = len(at) - (len(x.shape) - 1 - last)
        found = []
        for axis, key in keys.items():
            value, size = read(key, broadcast_position(key, at[first:end])), x.shape[axis]
            value = where(value < 0, value + size, value) if wraps else value
            found.append(Lookup(_checked(value, size) if is_checked else value, size))
        value = read(x, (*at[:first], *map(Index.of, found), *at[end:]))
        return _after([each.value for each in found if is_checked], value)

    return Tensor(out.shape, out.dtype, (x, *keys.values()), element)


def _index(is_checked: bool, out: Result, x: Tensor, keys: Sequence[Tensor | None]) -> Tensor:
    given = {axis: key for axis, key in enumerate(keys) if key is not None}
    are_apart = len(given) != max(given) - min(given) + 1
    if are_apart or any(key.dtype.itemsize < 4 for key in given.values()):
        raise Unsupported("it takes masks, or indices that are not neighbours")
    return _looked_up(out, x, given, is_checked=is_checked, wraps=True)


rule("index.Tensor", is_checked=True)(partial(_index, True))
rule("_unsafe_index")(partial(_index, False))  # Resampling is traced as this.
rule("embedding", is_checked=True)(lambda out, table, key, *_: _looked_up(out, table, {0: key}))


def _require_axes(*operands: Tensor) -> None:
    if not all(each.shape for each in operands):
        raise Unsupported("it takes a tensor without axes")


@rule("index_select.default", is_checked=True)
def _index_select(out: Result, x: Tensor, axis: int, key: Tensor) -> Tensor:
    _require_axes(x)
    return _looked_up(out, x, {axis % len(x.shape): tensors.reshape(key, [key.numel])})


@rule("gather.default", is_checked=True)
def _gather(out: Result, x: Tensor, axis: int, key: Tensor, _: bool) -> Tensor:
    _require_axes(x, key)

    def element(read: Read, at: Position) -> Scalar:
        found = Lookup(_checked(read(key, at), x.shape[axis]), x.shape[axis])
        return _after([found.value], read(x, replaced(at, axis, Index.of(found))))

    return Tensor(out.shape, out.dtype, (x, key), element)


@rule("scatter.value", "scatter.src", is_checked=True)
def _scatter(out: Result, x: Tensor, axis: int, key: Tensor, source: Any) -> Tensor:
    """Lowers it to a comparison if a row has one key, as in the gradient of a loss or a maximum."""
    _require_axes(x, key)
    sources = [source] if isinstance(source, Tensor) else []
    if any(each.shape != replaced(x.shape, axis, 1) for each in (key, *sources)):
        raise Unsupported("it does not write just one element of each row")

    def element(read: Read, at: Position) -> Scalar:
        row = replaced(at, axis, Index())
        is_written = call("equal", _checked(read(key, row), x.shape[axis]), at[axis])
        value = read(source, row) if sources else constant(source, kind_of(x.dtype))
        return where(is_written, value, read(x, at))

    return Tensor(out.shape, out.dtype, (x, key, *sources), element)
