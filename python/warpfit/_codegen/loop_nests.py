"""Finds the loops of one kernel, and the formulas of the tensors that it computes in them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from warpfit._codegen import scalars
from warpfit._codegen.indices import Axis, Division, Index, Position, address, flattened, reshaped
from warpfit._codegen.scalars import Scalar, walk
from warpfit._codegen.sizes import Size, divided, hint, product
from warpfit._codegen.tensors import Buffer, Tensor, load, terms_of

_MOST_REFINEMENTS = 4


class CannotFuse(Exception):
    """Says that these tensors cannot be computed in the same loops."""


class Store(NamedTuple):
    """Writes one value to a buffer in each iteration."""

    buffer: Buffer
    position: Position
    value: Scalar

    @property
    def address(self) -> Index:
        return address(self.position, self.buffer.strides)


class Product(NamedTuple):
    """Offers a template in place of a library's call. It hands its sums to an epilogue in turn."""

    result: Tensor
    element: Callable[[Scalar, Position], Scalar]  # of the result, from what is handed over
    write: Callable[["LoopNest"], Any]  # makes the Source that has this nest as its epilogue
    work: int  # multiplications
    needs_epilogue: bool = False  # to have a chance against the library


class LoopNest:
    """Computes `roots` in one set of loops, or raises CannotFuse.

    A thread is given values of the `kept` axes. The `reduced` ones run along a row, which a team of
    threads shares.
    """

    def __init__(self, roots: Sequence[Tensor], after: Product | None = None) -> None:
        self.roots, self._after = roots, after
        leader = after.result if after else roots[0]
        first = next((each for each in roots if each.reduction), leader)
        self.is_scan = first.is_scan
        if any(each.reduction and each.is_scan != self.is_scan for each in roots):
            raise CannotFuse
        self._shape, self._rank = first.shape, len(first.shape) - self.is_scan
        self._order: Sequence[int] = range(self._rank)
        if first.reduction:
            self._shape, self._order = first.reduction.source.shape, first.reduction.order
        self._factors = [[size] for size in self._shape]
        self.stores: dict[Tensor, Store] = {}
        self._build()
        for _ in range(0 if after else _MOST_REFINEMENTS):
            if not self._refine():
                break
            self._build()
        self.keep({store.buffer for store in self.stores.values()})

    def keep(self, needed: Collection[Buffer]) -> None:
        """Drops the stores to all other buffers, and notes what is then read and written."""
        self.stores = {root: store for root, store in self.stores.items() if store.buffer in needed}
        self.reads = {each.detail for each in self.loads()}
        self.writes = [store.buffer for store in self.stores.values()]

    def scalars(self) -> Iterator[Scalar]:
        return walk(store.value for store in self.stores.values())

    def loads(self) -> list[Scalar]:
        return [each for each in self.scalars() if each.op == "load"]

    def _build(self) -> None:
        self._axes = [[Axis(size) for size in factors if size != 1] for factors in self._factors]
        self.kept = [axis for axes in self._axes[: self._rank] for axis in axes]
        self.reduced = [axis for axes in self._axes[self._rank :] for axis in axes]
        self.position = tuple(
            flattened([*map(Index.of, axes)], [axis.size for axis in axes]) for axes in self._axes
        )
        self.origins: dict[int, str] = {}  # by serial
        self._elements: dict[tuple[Tensor, Position], Scalar] = {}
        self._read_at: dict[Tensor, Position] = {}
        # Readers come first, so that what they read is stored from where they read it.
        found = {root: self._placed(root) for root in reversed(self.roots)}
        self.stores = {root: found[root] for root in self.roots}

    def _placed(self, root: Tensor) -> Store:
        assert root.buffer is not None
        for position in self._placements(root):
            with suppress(CannotFuse):
                return Store(root.buffer, position, self._read(root, position))
        raise CannotFuse

    def _placements(self, root: Tensor) -> Iterator[Position]:
        if root in self._read_at:
            yield self._read_at[root]
        everything = range(len(self._shape))
        for order in dict.fromkeys(map(tuple, (self._order, everything, range(self._rank)))):
            shape = [self._shape[dim] for dim in order]
            if product(shape) == root.numel:
                yield reshaped([self.position[dim] for dim in order], shape, root.shape)
        if self.is_scan and root.shape == tuple(self._shape[dim] for dim in self._order):
            backwards = *self.position[:-1], self.position[-1] * -1 + (self._shape[-1] - 1)
            yield tuple(backwards[dim] for dim in self._order)
        left = list(everything)
        if sorted(map(str, root.shape)) == sorted(map(str, self._shape)):
            sizes = self._shape
            yield tuple(
                self.position[left.pop([sizes[dim] for dim in left].index(size))]
                for size in root.shape
            )

    def _read(self, tensor: Tensor, at: Position) -> Scalar:
        if (tensor, at) not in self._elements:
            self._elements[tensor, at] = self._element(tensor, at)
        return self._elements[tensor, at]

    def _element(self, tensor: Tensor, at: Position) -> Scalar:
        if self._after and tensor is self._after.result:
            if flattened(at, tensor.shape) != flattened(self.position, tensor.shape):
                raise CannotFuse
            handed = scalars.make("product", "f32", axes=self.kept)
            return self._after.element(handed, self.position).as_result(tensor.dtype)
        if tensor in self.roots:
            self._require_own(tensor, at)
        elif tensor.buffer is not None:
            return load(tensor.buffer, address(at, tensor.buffer.strides))
        if tensor.origin:
            self.origins[tensor.serial] = tensor.origin
        if tensor.formula:
            value = tensor.formula(self._read, at)
            value = value if tensor.is_view else value.as_result(tensor.dtype)
        else:
            value = self._scanned(tensor, at) if tensor.is_scan else self._reduced(tensor, at)
        if tensor in self.roots:
            self._read_at.setdefault(tensor, at)
        return value

    def _require_own(self, root: Tensor, at: Position) -> None:
        """Refuses to read any element, or any row's value, but the thread's own."""
        flat, every = flattened(at, root.shape), self.kept + self.reduced
        for axes in [every] if self.is_scan else [self.kept, every][: 1 if root.reduction else 2]:
            if product(axis.size for axis in axes) == root.numel and flat.counts(axes):
                return
        raise CannotFuse

    def _reduced(self, tensor: Tensor, at: Position) -> Scalar:
        assert tensor.reduction is not None
        source, name, which, _ = tensor.reduction
        shape = source.shape[len(at) :]
        own_shape = self._shape[self._rank :]
        if product(shape) != product(own_shape):
            raise CannotFuse
        within = reshaped(self.position[self._rank :], own_shape, shape)
        terms = terms_of(name, self._read(source, (*at, *within)), flattened(within, shape))
        reduction = scalars.make("reduce", terms[0].kind, terms, name, axes=self.kept)
        return scalars.result(reduction, which)

    def _scanned(self, tensor: Tensor, at: Position) -> Scalar:
        assert tensor.reduction is not None
        if at[-1] != self.position[-1] or tensor.shape[-1] != self._shape[-1]:
            raise CannotFuse
        term, axes = self._read(tensor.reduction.source, at), self.kept + self.reduced
        return scalars.make("scan", term.kind, [term], tensor.reduction.reducer, axes=axes)

    def _refine(self) -> bool:
        """Cuts an axis in two where formulas divide it, as a reshape makes them do."""
        indices = [index for each in self.scalars() for index in each.indices]
        indices += [index for store in self.stores.values() for index in store.position]
        cuts: dict[Axis, Size] = {}
        for atom in (atom for index in indices for atom in index.atoms()):
            if not isinstance(atom, Division):
                continue
            for axis, step in atom.of.terms:
                inner = divided(atom.by, step)
                if not isinstance(axis, Axis) or inner is None or hint(inner) <= 1:
                    continue
                if divided(axis.size, inner) not in (None, 1):
                    cuts[axis] = max(cuts.get(axis, inner), inner, key=hint)
        factors = [[size for axis in axes for size in _cut(axis, cuts)] for axes in self._axes]
        has_changed = sum(map(len, factors)) > sum(map(len, self._axes))
        self._factors = factors
        return has_changed


def _cut(axis: Axis, cuts: dict[Axis, Size]) -> list[Size]:
    return [divided(axis.size, cuts[axis]), cuts[axis]] if axis in cuts else [axis.size]
