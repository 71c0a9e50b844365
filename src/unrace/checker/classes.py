"""Sorts the clusters of a grid into classes while one of them runs.

Values hold a row for each cluster. Whenever a value decides something, the clusters that disagree with the
first are set aside for another run. Those left at the end did exactly what the first did.
"""

import math

import numpy as np
from numpy.typing import NDArray

from unrace.checker.simt.lanes import Lanes
from unrace.checker.values import Array, Known, Pool, Varying

_MAX_SPLIT = 4
_ELEMENTS_WORTH_A_RESTART = 500_000
_SPARSE = 4


class Sparse(Exception):
    """Most rows belong to clusters that were set aside, so the others are better run again by themselves."""


class Class:
    """`clusters` gives each row's number in the grid. `alive` marks the rows still in the class."""

    def __init__(
        self,
        pool: Pool,
        clusters: NDArray[np.int64],
        alive: NDArray[np.bool_],
        *,
        may_start_over: bool = False,
    ) -> None:
        self.pool, self.clusters, self.alive = pool, clusters, alive.copy()
        self._patience = pool.elements + _ELEMENTS_WORTH_A_RESTART if may_start_over else math.inf
        self.row = int(alive.argmax())
        self.cluster = pool.of(clusters[:, None])

    def example(self, value: Known) -> Known:
        """The first cluster's value, for something on which the others need not agree."""
        if isinstance(value, Varying) and value.by_cluster:
            return self.pool.of(value.array[self.row : self.row + 1])
        return value

    def sort_out(self, arrays: list[Array]) -> int | None:
        """Keeps the clusters that agree with the first in these, unless that makes many more classes."""
        if self.pool.elements > self._patience and self.alive.sum() * _SPARSE <= len(self.alive):
            raise Sparse
        if not arrays:
            return None
        living = np.hstack([array[self.alive] for array in arrays])
        digests = living @ np.arange(1, 2 * living.shape[1], 2, dtype=np.uint64)
        if len(np.unique(digests)) > _MAX_SPLIT:
            return None
        self.alive[self.alive] = (living == living[0]).all(axis=1)
        return self.row

    def agree(self, value: Known, lanes: Lanes) -> Known:
        """The value in these threads: an integer if they all have the same."""
        if isinstance(value, int):
            return value
        array = value.array if lanes.is_everyone or not value.by_thread else value.at(lanes.threads)
        row = array[self.row if value.by_cluster else 0]
        if value.by_cluster:
            self.alive &= (array == row).all(axis=1)
        elif lanes.is_everyone:
            return value
        return int(row[0]) if len(row) == 1 or (row == row[0]).all() else self.example(value)
