"""Runs a grid whose clusters signal to one another, with real values in its flags.

Most such grids fall into sets that share no written byte, such as the CTAs of one attention head. Sets that
do the same at shifted addresses are run as one. What remains runs all together.
"""

import numpy as np

from unrace.checker.judging.collector import Collector
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run
from unrace.checker.simt.machine import Focus
from unrace.checker.varying import MAX_ELEMENTS
from unrace.checker.whole_grid.components import components
from unrace.checker.whole_grid.exploration import Exploration
from unrace.checker.whole_grid.side_by_side import FEW_CLUSTERS, MAX_STEPS, SideBySide
from unrace.footprints.runs import TooManyRuns
from unrace.model.threads import Indices
from unrace.ordering.faults import Fault

Outcomes = list[tuple[Run, list[Fault]]]
_ORDERS_WITH_FAULTS = 2
_UNLIKE_SETS = 3  # After this many sets that stand for no other, the rest run together.


class Signalling:
    """`resident` clusters fit on the card. Each method gives None if its clusters are too many."""

    def __init__(self, kernel: Kernel, explored: Exploration, focus: Focus, resident: int) -> None:
        self.kernel, self.explored, self.focus, self.resident = kernel, explored, focus, resident
        self.assumptions: list[str] = []

    def all_together(self) -> Outcomes | None:
        outcomes = self._together(np.arange(self.kernel.clusters))
        if outcomes is not None and (thieves := self.explored.resident_clusters):
            outcomes += self._in_each_order(self._start(thieves), np.arange(thieves)[None], thieves)
        return outcomes

    def set_by_set(self) -> Outcomes | None:
        """Also None if the grid does not divide, or if its sets might keep one another from starting."""
        sets = self._components()
        if sum(map(len, sets)) < 2:
            return None
        together, outcomes, rest, unlike = self._start(), [], [], 0
        most_rows = MAX_ELEMENTS // self.kernel.threads
        for left in sets:
            while len(left) > 1 and unlike < _UNLIKE_SETS and not self._are_too_many(left.shape[1]):
                found = self._as_one(together, left[:most_rows])
                if found is None:
                    return None
                outcomes += found
                if self._has_errors(found):
                    return outcomes
                unlike += together.alike.sum() == 1
                left = np.delete(left, np.flatnonzero(together.alike), axis=0)
            rest.append(left.ravel())
        others = np.sort(np.concatenate(rest))
        if not len(others):
            return outcomes
        found = self._together(others) if self._can_start(together, others[None]) else None
        return None if found is None else outcomes + found

    def _components(self) -> list[Indices]:
        """Nothing, unless the footprints show every way in which two clusters can meet."""
        kernel, explored = self.kernel, self.explored
        unplaced = (kernel.global_addresses[op] for run in explored.runs for op in run.unplaced)
        flags = (kernel.global_addresses[op] for op in explored.flag_reads & kernel.global_addresses.keys())
        if (
            kernel.clusters <= FEW_CLUSTERS
            or not explored.is_whole
            or explored.resident_clusters
            or any(map(kernel.may_be_written, unplaced))
            or any(any(getattr(each, "data", None) or ()) for flag in flags for each in kernel.buffers(flag))
        ):
            return []
        try:
            return components(kernel.clusters, [each for run in explored.runs for each in run.placements])
        except TooManyRuns:
            return []

    def _as_one(self, together: SideBySide, sets: Indices) -> Outcomes | None:
        """`together.alike` then marks the sets that the outcomes stand for."""
        can_start = self._can_start(together, sets)
        starting = together.alike
        outcomes = self._in_each_order(together, sets, self.resident)
        if any(run.gaps for run, _ in outcomes) or not (can_start or self._has_errors(outcomes)):
            return None
        together.alike &= starting
        column_of = {cluster: column for column, cluster in enumerate(sets[0].tolist())}
        for run, fault in ((run, fault) for run, faults in outcomes for fault in faults if fault.first):
            ends = (run.cluster_of[event.cta] for event in (fault.first, fault.second) if event)
            fault.pairs = sets[together.alike][:, [column_of[cluster] for cluster in ends]]
        return outcomes

    def _can_start(self, together: SideBySide, sets: Indices) -> bool:
        """Whether other sets cannot take the room that these need.

        Clusters start in order. So a set of neighbours gets the whole card in the end, and one that can run
        a cluster at a time needs no more.
        """
        together.alike = np.ones(len(sets), bool)
        are_neighbours = (sets[:, -1] - sets[:, 0] < sets.shape[1]).all()
        may_wait = any(run.may_wait for run in self.explored.runs)
        if self.kernel.clusters <= self.resident or are_neighbours or not may_wait:
            return True
        return not self._are_too_many(sets.shape[1]) and together.finishes_one_by_one(sets)

    def _together(self, clusters: Indices) -> Outcomes | None:
        if self._are_too_many(len(clusters)):
            return None
        return self._in_each_order(self._start(), clusters[None], self.resident)

    def _are_too_many(self, clusters: int) -> bool:
        return self.explored.steps_one_by_one * clusters > 2 * MAX_STEPS * self.kernel.clusters

    def _start(self, thieves: int = 0) -> SideBySide:
        return SideBySide(self.kernel, self.explored.tracked, self.focus, thieves)

    def _in_each_order(self, together: SideBySide, sets: Indices, at_once: int) -> Outcomes:
        """Until an error shows."""
        outcomes: Outcomes = []
        for run, faults in together.outcomes(sets, at_once):
            outcomes.append((run, faults))
            is_second = faults and sum(bool(each) for _, each in outcomes) == _ORDERS_WITH_FAULTS
            if run.is_misused or (is_second and self._has_errors(outcomes)):
                break
        self.assumptions += together.assumptions
        return outcomes

    def _has_errors(self, outcomes: Outcomes) -> bool:
        found = Collector(self.kernel)
        found.add_outcomes(outcomes)
        return found.has_errors
