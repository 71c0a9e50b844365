"""Gathers what the runs and the ordering pass found into findings and gaps.

Faults with one code and one pair of source lines are one finding. A fault that needs unknown data to fall
one way, where that may be impossible, is a gap and not an error.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from unrace.checker.judging.cases import Case, Evidence, Ruling
from unrace.checker.judging.descriptions import describe_faults, describe_misuse, named
from unrace.checker.judging.judge import judge
from unrace.checker.judging.tolerances.races import flag_not_acquired
from unrace.checker.judging.unwritten import judge_unwritten
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Misuse, Run
from unrace.checker.rules.asynchronous.tiles import Duplicate
from unrace.ir.operands import Location
from unrace.ir.ops import Op
from unrace.model.codes import lookup
from unrace.model.results import Finding, Gap
from unrace.ordering.events import Access, Space, Strength
from unrace.ordering.faults import Fault
from unrace.ordering.stale_flags import doubtful_reads

MAX_FINDINGS = 200
_SEVERITIES = ("error", "warning", "note")
_MAY_BE_STALE = (
    "this read can miss an earlier write to its flag, and what follows then is not checked: "
    "order the two with a release and an acquire, or with a fence.sc in both threads"
)
_DOUBT = "unknown data may never lead this way, but if it does: "


class Collector:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.evidence = kernel, Evidence(kernel)
        self._findings: list[Finding] = []
        self._gaps: dict[tuple[object, str], Gap] = {}
        self._doubts: dict[tuple[object, str], Gap] = {}
        self._has_followed = False

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The gravest first."""
        self._follow_unwritten()
        return tuple(sorted(self._findings, key=lambda each: _SEVERITIES.index(each.severity)))[:MAX_FINDINGS]

    @property
    def gaps(self) -> tuple[Gap, ...]:
        """A line that has an error already needs no doubt as well."""
        self._follow_unwritten()
        named = self._lines_with_errors()
        doubts = (gap for gap in self._doubts.values() if (gap.file, gap.line) not in named)
        # That tolerance takes the hand-off to hold, and its warning says so.
        excused = {
            a.ptx_line for f in self._findings if f.tolerance == flag_not_acquired.name for a in f.accesses
        }
        doubts = (gap for gap in doubts if gap.reason != _MAY_BE_STALE or gap.ptx_line not in excused)
        return (*self._gaps.values(), *doubts)[:MAX_FINDINGS]

    def _lines_with_errors(self) -> set[Location]:
        return {Location(a.file, a.line) for f in self._findings if f.severity == "error" for a in f.accesses}

    def _follow_unwritten(self) -> None:
        """Once, and last, since a read that races with its write is reported only as that."""
        if self._has_followed or not self.evidence.runs:
            return
        self._has_followed = True
        doubted = {Location(gap.file, gap.line) for gap in self._doubts.values()}
        for found in judge_unwritten(self.evidence, self._lines_with_errors() | doubted):
            if isinstance(found, Finding):
                self.add(found)
            else:
                self._doubt(*found)

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self._findings)

    def add(self, finding: Finding) -> None:
        """Unless another run has shown the same on the same lines."""
        if all(_identity(finding) != _identity(known) for known in self._findings):
            self._findings.append(finding)

    def adopt(self, other: "Collector", codes: Container[str] | None = None) -> None:
        """Takes over the findings with these codes; or else all findings and gaps."""
        for finding in other._findings:
            if codes is None or finding.code in codes:
                self.add(finding)
        if codes is None:
            self._gaps |= other._gaps
            self._doubts |= other._doubts

    def gap(self, op: Op | None, reason: str) -> None:
        place = (*op.location, op.ptx_line) if op else ()
        self._gaps.setdefault((place[:2], reason), Gap(reason, *place))

    def _doubt(self, op: Op, reason: str) -> None:
        self._doubts.setdefault((op.location, reason), Gap(reason, *op.location, op.ptx_line))

    def add_outcomes(self, outcomes: Sequence[tuple[Run, list[Fault]]]) -> None:
        self.add_runs([run for run, _ in outcomes])
        self.add_faults((fault, run) for run, faults in outcomes for fault in faults)

    def add_runs(self, runs: list[Run]) -> None:
        alike: dict[object, tuple[Misuse, list[Run]]] = {}
        self.evidence.runs += runs
        single_looks = {op for run in runs for op in run.single_looks}
        for load in doubtful_reads((run.trace for run in runs if run.took_turns), single_looks):
            self._doubt(load, _MAY_BE_STALE)
        for run in runs:
            for op, reason in run.gaps.items():
                self.gap(op, reason)
            for misuse in run.misuses:
                key = misuse.code, frozenset(party.instruction.location for party in misuse.parties)
                if run.doubtful and key not in alike:
                    self.gap(run.doubtful, _DOUBT + misuse.message)
                elif run not in alike.setdefault(key, (misuse, []))[1]:
                    alike[key][1].append(run)
        for misuse, shown in alike.values():
            self.add(describe_misuse(self.kernel, misuse, shown))

    def add_faults(self, faults: Iterable[tuple[Fault, Run]]) -> None:
        alike: dict[tuple[Ruling, object], list[tuple[Fault, Run]]] = defaultdict(list)
        faults = list(faults)
        self.evidence.expect([fault for fault, _ in faults])
        for fault, run in sorted(faults, key=lambda each: _are_global_stores(each[0])):
            if _are_global_stores(fault) and self._is_reported(fault, alike):
                continue
            ruling = judge(Case(fault, run, self.evidence))
            if ruling is None:
                continue
            events = [event for event in (fault.first, fault.second) if event]
            key, entry = (ruling, frozenset(event.origin.location for event in events)), lookup(ruling.code)
            message, is_error = ruling.message or entry.title, (ruling.severity or entry.severity) == "error"
            if ruling.doubt:
                self._doubt(fault.second.origin, ruling.doubt)
            elif is_error and run.doubtful and key not in alike:
                self.gap(run.doubtful, _DOUBT + message)
            elif key in alike or len(alike) < MAX_FINDINGS or is_error:
                alike[key].append((fault, run))
                if is_error:
                    self.evidence.stores.budget.cut_short()
        warned = {(ruling.code, places) for ruling, places in alike if ruling.severity == "warning"}
        for (ruling, places), found in alike.items():
            if ruling.severity == "note" and (ruling.code, places) in warned:
                continue
            if not self._repeats_an_early_release(ruling, found[0][0]):
                self.add(describe_faults(self.kernel, ruling, [fault for fault, _ in found], found[0][1]))

    def _is_reported(self, fault: Fault, alike: Iterable[tuple[Ruling, object]]) -> bool:
        """Comparing values is costly, and adds nothing where the same lines race already."""
        lines = frozenset(event.origin.location for event in (fault.first, fault.second) if event)
        return (Ruling("global-race"), lines) in alike or ("global-race", "error", "", lines) in map(
            _identity, self._findings
        )

    def _repeats_an_early_release(self, ruling: Ruling, fault: Fault) -> bool:
        """The flag that comes too early and the read that it lets through are one fault of the store."""
        return ruling.code == "release-before-store-completes" and any(
            known.code == ruling.code and known.accesses[0].ptx_line == fault.first.origin.ptx_line
            for known in self._findings
            if fault.first and known.severity == "error"
        )

    def add_duplicate(self, duplicate: Duplicate) -> None:
        both = "CTAs {} and {}".format(*duplicate.ctas)
        accesses = (
            named(duplicate.multicast, "this multicast fills an operand", ctas=duplicate.ctas),
            named(duplicate.product, f"{both} multiply the same two tiles", ctas=duplicate.ctas),
        )
        finding = Finding.of("duplicate-tile", *accesses)
        self.add(replace(finding, message=f"{finding.message} ({both})"))


def _are_global_stores(fault: Fault) -> bool:
    kinds = [event.kind for event in (fault.first, fault.second) if isinstance(event, Access)]
    return len(kinds) == 2 and all(
        kind.space == Space.GLOBAL and kind.strength == Strength.WEAK and kind.writes for kind in kinds
    )


def _identity(finding: Finding) -> object:
    """A store that is announced early is one fault, whoever then reads it."""
    accesses = finding.accesses[:1] if finding.code == "release-before-store-completes" else finding.accesses
    lines = frozenset((access.file, access.line) for access in accesses)
    return finding.code, finding.severity, finding.tolerance, lines
