"""Repairing a PTX module for its launches, and checking what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from unrace.checker.launch_check import check_launch
from unrace.engine import judge
from unrace.isa.ptx.parser import parse
from unrace.model.launch import Launch
from unrace.model.results import Report, Result
from unrace.repair.search import NoRepair, Search, Steps, edited, faults_of
from unrace.repair.steps import Change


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


def repair(launches: Sequence[Launch], *, strict: bool = False, allow_gaps: bool = False) -> Fix:
    """`launches` share one PTX text. With `allow_gaps` a result that is only incomplete is kept."""
    before = _judged(launches)
    steps: Steps = ()
    try:
        for launch, result in zip(launches, before, strict=True):
            if faults := faults_of(result, strict=strict):
                # Only a register hazard is worth assembling every try for.
                by_engine = set(faults) <= set(faults_of(check_launch(launch), strict=strict))
                steps += Search(
                    launch, steps, strict=strict, checker=check_launch if by_engine else judge
                ).run()
    except NoRepair as error:
        return Fix(None, (), before, before, str(error))
    ptx, after = launches[0].ptx, before
    if steps:
        ptx = edited(parse(ptx).text, steps)
        after = _judged([replace(launch, ptx=ptx) for launch in launches])
    changes = tuple(sorted((step.change for step in steps), key=lambda change: change.ptx_line))
    reason = next(filter(None, (_shortfall(result, strict, allow_gaps) for result in after)), "")
    return Fix(None if reason else ptx, changes, before, after, reason)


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
