"""One entry for each fault or gap, however many configurations of a kernel have it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from unrace.model.results import Finding, Gap, Report, Result

Item = TypeVar("Item", Finding, Gap)
_SEVERITIES = ("error", "warning", "note")


@dataclass
class Group(Generic[Item]):
    """`item` is as `results[0]` has it."""

    item: Item
    results: list[Result] = field(default_factory=list)


def fault_key(result: Result, finding: Finding) -> Hashable:
    places = tuple((access.file, access.line) for access in finding.accesses)
    return result.kernel, finding.code, finding.severity, places or finding.message


def faults(report: Report, *, suppressed: bool = False) -> list[Group[Finding]]:
    """Errors first."""
    groups = _grouped(
        (fault_key(result, finding), result, finding)
        for result in report
        for finding in (result.suppressed if suppressed else result.findings)
    )
    return sorted(groups, key=lambda group: _SEVERITIES.index(group.item.severity))


def gaps(report: Report, *, accepted: bool = False) -> list[Group[Gap]]:
    return _grouped(
        ((result.kernel, gap.reason, gap.file, gap.line), result, gap)
        for result in report
        for gap in (result.accepted_gaps if accepted else result.gaps)
    )


def by_kernel(report: Report) -> dict[str, list[Result]]:
    kernels: dict[str, list[Result]] = {}
    for result in report:
        kernels.setdefault(result.kernel, []).append(result)
    return kernels


def coverage_lines(results: Iterable[Result], part: str) -> list[str]:
    """The distinct entries of one part of the results' coverage: checks, assumptions or skipped."""
    return list(dict.fromkeys(line for result in results for line in getattr(result.coverage, part)))


def _grouped(entries: Iterable[tuple[Hashable, Result, Item]]) -> list[Group[Item]]:
    groups: dict[Hashable, Group[Item]] = {}
    for key, result, item in entries:
        group = groups.setdefault(key, Group(item))
        if not group.results or group.results[-1] is not result:
            group.results.append(result)
    return list(groups.values())
