"""Repairing a PTX module for its launches, and checking what comes out."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from unrace.checker.launch_check import check_launch
from unrace.engine import judge
from unrace.isa.ptx.geometry import resolve
from unrace.isa.ptx.parser import parse
from unrace.model.errors import InputError
from unrace.model.launch import Launch
from unrace.model.results import Finding, Report, Result
from unrace.repair.convergence import Convergence
from unrace.repair.listing import Listing
from unrace.repair.other_sizes import other_sizes
from unrace.repair.search import Checker, NoRepair, Search, Steps, edited, faults_of, require_time
from unrace.repair.steps import Change

Case = tuple[Launch, Checker]
_MAX_ATTEMPTS = 3
_GLOBAL_CODES = ("global-race", "release-before-store-completes")


@dataclass(frozen=True)
class Fix:
    """`ptx` is the module that checks clean: the input, if that did. If it is None, `reason` says why.

    `before` and `after` are the checks of the input and of the best repair found.
    """

    ptx: str | None = field(repr=False)
    changes: tuple[Change, ...]
    before: Report
    after: Report
    reason: str = ""

    def exit_code(self) -> int:
        return 0 if self.ptx is not None else 1 if self.after.exit_code(strict=True) == 1 else 3


def repair(
    launches: Sequence[Launch],
    *,
    strict: bool = False,
    only_these: bool = False,
    seconds: float | None = None,
    before: Report | None = None,
) -> Fix:
    """`launches` share one PTX text, and `before` is their check if the caller has it.

    With `only_these`, the caller checks each new launch itself: no other size is tried, and a result that is
    only incomplete is kept. The search gives up after about `seconds`.
    """
    before = _judged(launches) if before is None else before
    # A fault that one CTA shows can be repaired with no grid, and the result then speaks of one CTA.
    notes = ("only one CTA was checked, since --grid was not given",) * any(
        not each.has_grid for each in launches
    )
    launches = [each.as_it_would_run() for each in launches]
    job = _Job(strict, math.inf if seconds is None else time.monotonic() + seconds)
    faulty = [
        (launch, job.checker_for(launch, result))
        for launch, result in zip(launches, before, strict=True)
        if faults_of(result, strict=strict)
    ]
    try:
        steps = job.steps_for(faulty) if only_these else job.steps_for_every_size(faulty, before)
    except NoRepair as error:
        return Fix(None, (), before, before, str(error))
    ptx, after = launches[0].ptx, before
    if steps:
        ptx = edited(parse(ptx).text, steps)
        after = replace(_judged([replace(launch, ptx=ptx) for launch in launches]), notes=notes)
    changes = tuple(sorted((step.change for step in steps), key=lambda change: change.ptx_line))
    reason = next(filter(None, (_shortfall(result, strict, only_these) for result in after)), "")
    return Fix(None if reason else ptx, changes, before, after, reason)


@dataclass(frozen=True)
class _Job:
    strict: bool
    deadline: float

    def checker_for(self, launch: Launch, result: Result) -> Checker:
        """Only a register hazard is worth assembling every try for."""
        found = (faults_of(each, strict=self.strict) for each in (result, check_launch(launch)))
        return check_launch if set.issubset(*({fault.code for fault in each} for each in found)) else judge

    def steps_for(self, cases: Sequence[Case]) -> Steps:
        steps: Steps = ()
        for launch, checker in cases:
            steps += Search(launch, steps, strict=self.strict, checker=checker, deadline=self.deadline).run()
        return steps

    def steps_for_every_size(self, cases: list[Case], before: Report) -> Steps:
        """A size at which the repair fails is repaired first in the next attempt."""
        faults = [fault for result in before for fault in faults_of(result, strict=self.strict)]
        # A size that no caller would give can make CTAs overlap or stray, which says nothing of the repair.
        in_global = any(fault.code in _GLOBAL_CODES for fault in faults)
        checker: Checker = check_launch if in_global else partial(check_launch, global_memory="off")
        others = [(other, checker) for launch, _ in cases[:1] for other in _neighbours(launch)]
        for _ in range(_MAX_ATTEMPTS):
            steps = self.steps_for(cases)
            failing = next((case for case in others if self._fails(case, steps, faults)), None)
            if failing is None:
                return steps
            cases = [failing, *cases]
        given = cases[-1][0].args
        key, size = next(item for item in cases[0][0].args.items() if given.get(item[0]) != item[1])
        raise NoRepair(f"each repair that was found fails at another size, such as --arg {key}={size}")

    def _fails(self, case: Case, steps: Steps, repaired: list[Finding]) -> bool:
        """Whether, at a size that the kernel takes, a fault returns or the steps cause one."""
        require_time(self.deadline)
        launch, checker = case
        try:
            ptx = edited(parse(launch.ptx).text, steps, keep_lines=True)
            left = faults_of(checker(replace(launch, ptx=ptx)), strict=self.strict)
            original = checker(launch).errors if left else ()
        except InputError:
            return False
        if any(fault.kind != "race" for fault in original):
            return False
        known = set(map(_lines, repaired))
        return any(
            (fault.kind != "race" and fault.severity == "error") or _lines(fault) in known for fault in left
        )


def _neighbours(launch: Launch) -> Iterator[Launch]:
    listing = Listing(launch.ptx, resolve(launch).kernel, launch.ptx_name)
    return other_sizes(launch, listing.kernel.params, Convergence(listing).steering())


def _lines(finding: Finding) -> frozenset[tuple[str, int]]:
    return frozenset((access.file, access.line) for access in finding.accesses[:2])


def _judged(launches: Sequence[Launch]) -> Report:
    results = ((launch, judge(launch)) for launch in launches)
    return Report(
        tuple(replace(result, config=launch.config, source=launch.ptx_name) for launch, result in results)
    )


def _shortfall(result: Result, strict: bool, allow_gaps: bool) -> str:
    if left := faults_of(result, strict=strict):
        return f"{left[0].code} in {result.kernel} is not a fault that added synchronisation removes"
    if result.gaps and not allow_gaps:
        return f"{result.kernel} cannot be shown to be clean: {result.gaps[0].reason}"
    return ""
