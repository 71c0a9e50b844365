"""The second pass: global memory, in a wider slice, with the clusters run side by side.

Its cost grows with the data that a launch moves, so by default it runs only as far as a small budget allows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from unrace.checker.classes import Class
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Endless, OutOfSteps, Run, Widen
from unrace.checker.rules.memory.addressing import strength
from unrace.checker.runner import Runner
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.ordering.events import Strength
from unrace.ordering.faults import Fault, TooLarge
from unrace.ordering.global_races import find_global_faults

FULL_STEPS = 100_000_000
# By default the whole grid runs if it fits the larger budget, and otherwise a sample within the smaller.
WHOLE_GRID_STEPS = 250_000
SAMPLE_STEPS = 40_000
# A kernel that reads what it writes is what this pass is for, so it gets this many times as much.
_READ_BACK_FACTOR = 6
_MAX_RESTARTS = 4


@dataclass
class GlobalOutcome:
    """`shortfall` says why the pass is not complete; `at` is where. `endless` is a loop that never ends."""

    run: Run | None = None
    faults: list[Fault] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    clusters: int = 0
    shortfall: str = ""
    at: Op | None = None
    over_budget: bool = False
    endless: Endless | None = None


def check_global(kernel: Kernel, tracked: frozenset[Op], *, full: bool) -> GlobalOutcome:
    factor = _READ_BACK_FACTOR if _reads_back(kernel) else 1
    sample, whole = (FULL_STEPS, FULL_STEPS) if full else (SAMPLE_STEPS * factor, WHOLE_GRID_STEPS * factor)
    for _ in range(_MAX_RESTARTS):
        try:
            return _run(Runner(kernel, tracked, sample, sees_global=True), whole - sample, full)
        except Widen as wider:
            tracked |= wider.stores
    return GlobalOutcome(shortfall="its addresses pass through too many values in shared memory")


def _reads_back(kernel: Kernel) -> bool:
    return any(
        (isinstance(op := kernel.program.body[position], ops.Atomic) and bool(op.destinations))
        or (not writes and kernel.may_be_written(address))
        for position, address, writes in kernel.pointers.global_accesses
    )


def _choose_clusters(runner: Runner, reserve: int, full: bool) -> Iterator[int]:
    """All of them if they fit, or else the first, its neighbours along each axis, and the last."""
    scheduler, total = runner.scheduler, runner.kernel.clusters
    start = scheduler.budget
    yield 0
    left = scheduler.budget
    # Later clusters cost less than the first, since they reuse what depends only on the thread.
    if total == 1 or not (full or left + reserve * (total <= 8) >= (start - left) // 2):
        return
    scheduler.budget += reserve
    yield 1
    cost = left + reserve - scheduler.budget
    if full or cost * (total - 2) <= scheduler.budget:
        yield from range(2, total)
        return
    scheduler.budget -= reserve
    width, height, _ = runner.kernel.cluster_grid
    for number in sorted({width, width * height, total - 1}):
        if 1 < number < total and cost <= scheduler.budget:
            yield number


def _run(runner: Runner, reserve: int, full: bool) -> GlobalOutcome:
    kernel, outcome = runner.kernel, GlobalOutcome()

    def counted() -> Iterator[int]:
        for number in _choose_clusters(runner, reserve, full):
            yield number
            outcome.clusters += 1

    everyone = Class(kernel.pool, np.zeros(1, np.int64), np.ones(1, bool))
    run = outcome.run = runner.run(everyone, clusters=counted())
    outcome.assumptions = list(runner.machine.assumptions)
    outcome.endless = runner.stop if isinstance(runner.stop, Endless) else None
    outcome.over_budget = isinstance(runner.stop, OutOfSteps) or (
        outcome.clusters < kernel.clusters and not runner.stop
    )
    if run.guessed:
        run.gaps.setdefault(run.last_guess, "unknown data steers the synchronisation")
    if not run.trace.finished and not run.gaps:
        run.gaps[None] = "the launch does not run to its end"
    outcome.at, outcome.shortfall = next(iter(run.gaps.items()), (None, ""))
    try:
        outcome.faults = [
            fault for fault in find_global_faults(run.trace, run.cluster_of) if _is_sure(fault, run)
        ]
    except TooLarge:
        outcome.shortfall = "too many accesses share their addresses"
    return outcome


def _is_sure(fault: Fault, run: Run) -> bool:
    """A guessed path may not be taken by both CTAs, and a flag that could not be followed may order them."""
    if run.doubtful:
        return False
    if fault.first is None or fault.first.cta == fault.second.cta:
        return True
    unfollowed = (strength(gap) for gap in run.gaps if isinstance(gap, ops.MemoryOp))
    return not run.guessed and all(each in (Strength.WEAK, Strength.FLOAT_SUM) for each in unfollowed)
