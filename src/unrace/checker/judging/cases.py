"""A fault of the ordering pass, together with what is needed to judge it."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from unrace.checker.judging.numbering import Numbering, Verdict, compare
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run
from unrace.model.codes import Severity
from unrace.ordering.events import Access
from unrace.ordering.faults import Fault
from unrace.ordering.races import racing_threads


class Ruling(NamedTuple):
    """What a fault is reported as. An empty `message` or `severity` stands for the code's own.

    `tolerance` names the one that made it less than an error.
    """

    code: str
    message: str = ""
    severity: Severity | None = None
    tolerance: str = ""


class Evidence:
    """Analyses of the code, which all the faults of one launch share."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.position = kernel.program.position_of.__getitem__
        self._numbering = cache(lambda cluster, rank: Numbering(kernel, cluster, rank))
        self.stored = cache(
            lambda cluster, rank, store: self._numbering(cluster, rank).stored(self.position(store))
        )
        self.once = cache(lambda analysis, *arguments: analysis(self, *arguments))


@dataclass
class Case:
    fault: Fault
    run: Run
    evidence: Evidence

    @property
    def first(self) -> Access:
        assert isinstance(self.fault.first, Access)
        return self.fault.first

    @property
    def second(self) -> Access:
        assert isinstance(self.fault.second, Access)
        return self.fault.second

    def plain_race(self) -> str:
        """The code that it would have if both accesses finished at once."""
        return "write-write-race" if self.first.kind.writes and self.second.kind.writes else "read-write-race"

    @cached_property
    def values(self) -> Verdict:
        """How the values of two stores compare."""
        first, second, fault, evidence = self.first, self.second, self.fault, self.evidence
        if not (first.kind.writes and second.kind.writes):
            return "different"
        size, block_of = evidence.kernel.cluster_size, evidence.kernel.flow.block_of
        numbers = [
            evidence.stored(self.run.cluster_of[each.cta], each.cta % size, each.origin)
            for each in (first, second)
        ]
        by_same_threads = first.cta == second.cta and first.mask & second.mask
        repeats = first.origin is second.origin and first is not second and by_same_threads
        blocks = {block_of[evidence.position(each.origin)] for each in (first, second)}
        if numbers[0] is None and first.origin is second.origin and first.cta != second.cta:
            return "unknown"  # two CTAs' bulk stores may carry the same tile
        ours, theirs, distances = racing_threads(first, second, fault.first_mask, fault.second_mask)
        comparable = first.pattern.size == second.pattern.size and not distances.any()
        return compare(
            numbers[0],
            numbers[1],
            (ours, theirs),
            comparable=comparable,
            together=len(blocks) == 1 and not repeats,
        )
