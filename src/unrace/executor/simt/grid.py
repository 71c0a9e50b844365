"""One launch while it runs: its geometry, its memory, and what all its waves share."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from unrace.executor.arguments import Arguments
from unrace.executor.memory import Region, allocate
from unrace.ir.arithmetic.lanes import U32, Lanes
from unrace.model import cards, targets
from unrace.model.launch import Dim3, Launch
from unrace.model.threads import WARP

CLOCKS = re.compile(r"%(?:clock|globaltimer)(?:64|_lo|_hi)?")
UNMODELLED_REGISTERS = re.compile(
    r"%(?:pm\d(?:_64)?|current_graph_exec|reserved_smem_offset\w+|aggr_smem_size)"
)
_TICKS_PER_READING = 1000


def coordinates(number: Any, sizes: Dim3) -> tuple[Any, Any, Any]:
    return number % sizes[0], number // sizes[0] % sizes[1], number // (sizes[0] * sizes[1])


class Grid:
    """`news` counts the events that could end someone's wait. `journal`, if a list, gets the region, cell
    size, cells and old values of each write to global memory.
    """

    def __init__(
        self, launch: Launch, arguments: Arguments, output: Callable[[str], object], *, is_steered: bool
    ) -> None:
        assert launch.block and launch.cluster
        self.launch, self.arguments, self.memory, self.output = launch, arguments, arguments.memory, output
        self.block, self.cluster = launch.block, launch.cluster
        x, y, z = (size // part for size, part in zip(launch.grid, self.cluster, strict=True))
        self.cluster_grid = x, y, z
        self.threads, self.cluster_size, self.clusters = prod(self.block), prod(self.cluster), x * y * z
        self.width = -(-self.threads // WARP) * WARP
        self.sm_count = launch.sm_count or cards.nearest_card(launch.arch or "").sm_count
        self.clusters_started = 0
        self._chosen: Lanes = None
        self.news = 0
        self.is_steered = is_steered
        self.journal: list[tuple[Region, int, Lanes, Lanes]] | None = None
        self.recent_regions: dict[object, Region] = {}
        self._clock = 0

    def keep_clusters_of(self, ctas: Sequence[int]) -> None:
        indices = coordinates(np.array(ctas), self.launch.grid)
        x, y, z = (index // size for index, size in zip(indices, self.cluster, strict=True))
        self.run_only(np.unique(x + self.cluster_grid[0] * (y + self.cluster_grid[1] * z)))

    def run_only(self, clusters: Lanes) -> None:
        self._chosen, self.clusters, self.clusters_started = clusters, len(clusters), 0

    def start_clusters(self, most: int) -> Lanes:
        """The numbers of the next ones."""
        first, self.clusters_started = self.clusters_started, min(self.clusters_started + most, self.clusters)
        numbers = np.arange(first, self.clusters_started)
        return numbers if self._chosen is None else self._chosen[numbers]

    def before_writing(self, region: Region | None, cells: Lanes, index: Lanes) -> None:
        if region and self.journal is not None:
            self.journal.append((region, cells.itemsize, index, cells[index]))

    def read_clock(self, name: str) -> Lanes:
        self._clock += _TICKS_PER_READING
        return np.uint64(self._clock >> 32 * name.endswith("_hi"))

    def cta_index(self, cluster: Any, rank: Any) -> list[Any]:
        outer, inner = coordinates(cluster, self.cluster_grid), coordinates(rank, self.cluster)
        return [outer[axis] * self.cluster[axis] + inner[axis] for axis in range(3)]

    def special_register(self, name: str, cluster: Lanes, rank: Lanes) -> Lanes | None:
        """`cluster` and `rank` have a row for each CTA."""
        stem, _, axis_name = name.partition(".")
        if stem not in self._special:
            return None
        value = self._special[stem](cluster, rank)
        value = np.asarray(
            value["xyzw".index(axis_name or "x")] if isinstance(value, list | tuple) else value
        )
        value = value.astype(U32)
        return value.flat[0] if (value == value.flat[0]).all() else value

    @cached_property
    def _barrier_address(self) -> int:
        """A cooperative launch passes the two halves of the address of the grid's barrier."""
        return self.memory.add("the grid's barrier", allocate(64))

    @cached_property
    def _special(self) -> dict[str, Callable[[Lanes, Lanes], Any]]:
        thread = np.arange(self.width)[None, :]
        own = 1 << thread % WARP
        is_explicit = self.cluster_size > 1 or "reqnctapercluster" in self.arguments.program.directives
        fixed = {
            "%tid": coordinates(thread, self.block),
            "%ntid": self.block,
            "%nctaid": self.launch.grid,
            "%nclusterid": self.cluster_grid,
            "%cluster_nctaid": self.cluster,
            "%cluster_nctarank": self.cluster_size,
            "%is_explicit_cluster": is_explicit,
            "%laneid": thread % WARP,
            "%warpid": thread // WARP,
            "%nwarpid": 64,
            "%nsmid": self.sm_count,
            "%gridid": 1,
            "%lanemask_eq": own,
            "%lanemask_lt": own - 1,
            "%lanemask_le": 2 * own - 1,
            "%lanemask_gt": (1 << WARP) - 2 * own,
            "%lanemask_ge": (1 << WARP) - own,
            "%dynamic_smem_size": self.launch.smem or 0,
            "%total_smem_size": self.arguments.shared_bytes - targets.SHARED_START,
            "WARP_SZ": WARP,
        }

        def constantly(value: object) -> Callable[[Lanes, Lanes], Any]:
            return lambda *_: value

        return {name: constantly(value) for name, value in fixed.items()} | {
            "%ctaid": self.cta_index,
            "%clusterid": lambda cluster, _: coordinates(cluster, self.cluster_grid),
            "%cluster_ctaid": lambda _, rank: coordinates(rank, self.cluster),
            "%cluster_ctarank": lambda _, rank: rank,
            "%smid": lambda cluster, rank: (cluster * self.cluster_size + rank) % self.sm_count,
            "%envreg1": lambda *_: self._barrier_address >> 32,
            "%envreg2": lambda *_: self._barrier_address,
        }
