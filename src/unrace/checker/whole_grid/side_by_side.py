"""Runs chosen clusters together, with their global accesses as events, and finds what is out of order."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from unrace.checker.classes import Class
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import OutOfSteps, Run, Widen
from unrace.checker.plans import Plan, Plans, Policy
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
from unrace.model.threads import Indices
from unrace.ordering.faults import Fault, TooLarge
from unrace.ordering.global_races import find_global_faults

MAX_STEPS = 40_000_000
_STEPS_FOR_ORDERS = 2_000_000  # of the flags, after the first
_STEPS_TO_ORDER_AN_EVENT, _STEPS_TO_COMPARE_A_THREAD = 30, 4
FEW_CLUSTERS = 16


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
        self.alike = np.ones(1, bool)

    @property
    def is_spent(self) -> bool:
        return self.runner.scheduler.budget < 0

    def outcomes(self, sets: Indices, at_once: int | None = None) -> Iterator[tuple[Run, list[Fault]]]:
        """Of the clusters in the first row, for each guess and each order of the flags.

        At most `at_once` are resident. Afterwards `alike` marks the rows that would have done the same.
        """
        self.alike = np.ones(len(sets), bool)
        # In a large grid, the order of the index keeps waits and look-backs shortest.
        first = Plan(policy=Policy.FIRST_TO_LAST if sets.size > FEW_CLUSTERS else Policy.IN_TURN)
        plans, queue, seen, guessed = Plans(MOST_ORDERS), deque([first]), set(), 0
        for_orders = _STEPS_FOR_ORDERS
        while queue:
            plan, start = queue.popleft(), self.runner.scheduler.budget
            if plan.is_reordered:
                run = self._run_within(for_orders, sets, plan, at_once) if for_orders > 0 else None
            else:
                run, guessed = self._run(sets, plan, at_once), guessed + 1
                # Enough for the other fixed orders, unless they are much longer.
                for_orders += min(3 * (start - self.runner.scheduler.budget), MAX_STEPS // 8) * (guessed == 1)
            if run:
                queue += [
                    *plans.other_guesses(plan, run.guessed),
                    *plans.other_orders(plan, run.turns, run.may_be_overtaken),
                ]
                if guessed >= MAX_GUESSED_PATHS and not all(each.is_reordered for each in queue):
                    run.gaps[run.last_guess] = (
                        f"unknown data steers the threads down more than {guessed} paths"
                    )
                if run.history is None or run.history not in seen:
                    seen.add(run.history)
                    yield run, self._faults(run)
                if run.gaps or isinstance(self.runner.stop, OutOfSteps):
                    break
            plans.is_exhaustive &= run is not None
            for_orders -= (start - self.runner.scheduler.budget) * plan.is_reordered
        self.assumptions += [*self.runner.machine.assumptions, *orders_assumption(plans)]

    def finishes_one_by_one(self, sets: Indices) -> bool:
        """Whether the clusters need only those before them, whatever their data."""
        run = self._run(sets, Plan(policy=Policy.FIRST_TO_LAST), 1)
        return run.trace.finished and not run.guessed

    def _run_within(self, steps: int, sets: Indices, plan: Plan, at_once: int | None) -> Run | None:
        """None if it takes longer."""
        kept = max(self.runner.scheduler.budget - steps, 0)
        self.runner.scheduler.budget -= kept
        run = self._run(sets, plan, at_once)
        self.runner.scheduler.budget += kept
        return None if isinstance(self.runner.stop, OutOfSteps) else run

    def _start(self, tracked: frozenset[Op], budget: int) -> None:
        self.runner = Runner(self.kernel, tracked, budget, self.focus)
        self.runner.machine.resident_clusters = self.resident_clusters

    def _run(self, sets: Indices, plan: Plan, at_once: int | None) -> Run:
        self.runner.scheduler.budget -= STEPS_TO_REORDER
        while True:
            group = Class(self.kernel.pool, sets[:, 0], self.alike)
            try:
                run = self.runner.run(group, plan, sets, at_once)
                self.alike = group.alive
                return run
            except Widen as wider:
                self._start(self.runner.machine.tracked | wider.stores, self.runner.scheduler.budget)

    def _faults(self, run: Run) -> list[Fault]:
        events = sum(len(chunk.events) for chunk in run.trace.chunks)
        threads = self.kernel.threads * len(run.cta_numbers)
        self.runner.scheduler.budget -= (
            _STEPS_TO_ORDER_AN_EVENT * events + _STEPS_TO_COMPARE_A_THREAD * threads
        )
        try:
            faults = find_global_faults(run.trace, with_shared=not self.focus.skips_shared)
        except (TooLarge, TooManyRuns):
            run.gaps.setdefault(None, "too many global accesses share their addresses to check their order")
            return []
        if any(fault.is_one_of_many for fault in faults):
            run.gaps.setdefault(None, f"the check stopped after {len(faults)} pairs of accesses that race")
        if faults and run.unfollowed_flag:
            reason = "two accesses race unless this flag, whose value is unknown, orders them"
            run.gaps.setdefault(run.unfollowed_flag, reason)
            return []
        return faults
