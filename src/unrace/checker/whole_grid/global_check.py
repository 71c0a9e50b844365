"""The verdict on global memory, from the footprints of every class.

Bounds come from the footprints alone. Where footprints meet, an example is run side by side and ordered.
Where clusters signal to one another, `signalling` runs them with their flags, in several orders.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np

from unrace.checker.judging import words
from unrace.checker.judging.collector import Collector
from unrace.checker.judging.descriptions import named
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run
from unrace.checker.placements import Placement, Unplaced
from unrace.checker.simt.machine import Focus
from unrace.checker.whole_grid.contests import Contest, Use, conflict, find_contests, use_of
from unrace.checker.whole_grid.exploration import Exploration
from unrace.checker.whole_grid.residency import residency
from unrace.checker.whole_grid.side_by_side import SideBySide
from unrace.checker.whole_grid.signalling import Signalling
from unrace.checker.whole_grid.strays import Stray, find_strays
from unrace.footprints.runs import TooManyRuns
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.model.results import Finding
from unrace.model.threads import Indices
from unrace.ordering.events import Done
from unrace.ordering.faults import Fault

# Once there is an error the verdict stands, and only this many more examples are run to name other lines.
_EXAMPLES_AFTER_AN_ERROR = 6
_TABLES_FIT = "an index from unknown data stays inside a table that the module initialises and never writes"


class GlobalCheck:
    """`missing` names an argument without which something stayed undecided.

    `whole_runs` are runs whose footprints hold every access of the launch, if there are such.
    """

    def __init__(self, kernel: Kernel, explored: Exploration) -> None:
        self.kernel, self.explored = kernel, explored
        self.assumptions: list[str] = []
        self.missing = next((run.missing for run in explored.runs if run.missing), "")
        self.placements = [each for run in explored.runs for each in run.placements]
        self.whole_runs = explored.runs if explored.is_whole else None
        self.strays = list(find_strays(kernel, self.placements))
        self.unplaced = self._undecided(explored.runs)
        self.is_too_scattered = False
        try:
            deals = ([each for run in runs for each in run.placements] for runs in explored.deals)
            self.contests = [list(find_contests(placements)) for placements in deals]
        except TooManyRuns:
            self.contests, self.is_too_scattered = [], True

    @property
    def needs_all_clusters(self) -> bool:
        """Whether the values of global flags can decide something that one class cannot see."""
        if not self.explored.reads_global_flags:
            return False
        meets = any(
            len(contest.example) > 1 or any(each.maybe for each in (*contest.first, *contest.second))
            for contests in self.contests
            for contest in contests
        )
        is_open = (
            self.explored.is_cut_short or self.unplaced or any(each.placement.maybe for each in self.strays)
        )
        return bool(meets or is_open or any(run.may_wait for run in self.explored.runs))

    def by_examples(self, found: Collector) -> None:
        self._add_strays(found, self.strays)
        self._add_unplaced(found, self.unplaced)
        self._add_open_sums(found)
        if self.is_too_scattered:
            found.gap(None, "the global accesses are too many and too scattered to compare across the grid")
        for deal, contests in enumerate(self.contests):
            self._run_examples(found, contests, self.explored.resident_clusters * deal)

    def all_together(self, found: Collector, *, with_shared: bool) -> bool:
        """Whether every run came to its end. `with_shared` checks everything else as well."""
        kernel, resident = self.kernel, residency(self.kernel)
        focus = Focus(self._unsettled(), skips_shared=not with_shared, runs_flags=True)
        together = Signalling(kernel, self.explored, focus, resident.clusters)
        # Only a run of every cluster can tell whether one strays.
        outcomes = (None if self.strays else together.set_by_set()) or together.all_together()
        if outcomes is None:
            reason = (
                "the CTAs signal to one another, and are too many to run together: check a smaller launch"
            )
            found.gap(min(self.explored.flag_reads, key=lambda op: op.ptx_line), reason)
            self._add_strays(found, self.strays)
            return False
        runs = [run for run, _ in outcomes]
        found.add_outcomes(outcomes)
        self._add_strays(found, [each for each in self.strays if each.placement.op not in focus.followed])
        self._add_strays(found, find_strays(kernel, [each for run in runs for each in run.placements]))
        self._add_unplaced(found, self._undecided(runs))
        self._add_open_sums(found, runs)
        self.missing = next((run.missing for run in runs if run.missing), "")
        self.assumptions += [*together.assumptions, *filter(None, [resident.assumption])]
        if kernel.clusters > resident.clusters:
            self.assumptions.append("CTAs that cannot all be resident start in the order of their index")
        if self.whole_runs is None and all(run.trace.finished for run in runs):
            self.whole_runs = runs
        return not any(run.gaps for run in runs)

    def _unsettled(self) -> frozenset[Op]:
        """The accesses to every buffer about which the classes leave a question."""
        kernel = self.kernel
        if self.is_too_scattered or not self.explored.is_whole:
            return kernel.followed
        contests = [contest for contests in self.contests for contest in contests]
        open_ops = {each.op for contest in contests for each in (*contest.first, *contest.second)}
        open_ops |= {each.op for each in self.unplaced} | {each.placement.op for each in self.strays}
        return self._with_flags(self._on_same_buffers(open_ops) | self._announced())

    def _on_same_buffers(self, some: Iterable[Op]) -> set[Op]:
        kernel = self.kernel
        buffers = {buffer for op in some for buffer in kernel.buffers(kernel.global_addresses[op])}
        return {op for op in kernel.followed if buffers & kernel.buffers(kernel.global_addresses[op])}

    def _with_flags(self, some: set[Op]) -> frozenset[Op]:
        followed = self.kernel.followed
        strong = {op for op in followed if isinstance(op, ops.MemoryOp) and op.order is not ops.Order.WEAK}
        return frozenset(
            some
            | self._on_same_buffers(
                op for op in strong if op in self.kernel.signals or op in self.explored.flag_reads
            )
        )

    def _announced(self) -> set[Op]:
        """The bulk stores that a flag may announce before they have landed."""
        stores = {each.op for each in self.placements if each.kind.done == Done.BULK_WRITE}
        return stores if self.kernel.signals else set()

    def _run_examples(self, found: Collector, contests: list[Contest], resident_clusters: int) -> None:
        examples: dict[tuple[int, ...], list[Contest]] = {}
        for contest in _most_varied_first(contests):
            if contest.only_sums_floats and len(contest.example) > 1:
                self._add_float_sums(found, contest)
            else:
                examples.setdefault(contest.example, []).append(contest)
        announced = self._announced()
        for run in self.explored.deals[bool(resident_clusters)] if announced else ():
            if any(each.op in announced for each in run.placements):
                examples.setdefault((run.cluster_of[0],), [])
        if not examples:
            return
        contested = {
            each.op
            for alike in examples.values()
            for contest in alike
            for each in (*contest.first, *contest.second)
        }
        focus = Focus(self._with_flags(contested | announced), skips_shared=True)
        together = SideBySide(self.kernel, self.explored.tracked, focus, resident_clusters)
        left = len(examples)
        for clusters, alike in examples.items():
            if together.is_spent:
                found.gap(None, "the check ran out of steps before it had compared all the CTAs that meet")
            if together.is_spent or not left:
                break
            outcomes = list(together.outcomes(np.array([clusters])))
            for fault in (fault for _, faults in outcomes for fault in faults):
                fault.pairs = _pairs_of(fault, alike)
            found.add_outcomes(outcomes)
            left = min(left - 1, _EXAMPLES_AFTER_AN_ERROR) if found.has_errors else left
        self.assumptions += together.assumptions

    def _undecided(self, runs: Sequence[Run]) -> list[Unplaced]:
        """Of the accesses that could be anywhere, those that could race or stray."""
        kernel, undecided = self.kernel, []
        made = {op: use_of(kind) for run in runs for op, kind in run.global_kinds.items()}
        unplaced: dict[Op, Unplaced] = {}
        for each in (each for run in runs for each in run.unplaced.values()):
            unplaced[each.op] = unplaced.get(each.op, each).with_another(each)
        for each in unplaced.values():
            buffers, use = kernel.buffers(kernel.global_addresses[each.op]), use_of(each.kind)
            rivals = {
                made[op]
                for op in made
                if buffers & kernel.buffers(kernel.global_addresses[op])
                and not (op is each.op and each.is_ticketed)
            }
            if any(conflict(use, other) and not use == other == Use.FLOAT_SUM for other in rivals):
                undecided.append(each)
            elif self._reads_a_table(each.op):
                self.assumptions.append(_TABLES_FIT)
            elif not each.stays_inside and kernel.has_size(kernel.global_addresses[each.op]):
                undecided.append(each._replace(reason=f"{each.reason}, so it may lie outside its buffer"))
        return undecided

    def _reads_a_table(self, op: Op) -> bool:
        """Such as the one that `sin` indexes by its argument's exponent."""
        kernel, address = self.kernel, self.kernel.global_addresses[op]
        variables = (kernel.program.variables.get(name) for name, _ in kernel.pointers.roots(address.base))
        is_the_modules = [
            bool(each and each.space in ("global", "const") and each.initial) for each in variables
        ]
        return bool(is_the_modules) and all(is_the_modules) and not kernel.may_be_written(address)

    def _add_unplaced(self, found: Collector, unplaced: list[Unplaced]) -> None:
        for each in unplaced:
            found.gap(each.op, each.reason)
            self.missing = each.missing or self.missing

    def _add_strays(self, found: Collector, strays: Iterable[Stray]) -> None:
        for code, message, placement, cta, thread in strays:
            if placement.maybe and self._reads_a_table(placement.op):
                self.assumptions.append(_TABLES_FIT)
            elif placement.maybe:
                found.gap(placement.op, f"unknown data decides whether {message}")
            else:
                access = named(
                    placement.op,
                    f"first by thread {thread} of CTA {cta}",
                    words.warps(self.kernel, 1 << thread),
                    (cta,),
                )
                found.add(Finding.of(code, access, message=message))

    def _add_float_sums(self, found: Collector, contest: Contest) -> None:
        accesses = []
        for placement, cluster in zip(
            (contest.first[0], contest.second[0]), contest.pairs[0].tolist(), strict=True
        ):
            cta = self.kernel.cta_number(cluster, placement.rank)
            accesses.append(named(placement.op, f"CTA {cta} adds to the same floats", (), (cta,)))
        found.add(Finding.of("unordered-float-reduction", *accesses))

    def _add_open_sums(self, found: Collector, runs: Sequence[Run] | None = None) -> None:
        message = "if several threads add to the same floats here, the order varies and so does the result"
        for each in (each for run in runs or self.explored.runs for each in run.unplaced.values()):
            if use_of(each.kind) is Use.FLOAT_SUM:
                found.add(
                    Finding.of(
                        "unordered-float-reduction", named(each.op, "a float reduction"), message=message
                    )
                )


def _most_varied_first(contests: list[Contest]) -> list[Contest]:
    by_lines: dict[object, list[Contest]] = {}
    for contest in contests:
        by_lines.setdefault((_lines(contest.first), _lines(contest.second), len(contest.example)), []).append(
            contest
        )
    return [contest for row in zip_longest(*by_lines.values()) for contest in row if contest]


def _lines(placements: Sequence[Placement]) -> frozenset[object]:
    return frozenset(each.op.location for each in placements)


def _pairs_of(fault: Fault, contests: list[Contest]) -> Indices | None:
    made = {event.origin for event in (fault.first, fault.second) if event}
    alike = [each.pairs for each in contests if made <= {one.op for one in (*each.first, *each.second)}]
    return np.concatenate(alike) if alike else None
