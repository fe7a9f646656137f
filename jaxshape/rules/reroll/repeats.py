"""Finds the stretches of a sequence that repeat a block back to back, in O(n log n)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_BASE = np.uint64(0x9E3779B97F4A7C15)


class Repeat(NamedTuple):
    """`sequence[i] == sequence[i + period]` wherever both lie in `range(start, stop)`."""

    start: int
    stop: int
    period: int

    @property
    def trips(self) -> int:
        return (self.stop - self.start) // self.period

    @property
    def redundant(self) -> int:
        """The number of items after the first block, which rolling saves."""
        return (self.trips - 1) * self.period


def find_repeats(sequence: Sequence[int], min_trips: int) -> list[Repeat]:
    """Returns every maximal repeat of at least `min_trips` >= 3 blocks, with its shortest period."""
    items = np.asarray(sequence, dtype=np.uint64)
    found: dict[tuple[int, int], Repeat] = {}
    for period, first, last in _equal_blocks(items, min_trips - 1):
        # Less than a block is missing on either side. Comparing items also unmasks a collision of hashes.
        low, high = max(first - period, 0), min(last + period, len(items))
        differ = low + np.flatnonzero(items[low : high - period] != items[low + period : high])
        edge = int(np.searchsorted(differ, first))
        start = int(differ[edge - 1]) + 1 if edge else low
        stop = int(differ[edge]) + period if edge < len(differ) else high
        if (repeat := Repeat(start, stop, period)).trips >= min_trips:
            found.setdefault((start, stop), repeat)
    return list(found.values())


def _equal_blocks(items: np.ndarray, count: int) -> Iterator[tuple[int, int, int]]:
    """Cut the items into blocks of each length, and yield (length, start, stop) where `count` hash alike.

    Wherever it starts, a repeat of n trips covers n - 1 of these blocks. There are len(items) / length
    blocks of each length, which sums to n log n.
    """
    powers = np.cumprod(np.full(len(items) + 1, _BASE))
    prefix = np.cumsum(np.append(np.uint64(0), (items + np.uint64(1)) * powers[:-1]))
    for length in range(1, len(items) // (count + 1) + 1):
        hashes = np.diff(prefix[::length])
        same = hashes[:-1] * powers[length - 1] == hashes[1:]
        if np.count_nonzero(same) >= count - 1:
            edges = np.flatnonzero(np.diff(same, prepend=False, append=False)).reshape(-1, 2)
            for first, last in edges[edges[:, 1] - edges[:, 0] >= count - 1].tolist():
                yield length, first * length, (last + 1) * length
