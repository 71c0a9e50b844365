"""Known values that differ between threads, between clusters, or both.

One that differs in both ways is not stored for each pair. Nearly always it is a number for each cluster plus
one of a few rows of numbers for each thread, and swizzled or table-driven tile schedulers keep that form.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unrace.model.threads import Indices

Array = NDArray[Any]  # always uint64; NumPy's stubs lose that in arithmetic with Python integers
MASK64 = (1 << 64) - 1
MAX_ELEMENTS = 1 << 21


class TooWide(Exception):
    """A value varies by both thread and cluster in too many ways to hold for so many clusters."""


class Varying:
    """`array` has a row for each cluster and one column, or one row and a column for each thread."""

    __slots__ = ("array", "by_cluster", "by_thread")

    def __init__(self, array: Array) -> None:
        self.array = array
        self.by_cluster = array.shape[0] > 1
        self.by_thread = array.shape[1] > 1

    def at(self, threads: Any) -> Array:
        """These threads' columns."""
        return self.array[:, threads % self.array.shape[1]]

    def of_clusters(self, rows: Indices | slice) -> Array:
        return self.array[rows] if self.by_cluster else self.array


class Part:
    """An array of signed numbers whose first is 0. Equal ones are one object."""

    def __init__(self, array: Indices) -> None:
        self.array = array
        self.low, self.high = int(array.min()), int(array.max())

    @cached_property
    def stray_bits(self) -> int:
        """Every bit that is set in some number, which bounds their alignment."""
        return int(np.bitwise_or.reduce(self.array, axis=None))


ZERO = Part(np.zeros(1, np.int64))  # the same for every cluster
ZERO_ROW = Part(np.zeros((1, 1), np.int64))  # the same for every thread


class Tiled(Varying):
    """`offset + base[cluster] + rows[kinds[cluster], thread]`, modulo 2**`bits`.

    Adding a constant only changes `offset`, so a pointer that steps through a loop costs nothing.
    """

    __slots__ = ("base", "bits", "kinds", "offset", "rows")

    def __init__(self, offset: int, base: Part, kinds: Part, rows: Part, bits: int) -> None:
        self.offset, self.base, self.kinds, self.rows, self.bits = offset, base, kinds, rows, bits
        self.by_cluster, self.by_thread = base is not ZERO or kinds is not ZERO, rows is not ZERO_ROW

    def __getattr__(self, name: str) -> Array:
        if name != "array":
            raise AttributeError(name)
        if max(len(self.base.array), len(self.kinds.array)) * self.rows.array.shape[1] > MAX_ELEMENTS:
            raise TooWide
        return self.of_clusters(slice(None))

    @property
    def low(self) -> int:
        return self.offset + self.base.low + self.rows.low

    @property
    def high(self) -> int:
        return self.offset + self.base.high + self.rows.high

    def at(self, threads: Any) -> Array:
        columns = self.rows.array[:, threads % self.rows.array.shape[1]][self.kinds.array]
        return self._bits_of(columns + self.base.array.reshape(-1, *[1] * (columns.ndim - 1)))

    def of_clusters(self, rows: Indices | slice) -> Array:
        base, kinds = (part.array if part is ZERO else part.array[rows] for part in (self.base, self.kinds))
        return self._bits_of(base[:, None] + self.rows.array[kinds])

    def _bits_of(self, sums: Indices) -> Array:
        return sums.view(np.uint64) + (self.offset & MASK64) & (1 << self.bits) - 1


def signed(array: Array, bits: int) -> Indices:
    """The low `bits` of each number, as two's complement."""
    return (array << 64 - bits).view(np.int64) >> 64 - bits


def distinct(*keys: NDArray[Any]) -> tuple[Indices, Indices]:
    """For each combination of the keys, its first position; and for each position, which it has."""
    which, count = np.zeros(1, np.int64), 1
    for key in keys:
        low, high = int(key.min()), int(key.max())
        if low == high:
            continue
        if high - low < 1 << 30:
            key = (key - key.dtype.type(low)).astype(np.int64)
        else:
            key, low, high = np.unique(key, return_inverse=True)[1], 0, len(key)
        which, count = _renumbered(which * (high - low + 1) + key, count * (high - low + 1))
    firsts = np.empty(count, np.int64)
    firsts[which[::-1]] = np.arange(len(which) - 1, -1, -1)
    return firsts, which


def _renumbered(numbers: Indices, limit: int) -> tuple[Indices, int]:
    if limit > 8 * len(numbers):
        found, which = np.unique(numbers, return_inverse=True)
        return which, len(found)
    used = np.zeros(limit, bool)
    used[numbers] = True
    ranks = np.cumsum(used) - 1
    return ranks[numbers], int(ranks[-1]) + 1
