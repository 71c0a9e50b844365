"""The second pass: global memory, in a wider slice, with the clusters run side by side.

Its cost grows with the data that a launch moves, so by default it runs only as far as a small budget allows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from unrace.interpreter.classes import Class
from unrace.interpreter.instructions.addressing import strength_of
from unrace.interpreter.kernel import Kernel
from unrace.interpreter.outcomes import Endless, OutOfSteps, Run, Widen
from unrace.interpreter.running import Runner
from unrace.ordering.events import Strength
from unrace.ordering.faults import Fault, TooLarge
from unrace.ordering.global_races import find_global_faults
from unrace.ptx.syntax import Instruction

DEFAULT_STEPS = 40_000
# Kernels whose CTAs signal one another are what this pass is for, so they get more.
DEFAULT_STEPS_WITH_FLAGS = 600_000
FULL_STEPS = 100_000_000
_MAX_RESTARTS = 4


@dataclass
class GlobalOutcome:
    """`shortfall` says why the pass is not complete; `at` is where. `endless` is a loop that never ends."""

    run: Run | None = None
    faults: list[Fault] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    clusters: int = 0
    shortfall: str = ""
    at: Instruction | None = None
    over_budget: bool = False
    endless: Endless | None = None


def check_global(kernel: Kernel, tracked: frozenset[Instruction], *, full: bool) -> GlobalOutcome:
    signals = any(
        kernel.program.has(word)
        for word in ("acquire.gpu", "acquire.sys", "acq_rel", "atom.", "ld.relaxed", "ld.volatile.global")
    )
    budget = FULL_STEPS if full else DEFAULT_STEPS_WITH_FLAGS if signals else DEFAULT_STEPS
    for _ in range(_MAX_RESTARTS):
        try:
            return _run(Runner(kernel, tracked, budget, sees_global=True), budget, full)
        except Widen as wider:
            tracked |= wider.stores
    return GlobalOutcome(shortfall="its addresses pass through too many values in shared memory")


def _run(runner: Runner, budget: int, full: bool) -> GlobalOutcome:
    kernel, outcome = runner.kernel, GlobalOutcome()

    def clusters() -> Iterator[int]:
        """All of them if they fit the budget, or else neighbours along each axis and the last."""
        yield 0
        outcome.clusters = 1
        x, y, _ = kernel.cluster_grid
        # The first cluster costs the most, since the others reuse what depends only on the thread.
        for number in range(1, min(2, kernel.clusters)):
            left = runner.scheduler.budget
            if not full and left < (budget - left) // 2:
                return
            yield number
            outcome.clusters += 1
            cost = left - runner.scheduler.budget
            fits = full or cost * (kernel.clusters - 2) <= runner.scheduler.budget
            sample = sorted({at for at in (x, x * y, kernel.clusters - 1) if 1 < at < kernel.clusters})
            for other in range(2, kernel.clusters) if fits else sample:
                if not fits and cost > runner.scheduler.budget:
                    return
                yield other
                outcome.clusters += 1

    run = outcome.run = runner.run(
        Class(kernel.pool, np.zeros(1, np.int64), np.ones(1, bool)), clusters=clusters()
    )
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
    touches_memory = (gap.parts for gap in run.gaps if gap and gap.parts[0] in ("ld", "st", "atom", "red"))
    return not run.guessed and all(
        strength_of(parts) in (Strength.WEAK, Strength.FLOAT_SUM) for parts in touches_memory
    )
