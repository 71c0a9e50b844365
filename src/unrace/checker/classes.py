"""Sorts the clusters of a grid into classes while one of them runs.

Values hold a row for each cluster. Whenever a value decides something, the clusters that disagree with the
first are set aside for another run. Those left at the end did exactly what the first did.

Where clusters run side by side, a row stands for a whole set of them that shares no byte with another's.
"""

import math

import numpy as np
from numpy.typing import NDArray

from unrace.checker.arguments import BUFFER_SHIFT
from unrace.checker.simt.lanes import Lanes
from unrace.checker.values import Known, Pool, Varying
from unrace.checker.varying import ZERO, Tiled
from unrace.model.threads import Indices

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
        self._shifts: dict[int, Indices] = {}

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
        self._agree_in_steps(value, lanes)
        example = self.example(value)
        if isinstance(example, int):
            return example
        row = example.array[0, lanes.threads]
        return int(row[0]) if (row == row[0]).all() else example

    def keep_first(self) -> None:
        self.alive &= np.arange(len(self.alive)) == self.row

    def shifted(self, address: Known, lanes: Lanes) -> Known:
        """The first row's global address. Another stays if its own has that row's shift for the buffer."""
        if len(self.alive) == 1:
            return address
        self._agree_in_steps(address, lanes)
        self.shift_by(np.asarray(address if isinstance(address, int) else address.at(lanes.first), np.uint64))
        example = self.example(address)
        if not isinstance(example, int) and np.ptp(example.at(lanes.threads) >> BUFFER_SHIFT):
            self.keep_first()
        return example

    def shift_by(self, addresses: NDArray[np.uint64]) -> None:
        """The same, for an address in each row."""
        addresses = np.broadcast_to(addresses, len(self.alive))
        shifts, buffers = (addresses - addresses[self.row]).view(np.int64), addresses >> BUFFER_SHIFT
        self.alive &= buffers == buffers[self.row]
        self.alive &= shifts == self._shifts.setdefault(int(buffers[self.row]), shifts)

    def _agree_in_steps(self, value: Known, lanes: Lanes) -> None:
        """From one thread to the next."""
        if isinstance(value, Tiled) and value.kinds is not ZERO:
            rows = value.rows.array[:, lanes.threads % value.rows.array.shape[1]]
            steps, kinds = rows - rows[:, :1], value.kinds.array
            self.alive &= (steps == steps[kinds[self.row]]).all(axis=1)[kinds]
