"""From findings to the fewest steps that remove them. Each proposal is tried by another check."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from unrace.checker.launch_check import check_launch
from unrace.isa.ptx.geometry import resolve
from unrace.model.errors import InputError
from unrace.model.launch import Launch
from unrace.model.results import Finding, Result
from unrace.repair import edits
from unrace.repair.convergence import Convergence
from unrace.repair.listing import Listing
from unrace.repair.remedies.proposals import Remedies
from unrace.repair.steps import Step

MAX_CHECKS = 200
Steps = tuple[Step, ...]
Checker = Callable[[Launch], Result]
Fault = tuple[str, int, int]  # a code and two PTX lines


class NoRepair(Exception):
    """The message says which finding stayed, and why."""


@dataclass(frozen=True)
class _State:
    steps: Steps
    findings: tuple[Finding, ...]
    faults: frozenset[Fault]
    gaps: frozenset[str]


def edited(text: str, steps: Sequence[Step], *, keep_lines: bool = False) -> str:
    ordered = sorted(steps, key=lambda step: step.remedy)
    return edits.apply(text, (edit for step in ordered for edit in step.edits), keep_lines=keep_lines)


def require_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise NoRepair("the search ran out of time")


def faults_of(result: Result, *, strict: bool) -> tuple[Finding, ...]:
    wanted = ("error", "warning") if strict else ("error",)
    return tuple(finding for finding in result.findings if finding.severity in wanted)


class Search:
    """The repair of one launch, on top of the `given` steps that other launches of its PTX need."""

    def __init__(
        self,
        launch: Launch,
        given: Steps = (),
        *,
        strict: bool = False,
        checker: Checker = check_launch,
        deadline: float = math.inf,
    ) -> None:
        self._launch = resolve(launch)
        self._given = given
        self._checker = checker
        self._strict = strict
        self._deadline = deadline
        self._listing = Listing(launch.ptx, self._launch.kernel, launch.ptx_name)
        has_cluster = self._launch.cluster not in (None, (1, 1, 1))
        self._remedies = Remedies(self._listing, Convergence(self._listing), has_cluster=has_cluster)
        self._checks = 0
        self._stuck: Finding | None = None

    def run(self) -> Steps:
        start = self._check(())
        assert start is not None
        found = self._extend(start)
        if found is None:
            raise NoRepair(self._excuse(self._stuck or start.findings[0]))
        return self._least(found).steps

    def _check(self, steps: Steps) -> _State | None:
        """None if the steps clash."""
        require_time(self._deadline)
        self._checks += 1
        try:
            text = edited(self._listing.text, self._given + steps, keep_lines=True)
            result = self._checker(replace(self._launch, ptx=text))
        except (ValueError, InputError):
            if not steps:
                raise
            return None
        findings = faults_of(result, strict=self._strict)
        faults = frozenset(fault for finding in findings for fault in _faults(finding))
        return _State(steps, findings, faults, frozenset(gap.reason for gap in result.gaps))

    def _extend(self, state: _State) -> _State | None:
        if not state.findings:
            return state
        # A missing step between two accesses can be the cause of the other findings, so those go first.
        for finding in sorted(state.findings, key=lambda finding: not _is_pair(finding)):
            for better in self._improvements(state, finding):
                if done := self._extend(better):
                    return done
            self._stuck = self._stuck or finding
            if _is_pair(finding):
                break
        return None

    def _improvements(self, state: _State, finding: Finding) -> Iterator[_State]:
        """Those that end a finding come before those that only turn it into another."""
        partial = []
        for proposal in self._remedies.propose(finding):
            if self._checks >= MAX_CHECKS:
                break
            if not proposal or set(proposal) & set(state.steps):
                continue
            tried = self._check(state.steps + proposal)
            if tried is None or _is_worse(tried, state) or _faults(finding) <= tried.faults:
                continue
            lines = {fault[1:] for fault in _faults(finding) - tried.faults}
            if any(fault[1:] in lines for fault in tried.faults - state.faults):
                partial.append(tried)
            else:
                yield tried
        yield from partial

    def _least(self, state: _State) -> _State:
        """Drop each step that a later one covers, and weaken each that stays."""
        for step in state.steps:
            others = tuple(each for each in state.steps if each != step)
            if others and (without := self._as_good(others, state)):
                state = without
                continue
            for cheaper in step.cheaper:
                if not (weaker := self._as_good((*others, cheaper), state)):
                    break
                state = weaker
        return state

    def _as_good(self, steps: Steps, state: _State) -> _State | None:
        tried = self._check(steps)
        return tried if tried and not tried.findings and not _is_worse(tried, state) else None

    def _excuse(self, finding: Finding) -> str:
        where = " and ".join(dict.fromkeys(f"{access.file}:{access.line}" for access in finding.accesses[:2]))
        subject = f"{finding.code}{' at ' * bool(where)}{where}"
        if self._checks >= MAX_CHECKS:
            return f"{subject} was still there after {MAX_CHECKS} tries"
        if finding.kind != "race":
            return (
                f"{subject} is a fault in the kernel's own protocol, which no added synchronisation removes"
            )
        return f"no fence, wait or barrier that is safe at every size removes {subject} without a new fault"


def _is_pair(finding: Finding) -> bool:
    return finding.kind == "race" and len(finding.accesses) > 1


def _faults(finding: Finding) -> frozenset[Fault]:
    lines = [access.ptx_line for access in finding.accesses] + [0, 0]
    return frozenset((finding.code, *pair) for pair in {(lines[0], lines[1]), *finding.ptx_pairs})


def _is_worse(new: _State, old: _State) -> bool:
    """Whether a step hid the faults and did not remove them: the run now hangs, or stops short."""

    def breakdowns(state: _State) -> set[Fault]:
        broken = (each for each in state.findings if each.kind != "race" or "barrier" in each.code)
        return {fault for finding in broken for fault in _faults(finding)}

    return bool(new.gaps - old.gaps or breakdowns(new) - breakdowns(old))
