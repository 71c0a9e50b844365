"""Sorts the clusters of a grid into classes while one of them runs.

Values hold a row for each cluster. Whenever a value decides something, the clusters that disagree with the
first are set aside for another run. Those left at the end did exactly what the first did.
"""

import math

import numpy as np
from numpy.typing import NDArray

from unrace.checker.simt.lanes import Lanes
from unrace.checker.values import Known, Pool, Varying
from unrace.checker.varying import ZERO, Tiled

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
            return self.pool.of(value.of_clusters(slice(self.row, self.row + 1)))
        return value

    def start_over_if_sparse(self) -> None:
        if self.pool.elements > self._patience and self.alive.sum() * _SPARSE <= len(self.alive):
            raise Sparse

    def agree(self, value: Known, lanes: Lanes) -> Known:
        """The value in these threads: an integer if they all have the same."""
        if isinstance(value, int) or (lanes.is_everyone and not value.by_cluster):
            return value
        if value.by_cluster:
            firsts = value.at(lanes.first)
            self.alive &= firsts == firsts[min(self.row, len(firsts) - 1)]
        if isinstance(value, Tiled) and value.kinds is not ZERO:
            rows = value.rows.array[:, lanes.threads]
            steps, kinds = rows - rows[:, :1], value.kinds.array
            self.alive &= (steps == steps[kinds[self.row]]).all(axis=1)[kinds]
        example = self.example(value)
        if isinstance(example, int):
            return example
        row = example.array[0, lanes.threads]
        return int(row[0]) if (row == row[0]).all() else example
