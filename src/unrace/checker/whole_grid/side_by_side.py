"""Runs chosen clusters together, with their global accesses as events, and finds what is out of order."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from unrace.checker.classes import Class
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import OutOfSteps, Run, Widen
from unrace.checker.plans import Plan, Plans
from unrace.checker.runner import Runner
from unrace.checker.simt.machine import Focus
from unrace.checker.whole_grid.exploration import (
    MAX_GUESSED_PATHS,
    MOST_ORDERS,
    STEPS_TO_REORDER,
    orders_assumption,
)
from unrace.footprints.runs import TooManyRuns
from unrace.ir.ops import Op
from unrace.ordering.faults import Fault, TooLarge
from unrace.ordering.global_races import find_global_faults

MAX_STEPS = 40_000_000
# No further order of the flags is begun once the orders so far have taken this many steps.
_STEPS_FOR_ORDERS = 2_500_000
_STEPS_TO_ORDER_AN_EVENT = 30


class SideBySide:
    def __init__(
        self, kernel: Kernel, tracked: frozenset[Op], focus: Focus, resident_clusters: int = 0
    ) -> None:
        self.kernel, self.focus, self.resident_clusters = (
            kernel,
            focus._replace(as_events=True),
            resident_clusters,
        )
        self._start(tracked, MAX_STEPS)
        self.assumptions: list[str] = []

    @property
    def is_spent(self) -> bool:
        return self.runner.scheduler.budget < 0

    def outcomes(
        self, clusters: Sequence[int], at_once: int | None = None
    ) -> Iterator[tuple[Run, list[Fault]]]:
        """For each guess, and each order of the flags. At most `at_once` clusters are resident."""
        plans, queue, seen = Plans(MOST_ORDERS), deque([Plan()]), set()
        start, guessed = self.runner.scheduler.budget, 0
        while queue:
            plan = queue.popleft()
            is_reordered = plan != Plan(plan.flips)
            if is_reordered and start - self.runner.scheduler.budget > _STEPS_FOR_ORDERS:
                plans.is_exhaustive = False
                continue
            run = self._run(clusters, plan, at_once)
            guessed += not is_reordered
            queue += [*plans.other_guesses(plan, run.guessed), *plans.other_orders(plan, run.turns)]
            if guessed >= MAX_GUESSED_PATHS and any(each == Plan(each.flips) for each in queue):
                run.gaps[run.last_guess] = f"unknown data steers the threads down more than {guessed} paths"
            if run.history is None or run.history not in seen:
                seen.add(run.history)
                yield run, self._faults(run)
            if run.gaps or isinstance(self.runner.stop, OutOfSteps):
                break
        self.assumptions += [*self.runner.machine.assumptions, *orders_assumption(plans)]

    def _start(self, tracked: frozenset[Op], budget: int) -> None:
        self.runner = Runner(self.kernel, tracked, budget, self.focus)
        self.runner.machine.resident_clusters = self.resident_clusters

    def _run(self, clusters: Sequence[int], plan: Plan, at_once: int | None) -> Run:
        self.runner.scheduler.budget -= STEPS_TO_REORDER
        while True:
            group = Class(self.kernel.pool, np.array(clusters[:1]), np.ones(1, bool))
            try:
                return self.runner.run(group, plan, clusters, at_once)
            except Widen as wider:
                self._start(self.runner.machine.tracked | wider.stores, self.runner.scheduler.budget)

    def _faults(self, run: Run) -> list[Fault]:
        events = sum(len(chunk.events) for chunk in run.trace.chunks)
        self.runner.scheduler.budget -= _STEPS_TO_ORDER_AN_EVENT * events
        try:
            faults = find_global_faults(run.trace, with_shared=not self.focus.skips_shared)
        except (TooLarge, TooManyRuns):
            run.gaps.setdefault(None, "too many global accesses share their addresses to check their order")
            return []
        if faults and run.unfollowed_flag:
            reason = "two accesses race unless this flag, whose value is unknown, orders them"
            run.gaps.setdefault(run.unfollowed_flag, reason)
            return []
        return faults
