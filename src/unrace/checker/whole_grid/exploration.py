"""Covers the grid: one run for each class of clusters, and for each way that unknown data can steer it."""

from collections import deque
from dataclasses import dataclass, field
from math import prod

import numpy as np
from numpy.typing import NDArray

from unrace.checker.classes import Class, Sparse
from unrace.checker.kernel import Kernel, coordinates
from unrace.checker.outcomes import OutOfSteps, Run, Widen
from unrace.checker.plans import Plan, Plans
from unrace.checker.rules.asynchronous.tiles import Duplicate, Tiles
from unrace.checker.rules.flags.operations import Flags
from unrace.checker.runner import Runner
from unrace.checker.simt.machine import Focus
from unrace.checker.varying import MAX_ELEMENTS, TooWide
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.model.cards import nearest_card

MAX_STEPS = 100_000_000
MAX_GUESSED_PATHS = 64
_MAX_ROWS = 1 << 18  # clusters in one array
_STEPS_TO_START_A_RUN = 20_000
MOST_ORDERS = 400
STEPS_TO_REORDER = 2_000
# No further order of the flags is begun once a class has taken this many steps.
_STEPS_FOR_ORDERS = 1_000_000


@dataclass
class Exploration:
    """`covered` counts the clusters for which every path was run to its end, or to an error."""

    runs: list[Run] = field(default_factory=list)
    covered: int = 0
    classes: int = 0
    assumptions: list[str] = field(default_factory=list)
    duplicate: Duplicate | None = None
    tracked: frozenset[Op] = frozenset()
    flag_reads: frozenset[Op] = frozenset()  # the strong reads whose values the slice needs
    reads_global_flags: bool = False
    is_cut_short: bool = False  # some cluster was not followed to its end
    resident_clusters: int = 0  # in the runs with work stealing, which come last
    steps_one_by_one: int = 0  # about what it would take to run every cluster
    stealing_from: int | None = None

    @property
    def is_whole(self) -> bool:
        """Whether the footprints hold every access. A class may stop at a fault that real flags remove."""
        return not self.is_cut_short and all(
            run.trace.finished and not run.needs_real_counters for run in self.runs
        )

    @property
    def deals(self) -> list[list[Run]]:
        """The runs for each way in which the work was dealt out."""
        at = self.stealing_from
        return [self.runs] if at is None else [self.runs[:at], self.runs[at:]]


def explore(kernel: Kernel, focus: Focus, *, shortcuts: bool = True) -> Exploration:
    """Without `shortcuts` every cluster is a class of its own."""
    tracked: frozenset[Op] = frozenset()
    rows, budget = _MAX_ROWS if shortcuts else 1, MAX_STEPS
    while True:
        runner = Runner(kernel, tracked, budget, focus)
        try:
            return _Explorer(runner, rows).explore()
        except Widen as wider:
            tracked |= wider.stores
        except TooWide:
            rows = max(1, min(rows // 2, MAX_ELEMENTS // kernel.threads))
        budget = runner.scheduler.budget - _STEPS_TO_START_A_RUN


class _Explorer:
    def __init__(self, runner: Runner, rows: int) -> None:
        self.runner, self.rows = runner, rows
        self.kernel, self.machine = runner.kernel, runner.machine
        self.found = Exploration(
            tracked=self.machine.tracked, flag_reads=frozenset(self.machine.unit(Flags).valued)
        )
        self.weight = 1
        self.most_paths = MAX_GUESSED_PATHS
        self.tiles = self.machine.unit(Tiles)

    def explore(self) -> Exploration:
        kernel, found = self.kernel, self.found
        sizes = self._distinct_sizes()
        self.weight = kernel.clusters // prod(sizes)
        found.covered = self._cover(sizes) * self.weight
        found.duplicate = self.tiles.duplicate()
        if ops.TryCancel in kernel.program.by_type and kernel.clusters > 1:
            fitting = (kernel.launch.sm_count or nearest_card(kernel.arch).sm_count) // kernel.cluster_size
            self.machine.resident_clusters = max(1, min(fitting, kernel.clusters // 3))
            found.stealing_from, found.resident_clusters = len(found.runs), self.machine.resident_clusters
            self._cover((self.machine.resident_clusters,))
            self.machine.assume(
                "work stealing is checked with no cluster cancelled, and with them taken in turn"
            )
        found.assumptions = list(self.machine.assumptions)
        found.reads_global_flags = not found.flag_reads.isdisjoint(kernel.global_addresses)
        found.is_cut_short |= isinstance(self.runner.stop, OutOfSteps)
        return found

    def _distinct_sizes(self) -> tuple[int, ...]:
        """The grid in clusters, cut to one along each axis whose index the slice never reads."""
        kernel, names = self.kernel, self.runner.slice.lowering.readers
        if (
            self.rows == 1
            or any(atomic.destinations for _, atomic in kernel.program.find(ops.Atomic))
            or ops.TryCancel in kernel.program.by_type
            or self.tiles.is_wanted
            or not kernel.global_writers.isdisjoint(self.machine.focus.followed)
        ):
            return kernel.cluster_grid
        is_read = (any(stem + axis in names for stem in ("%ctaid.", "%clusterid.")) for axis in "xyz")
        return tuple(size if read else 1 for size, read in zip(kernel.cluster_grid, is_read, strict=True))

    def _cover(self, sizes: tuple[int, ...]) -> int:
        covered, (width, height, _) = 0, self.kernel.cluster_grid
        for first in range(0, prod(sizes), self.rows):
            numbers = np.arange(first, min(first + self.rows, prod(sizes)))
            if not self.machine.resident_clusters:
                x, y, z = coordinates(numbers, sizes)
                numbers = x + width * (y + height * z)
            if isinstance(self.runner.stop, OutOfSteps):
                break
            covered += self._cover_clusters(numbers)
        return covered

    def _cover_clusters(self, numbers: NDArray[np.int64]) -> int:
        covered, remaining = 0, np.ones(len(numbers), bool)
        while remaining.any() and not isinstance(self.runner.stop, OutOfSteps):
            group = Class(self.kernel.pool, numbers, remaining, may_start_over=True)
            try:
                covered += self._cover_class(group)
            except Sparse:
                covered += self._cover_clusters(numbers[group.alive])
            remaining &= ~group.alive
        return covered

    def _cover_class(self, group: Class) -> int:
        """Leaves in `group` the clusters that behave like its first."""
        plans, budget = Plans(MOST_ORDERS), self.runner.scheduler.budget
        runs, guessed = [self._run(group, Plan())], 1
        self.found.classes += not self.machine.resident_clusters
        if self.tiles.is_wanted and not self.machine.resident_clusters:
            self.tiles.end_run()
        queue = deque((group.alive, plan) for plan in _others(plans, Plan(), runs[0]))
        while queue and guessed < self.most_paths and not isinstance(self.runner.stop, OutOfSteps):
            alive, plan = queue.popleft()
            if plan.is_reordered and budget - self.runner.scheduler.budget > _STEPS_FOR_ORDERS:
                plans.is_exhaustive = False
                continue
            some = Class(self.kernel.pool, group.clusters, alive)
            runs.append(self._run(some, plan))
            guessed += not plan.is_reordered
            queue += [(some.alive, other) for other in _others(plans, plan, runs[-1])]
            if (rest := alive & ~some.alive).any():
                queue.append((rest, plan))
            if guessed + sum(each == Plan(each.flips) for _, each in queue) > self.most_paths:
                break
        if queue and not any(run.gaps for run in runs):
            reason = f"unknown data steers the synchronisation down more than {MAX_GUESSED_PATHS} paths"
            runs[0].gaps[runs[-1].last_guess] = reason
        if queue:
            self.most_paths = 1  # The verdict is open already, and no other path can prove an error.
            self.found.is_cut_short = True
        for assumption in orders_assumption(plans):
            self.machine.assume(assumption)
        self.found.runs += runs
        return 0 if any(run.gaps for run in runs) else int(group.alive.sum())

    def _run(self, group: Class, plan: Plan) -> Run:
        self.runner.scheduler.budget -= STEPS_TO_REORDER if plan.is_reordered else _STEPS_TO_START_A_RUN
        before = self._steps_left()
        run = self.runner.run(group, plan)
        run.clusters = int(group.alive.sum()) * self.weight * (not plan.is_reordered)
        self.found.steps_one_by_one += (before - self._steps_left()) * run.clusters * (plan == Plan())
        self.found.is_cut_short |= bool(run.gaps) and not run.trace.finished
        return run

    def _steps_left(self) -> int:
        """Not counting the work on arrays, which a single cluster does not need."""
        return self.runner.scheduler.budget + self.runner.scheduler.spent_on_arrays


def _others(plans: Plans, plan: Plan, run: Run) -> list[Plan]:
    return [
        *plans.other_guesses(plan, run.guessed),
        *plans.other_orders(plan, run.turns, run.may_be_overtaken),
    ]


def orders_assumption(plans: Plans) -> list[str]:
    if plans.is_exhaustive:
        return []
    return ["the flags and atomics can go in too many orders to try all; those tried stand for the rest"]
