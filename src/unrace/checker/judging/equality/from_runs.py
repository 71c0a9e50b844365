"""What two stores write when the launch is run again with its data followed."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from unrace.checker.judging.dataflow.dependences import Dependences
from unrace.checker.judging.dataflow.operands import operands_of
from unrace.checker.judging.dataflow.recording import Recorder
from unrace.checker.judging.equality.comparing import Likeness
from unrace.checker.judging.equality.halos import agree_wherever_they_meet
from unrace.checker.judging.equality.races import Pairs, Race
from unrace.checker.judging.equality.signatures import signatures
from unrace.checker.judging.equality.store_logs import Log, Stored, Turns, compare_logs, log_stores
from unrace.checker.outcomes import Run
from unrace.checker.plans import Plan
from unrace.checker.varying import distinct
from unrace.ir import ops
from unrace.ir.operands import Scalar
from unrace.ir.ops import Op
from unrace.model.threads import Indices
from unrace.ordering.events import Access

_STEPS_TO_START_A_RUN = 2000
_STEPS_AFTER_AN_ERROR = 20_000


@dataclass
class Budget:
    """A step is one operation, for all the threads that run it together."""

    steps: int = 400_000

    def cut_short(self) -> None:
        """Once an error has settled the verdict, a long comparison is left as a gap."""
        self.steps = min(self.steps, _STEPS_AFTER_AN_ERROR)


class _Logs(NamedTuple):
    """`is_whole` says that the clusters can store nothing else; `needs_others` that global flags steer
    them."""

    by_cluster: dict[int, Log]
    is_whole: bool = False
    needs_others: bool = False


class FromRuns:
    def __init__(self, dependences: Dependences, stores: list[Op], budget: Budget) -> None:
        self.dependences, self.kernel, self.stores, self.budget = (
            dependences,
            dependences.kernel,
            stores,
            budget,
        )
        self._logs = cache(self._log_clusters)
        self._feeding = cache(lambda *stores: dependences.feeding(stores))
        self._is_halo = cache(lambda *stores: agree_wherever_they_meet(dependences, *stores))

    def within_a_cluster(self, race: Race) -> Likeness:
        """The fault's own cluster is tried first, as a difference there settles it."""
        found = self._in_log(race, self._cluster_log(race.run.cluster_of[race.first.cta], race.run)[0])
        if found == Likeness.DIFFERENT and not race.run.guessed:
            return found
        logs, is_whole = self._grid_logs
        for log, is_doubtful in logs:
            found = max(
                found, min(self._in_log(race, log), Likeness.UNKNOWN if is_doubtful else Likeness.DIFFERENT)
            )
        return found if is_whole else max(found, Likeness.UNKNOWN)

    def between_clusters(self, race: Race) -> Likeness:
        pairs, found = self._unlike_pairs(race)
        if len(pairs) and self._agree_everywhere(race):
            return Likeness.SAME
        for pair in pairs.tolist():
            (ours, is_whole), (theirs, is_also_whole) = (self._cluster_log(each, race.run) for each in pair)
            likeness = self._across(race, ours, theirs) or self._across(race, theirs, ours)
            found = max(found, likeness or Likeness.UNKNOWN)
            found = found if is_whole and is_also_whole else max(found, Likeness.UNKNOWN)
            if found == Likeness.DIFFERENT or self.budget.steps < 0:
                return max(found, Likeness.UNKNOWN)
        return found

    def _agree_everywhere(self, race: Race) -> bool:
        """An unrolled tile has many stores, and one proof serves every pair of them."""
        together = self._global_stores if {*race.stores} <= {*self._global_stores} else race.stores
        return self._is_halo(*together) or self._is_halo(*race.stores)

    @cached_property
    def _global_stores(self) -> list[Op]:
        return [op for op in self.stores if not self.dependences.writes_chip(op)]

    def _unlike_pairs(self, race: Race) -> tuple[Indices, Likeness]:
        """One pair of clusters for each kind, but none of twins; and SAME if there were twins."""
        sides, size = (race.first, race.second), self.kernel.cluster_size
        pairs = np.array([[race.run.cluster_of[access.cta] for access in sides]])
        pairs = pairs if race.fault.pairs is None else np.vstack([pairs, race.fault.pairs])
        feeding = self._feeding(*race.stores)
        left, right = (
            signatures(self.kernel, feeding, pairs[:, at], a.cta % size) for at, a in enumerate(sides)
        )
        if left is None or right is None:
            return pairs, Likeness.UNMET
        are_twins, firsts = (
            (left == right) & (race.first.origin is race.second.origin),
            np.sort(distinct(left, right)[0]),
        )
        return pairs[firsts[~are_twins[firsts]]], Likeness.SAME if are_twins.any() else Likeness.UNMET

    def _across(self, race: Race, ours: Log, theirs: Log) -> Likeness:
        return compare_logs(
            self._entries(ours, race.first), self._entries(theirs, race.second), race.coincide
        )

    def _entries(self, log: Log, access: Access) -> list[Stored]:
        return log.get((access.origin, access.cta % self.kernel.cluster_size), [])

    def _in_log(self, race: Race, log: Log) -> Likeness:
        first, second, dependences = race.first, race.second, self.dependences
        ours, theirs = self._entries(log, first), self._entries(log, second)
        if (
            not ours
            or not theirs
            or any(isinstance(op, ops.BulkCopy | ops.FragmentTransfer) for op in race.stores)
        ):
            return compare_logs(ours, theirs, race.coincide)
        width, mirrors = -(-self.kernel.threads // ops.WAVE) * ops.WAVE, dependences.mirrors(first.origin)
        earlier, later = Turns(ours, width), Turns(theirs, width)
        repeats = ours is theirs and first is not second and first.mask & second.mask
        in_step = len(set(map(dependences.block_of, race.stores))) == 1 and not repeats
        found = Likeness.UNMET
        for pairs in race.pairs(ours[0].data.shape[2]):
            # This run may have taken the two in the other order.
            flipped = Pairs(pairs.theirs, pairs.ours, -pairs.distance)
            likeness = (
                earlier.compare(later, pairs, in_step=True, mirrors=mirrors) if in_step else Likeness.UNMET
            )
            likeness = likeness or earlier.compare(later, pairs, in_step=False, mirrors=mirrors)
            found = max(found, likeness or later.compare(earlier, flipped, in_step=False, mirrors=mirrors))
        return found

    def _cluster_log(self, cluster: int, run: Run) -> tuple[Log, bool]:
        """With the work dealt out, and the flags taken, as in `run`."""
        logs = self._logs((cluster,), None, run.thieves)
        if logs.needs_others:
            others = tuple(dict.fromkeys([*run.cluster_of.values(), cluster]))
            logs = self._logs(others, run.plan._replace(flips=()), run.thieves)
        return logs.by_cluster.get(cluster, {}), logs.is_whole

    def _log_clusters(self, clusters: tuple[int, ...], plan: Plan | None, thieves: int) -> _Logs:
        if self.budget.steps < 0:
            return _Logs({})
        run = self._recorder.clusters(clusters, plan, thieves)
        logs: dict[int, Log] = defaultdict(dict)
        for (op, cta), stored in self._follow(run).items():
            logs[run.cluster_of[cta]][op, cta % self.kernel.cluster_size] = stored
        return _Logs(
            logs, self.budget.steps >= 0 and run.trace.finished and not run.guessed, run.has_unknown_flags
        )

    @cached_property
    def _grid_logs(self) -> tuple[list[tuple[Log, bool]], bool]:
        """Each with whether its path may be impossible; and whether they are all."""
        if self.kernel.clusters == 1 and self._logs((0,), None, 0).is_whole:
            return [(self._logs((0,), None, 0).by_cluster[0], False)], True
        runs = self._recorder.grid() if self.budget.steps >= 0 else []
        logs = [(self._follow(run), bool(run.doubtful)) for run in runs]
        return logs, self.budget.steps >= 0 and all(run.trace.finished for run in runs)

    @cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self.kernel, self._feeding(*self.stores), _asking)

    def _follow(self, run: Run) -> Log:
        """As far as the budget allows."""
        self.budget.steps -= _STEPS_TO_START_A_RUN
        for count, chunk in enumerate(run.trace.chunks):
            self.budget.steps -= len(chunk.events)
            if self.budget.steps < 0:
                del run.trace.chunks[count:]
                break
        return log_stores(self.kernel, self.dependences, run, self._recorder.watched, set(self.stores))


def _asking(op: Op) -> list[Scalar]:
    """All but the tiles of matrix operations, which the slice never knows."""
    names = operands_of(op)
    return [] if isinstance(op, ops.WarpMma) else names[:1] if isinstance(op, ops.WarpgroupMma) else names
