"""Orders a kernel's axes so that its reads and writes of memory are coalesced."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from warpfit._codegen.indices import Axis, Index
from warpfit._codegen.loop_nests import LoopNest
from warpfit._codegen.sizes import Size, divides, hint, product, tidy
from warpfit._codegen.tensors import Buffer

_WIDEST_ACCESS, _MOST_LANES = 16, 8
# Below a quarter of these bytes, another launch costs more than wasted sectors do.
_LEAST_UNCOALESCED = 2**22


@dataclass(frozen=True)
class Access:
    """Is one load or store of a loop nest."""

    buffer: Buffer
    index: Index

    @cached_property
    def weight(self) -> int:
        """The bytes that it moves, if caches catch every repeat."""
        visits = hint(product(axis.size for axis in self.index.axes))
        return min(visits * self.buffer.dtype.itemsize, self.buffer.bytes)


class LoopOrder:
    """Sorts a nest's axes, and joins neighbours that every index walks as one into the inner."""

    def __init__(self, nest: LoopNest, vector: Axis | None = None) -> None:
        """Leaves the axes as they are if it is given `vector`, the one that lanes run along."""
        self.accesses = [Access(store.buffer, store.address) for store in nest.stores.values()]
        self.accesses += [Access(each.detail, each.indices[0]) for each in nest.loads()]
        indices = [index for each in nest.scalars() for index in each.indices]
        indices += [each.index for each in self.accesses]
        self.indices = {inner for index in indices for inner in index.nested()}
        self.sizes: dict[Axis, Size] = {axis: axis.size for axis in nest.kept + nest.reduced}
        self.dropped: set[Axis] = set()
        self.kept, self.reduced = nest.kept, nest.reduced
        self.crossing: Axis | None = None  # The axis along which some other tensor is dense.
        if vector is not None:
            self.vector = vector
            self.sizes.setdefault(vector, 1)
        else:
            self._arrange(len(nest.stores), nest.is_scan)
        self.lanes = self._most_lanes()

    def _arrange(self, stores: int, keeps_order: bool) -> None:
        candidates = self.accesses if self.reduced else self.accesses[:stores]
        leader = max(candidates, key=lambda each: each.weight)
        slope = leader.index.slope_key
        self.kept = self._joined(sorted(self.kept, key=slope, reverse=True)) or [Axis(1)]
        self.sizes.setdefault(self.kept[0], 1)
        terms = self.reduced if keeps_order else sorted(self.reduced, key=slope, reverse=True)
        self.reduced = self._joined(terms)
        self.vector = min(self.reduced[-1:] + self.kept[-1:], key=slope)
        if self.reduced:
            return
        for access in sorted(self.accesses, key=lambda each: -each.weight):
            nearest = min(self.kept, key=access.index.slope_key)
            is_far = access.index.slope(self.vector) >= 8 > access.index.slope(nearest) > 0
            if is_far and 4 * access.weight >= leader.weight and hint(self.sizes[nearest]) >= 4:
                self.crossing = nearest
                break

    def _joined(self, axes: Sequence[Axis]) -> list[Axis]:
        joined: list[Axis] = []
        for axis in reversed(axes):
            inner = joined[0] if joined else None
            if inner is not None and all(
                index.step(axis) == tidy(index.step(inner) * self.sizes[inner])
                for index in self.indices
            ):
                self.sizes[inner] = tidy(self.sizes[inner] * self.sizes.pop(axis))
                self.dropped.add(axis)
            else:
                joined.insert(0, axis)
        return joined

    def _most_lanes(self) -> int:
        heaviest = max(each.weight for each in self.accesses)
        narrowest = min(
            max(each.buffer.dtype.itemsize, 4 * (not each.buffer.dtype.is_floating_point))
            for each in self.accesses
            if 4 * each.weight >= heaviest
        )
        lanes = min(max(_WIDEST_ACCESS // narrowest, 4), _MOST_LANES)
        while not divides(lanes, self.sizes[self.vector]):
            lanes //= 2
        return lanes

    @property
    def is_along_rows(self) -> bool:
        return self.vector in self.reduced

    def count(self, axes: Iterable[Axis]) -> Size:
        return product(self.sizes[axis] for axis in axes)

    def is_packed(self, index: Index) -> bool:
        """Tells whether the lanes are neighbours in memory, from an aligned start."""
        others = [step for atom, step in index.terms if atom not in (self.vector, *self.dropped)]
        is_dense = index.step(self.vector) == 1 and index.is_linear_in(self.vector)
        return is_dense and divides(self.lanes, index.offset, *others)

    @property
    def is_uncoalesced(self) -> bool:
        """Tells whether a reduction, which has no tiles, would walk a large tensor in strides."""
        heaviest = max(each.weight for each in self.accesses)
        least = max(heaviest, _LEAST_UNCOALESCED)
        large = [each for each in self.accesses if 4 * each.weight >= least]
        return any(each.index.slope(self.vector) >= 8 for each in large)

    @property
    def favours_lanes(self) -> bool:
        """Tells whether most lanes are packed. Gathered ones pull a warp's accesses apart."""
        moving = [each for each in self.accesses if self.vector in each.index.axes]
        near = [each for each in moving if 0 < each.index.slope(self.vector) < 8]
        scattered = sum(each.weight for each in near if not self.is_packed(each.index))
        return 2 * scattered <= sum(each.weight for each in near)
