"""Executes a launch: all its CTAs, a wave at a time."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache

from threadpoolctl import ThreadpoolController

from unrace.executor.arguments import Arguments
from unrace.executor.code import Code
from unrace.executor.memory import Bytes, DeviceMemory
from unrace.executor.programs import resolved
from unrace.executor.scheduler import Scheduler
from unrace.executor.simt.grid import Grid
from unrace.executor.steering import Schedule
from unrace.executor.stops import TooLong
from unrace.executor.workers import share_out, usable_workers
from unrace.model.launch import Launch

# The first wave also pays for warming up, so a projection must rest on this much of the limit.
_TRUSTED_SHARE = 0.02
_SAMPLE_SECONDS = 2.0
_SECONDS_BETWEEN_PROGRESS = 1.0
# Starting the workers, and taking their writes back, is worth it from this much work on.
_SHARED_FROM_SECONDS = 0.5

_code = lru_cache(maxsize=32)(Code)
_thread_pools = cache(ThreadpoolController)


def execute(
    launch: Launch,
    memory: DeviceMemory,
    *,
    variables: dict[str, Bytes] | None = None,
    limit_seconds: float | None = None,
    progress: Callable[[int, int], object] | None = None,
    output: Callable[[str], object] | None = None,
    schedule: Schedule | None = None,
    ctas: Sequence[int] = (),
    jobs: int | None = None,
) -> None:
    """Runs the launch with real values, and changes `memory` in place. Raises `Stopped` if it cannot finish.

    `variables` keeps the module's own variables between launches. `progress` gets the CTAs done and their
    total, and `output` what the kernel prints. Past `limit_seconds`, or as soon as the pace shows that it
    will be, it raises `TooLong`. With `ctas`, only the clusters of those are run. A long launch uses up to
    `jobs` cores, by default all.
    """
    scheduler = _prepare(launch, memory, variables, output or sys.stdout.write, schedule)
    if ctas:
        scheduler.grid.keep_clusters_of(ctas)
    pace = _Pace(scheduler.grid, usable_workers(scheduler, jobs), limit_seconds, progress)
    with _thread_pools().limit(limits=1, user_api="blas"):  # Each product is too small to share.
        scheduler.run(
            pace.tick, until=pace.is_worth_sharing, together=schedule.resident_ctas if schedule else 0
        )
        if scheduler.ctas_done < pace.total:
            share_out(scheduler, pace.workers, pace.tick)


def estimate_seconds(
    launch: Launch, memory: DeviceMemory, variables: dict[str, Bytes] | None = None
) -> float:
    """For one core. It runs a wave and undoes its writes; if even that takes seconds, it gives a
    lower bound.
    """
    scheduler = _prepare(launch, memory, variables, lambda _: None, None)
    grid = scheduler.grid
    grid.journal, pace = [], _Pace(grid, 1, None)

    def stop_in_time(_: int) -> None:
        if pace.spent() > _SAMPLE_SECONDS:
            raise TooLong(pace.spent())

    try:
        with suppress(TooLong):
            scheduler.run(stop_in_time, until=lambda: True)
        return pace.spent() * grid.clusters / grid.clusters_started
    finally:
        for region, size, index, old in reversed(grid.journal):
            region.cells(size)[0][index] = old


def _prepare(
    launch: Launch,
    memory: DeviceMemory,
    variables: dict[str, Bytes] | None,
    output: Callable[[str], object],
    schedule: Schedule | None,
) -> Scheduler:
    launch, program = resolved(launch)
    grid = Grid(
        launch, Arguments(launch, program, memory, variables), output, is_steered=schedule is not None
    )
    return Scheduler(grid, Code(program, schedule) if schedule else _code(program))


class _Pace:
    """Counts processor time, so that a busy machine does not change what is too long."""

    def __init__(
        self,
        grid: Grid,
        workers: int,
        limit_seconds: float | None,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        self.total, self.workers = grid.clusters * grid.cluster_size, workers
        self._grid, self._limit, self._progress, self._reported = grid, limit_seconds, progress, 0.0
        self._began, self._done, self._seconds_left = time.thread_time(), 0, 0.0

    def spent(self) -> float:
        return time.thread_time() - self._began

    def is_worth_sharing(self) -> bool:
        return self.workers > 1 and self._seconds_left > _SHARED_FROM_SECONDS

    def tick(self, done: int, seconds_in_workers: float = 0) -> None:
        own, is_new, self._done = self.spent(), done != self._done, done
        spent = own + seconds_in_workers / self.workers
        if self._progress and (is_new or spent - self._reported > _SECONDS_BETWEEN_PROGRESS):
            self._progress(done, self.total)
            self._reported = spent
        # Those that are still running have taken at least this long, and the rest are taken to be like them.
        counted = done if is_new else self._grid.clusters_started * self._grid.cluster_size
        self._seconds_left = (own + seconds_in_workers) * (self.total - counted) / counted
        projected = spent + self._seconds_left / self.workers
        limit = math.inf if self._limit is None or done == self.total else self._limit
        if projected > limit and spent > _TRUSTED_SHARE * limit:
            raise TooLong(projected, at_least=not is_new)
