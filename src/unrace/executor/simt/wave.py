"""The CTAs that run together, as rows of the same arrays. A wave holds whole clusters."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from unrace.executor.memory import UNITS
from unrace.executor.simt.grid import Grid, coordinates
from unrace.ir.arithmetic.lanes import Lanes

Unit = TypeVar("Unit")
# A NaN in every float format, so that reading what was never written cannot pass for a result.
UNWRITTEN = 0xFF


class Banks:
    """A private memory for each of `count` owners, `pitch` bytes apart. The first `size` bytes can
    be used.
    """

    def __init__(self, name: str, count: int, size: int) -> None:
        self.name, self.size, self.pitch = name, size, -(-max(size, 1) // 128) * 128
        self.bytes = np.full((count, self.pitch), UNWRITTEN, np.uint8)
        self._flat = {unit: self.bytes.reshape(-1).view(dtype) for unit, dtype in UNITS.items()}

    def cells(self, size: int) -> Lanes:
        return self._flat[size]


class Wave:
    """`live` marks the threads that have not exited. `on_exit` is told the rows in which some just have."""

    def __init__(self, grid: Grid, clusters: Lanes) -> None:
        self.grid, self.size = grid, len(clusters) * grid.cluster_size
        self.rows = np.arange(self.size)
        self.cluster, self.rank = clusters.repeat(grid.cluster_size), self.rows % grid.cluster_size
        self.live = np.tile(np.arange(grid.width) < grid.threads, (self.size, 1))
        self.strands: list[Any] = []
        self.on_exit: list[Callable[[Lanes], None]] = []
        self._units: dict[Any, Any] = {}
        self._polled: dict[object, tuple[Lanes, ...]] = {}
        self._polls = 0
        self._polls_at_loop: dict[int, int] = {}

    @cached_property
    def shared(self) -> Banks:
        return Banks("shared memory", self.size, self.grid.arguments.shared_bytes)

    @cached_property
    def local(self) -> Banks:
        return Banks("local memory", self.size * self.grid.width, self.grid.arguments.local_bytes)

    def unit(self, kind: Callable[["Wave"], Unit]) -> Unit:
        """The wave's one instance of a piece of hardware, made when it is first needed."""
        if kind not in self._units:
            self._units[kind] = kind(self)
        return self._units[kind]

    def poll(self, site: object, *seen: Lanes) -> None:
        """Notes what a strong read saw: a loop that keeps seeing the same is waiting."""
        before, self._polled[site] = self._polled.get(site), seen
        self._polls += 1
        self.grid.news += before is None or not all(map(np.array_equal, before, seen))

    def has_polled_since(self, loop: int) -> bool:
        """Since this was last asked for this loop."""
        before, self._polls_at_loop[loop] = self._polls_at_loop.get(loop, 0), self._polls
        return before != self._polls

    def cta_numbers(self) -> Lanes:
        """As findings number them."""
        x, y, z = self.grid.cta_index(self.cluster, self.rank)
        return x + self.grid.launch.grid[0] * (y + self.grid.launch.grid[1] * z)

    def name_of(self, row: int, thread: int | None = None) -> str:
        cta = "CTA ({}, {}, {})".format(*self.grid.cta_index(self.cluster[row], self.rank[row]))
        if thread is None:
            return cta
        return "thread ({}, {}, {}) of ".format(*coordinates(thread, self.grid.block)) + cta

    def release(self) -> None:
        """Its units refer back to it, and memory must not wait for the cycle collector."""
        self.__dict__.clear()
