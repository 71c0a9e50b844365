"""Adds the races between launches to the results of the launches themselves."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from unrace.model.results import Coverage, Finding, Gap, Result
from unrace.programs import events
from unrace.streams.judging import judge

_CHECK = "races with other launches, copies and torch's operators"
_GUESS = "access-before-grid-wait"  # what a check says when it cannot see the launch before


def with_races(results: Mapping[str, Result], pairs: Iterable[events.Met]) -> dict[str, Result]:
    """`results` are by the launches' identities.

    A race between two things that are no launch gains an entry.
    """
    joined = {identity: _in_its_program(result) for identity, result in results.items()}
    seen = set()
    for pair in pairs:
        uses = pair.meeting.later, pair.meeting.earlier
        owner = next((use.operation.launch for use in uses if use.operation.launch in results), pair.arch)
        for problem in judge(pair.meeting, results):
            if (key := (pair.arch, _places(problem))) not in seen:
                seen.add(key)
                joined[owner] = with_problem(joined.get(owner) or Result(events.PROGRAM, pair.arch), problem)
    return joined


def order_only(arch: str) -> Result:
    return Result(events.PROGRAM, arch, coverage=Coverage(checks=(_CHECK,)))


def with_problem(result: Result, problem: Finding | Gap) -> Result:
    if isinstance(problem, Gap):
        return replace(result, gaps=(*result.gaps, problem))
    return replace(result, findings=(problem, *result.findings))


def _in_its_program(result: Result) -> Result:
    if not result.footprints:
        return result
    # A pointer found in memory leads to allocations that the order of launches knows nothing of.
    is_known = all(each.buffer for each in result.footprints if each.before_grid_wait)
    return replace(
        result,
        findings=tuple(each for each in result.findings if each.code != _GUESS or not is_known),
        coverage=replace(result.coverage, checks=(*result.coverage.checks, _CHECK)),
    )


def _places(problem: Finding | Gap) -> object:
    if isinstance(problem, Gap):
        return problem.reason, problem.file, problem.line
    return problem.code, tuple((each.file, each.line) for each in problem.accesses)
