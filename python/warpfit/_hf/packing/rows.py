"""Packs samples into rows, and leaves as much of the order to chance as full rows allow."""

import bisect
import heapq
import random
from collections.abc import Iterator, Sequence

# Long samples are sorted within this many, so that each epoch joins other ones.
_POOL = 512
# Samples up to this share of a row fill gaps in any order. Sorted, like lengths would share rows.
_SHORT = 1 / 16


def fill(lengths: Sequence[int], budget: int, chance: random.Random) -> list[list[int]]:
    """Puts each sample in the row where it leaves the least room."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # sorted pairs of a row's room and its number
    shortest = min(lengths, default=0)
    for sample in _order(lengths, budget, chance):
        place = bisect.bisect_left(gaps, (lengths[sample], 0))
        if place < len(gaps):
            room, row = gaps.pop(place)
            rows[row].append(sample)
        else:
            room, row = budget, len(rows)
            rows.append([sample])
        if room - lengths[sample] >= shortest:
            bisect.insort(gaps, (room - lengths[sample], row))
    for samples in rows:
        chance.shuffle(samples)
    return rows


def spread(rows: list[list[int]], count: int) -> list[list[int]]:
    """Halves the rows with the most samples until there are `count`."""
    heap = [(-len(row), list(row)) for row in rows]
    heapq.heapify(heap)
    while len(heap) < count:
        _, row = heapq.heappop(heap)
        for half in (row[::2], row[1::2]):
            heapq.heappush(heap, (-len(half), half))
    return [row for _, row in heap]


def _order(lengths: Sequence[int], budget: int, chance: random.Random) -> Iterator[int]:
    samples = chance.sample(range(len(lengths)), len(lengths))
    for start in range(0, len(samples), _POOL):
        pool = samples[start : start + _POOL]
        yield from sorted(pool, key=lambda sample: -max(lengths[sample], _SHORT * budget))
