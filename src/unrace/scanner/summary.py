"""From the pairs of instructions that break a rule to a few findings. One lost wait breaks hundreds."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from unrace.ir.machine_program import Program
from unrace.model.codes import Severity
from unrace.model.results import Coverage, Finding, Gap, Result

MAX_PER_CODE = 5
TARGETS = ("sm_90", "gfx942", "gfx950")


class Violation(NamedTuple):
    """Two instructions, by index, and in words what each does."""

    code: str
    first: int
    first_does: str
    second: int
    second_does: str
    severity: Severity | None = None
    message: str = ""


def findings(program: Program, violations: Iterable[Violation], limit: int = MAX_PER_CODE) -> list[Finding]:
    groups: dict[tuple[str, Severity | None], list[Violation]] = {}
    for violation in violations:
        groups.setdefault((violation.code, violation.severity), []).append(violation)
    found = []
    for group in groups.values():
        distinct = _distinct(program, group)
        shown = [_finding(program, violation) for violation in distinct[:limit]]
        if (hidden := len(distinct) - len(shown)) > 0:
            shown[-1] = replace(shown[-1], message=f"{shown[-1].message} (and at {hidden} more places)")
        found += shown
    return found


def result(
    program: Program,
    arch: str,
    violations: Iterable[Violation],
    undecided: dict[int, str],
    coverage: Coverage,
) -> Result:
    gaps = tuple(program.gap(index, undecided[index]) for index in sorted(undecided)[:MAX_PER_CODE])
    return Result(
        program.name, arch, tuple(findings(program, violations)), gaps, coverage, source=program.file
    )


def no_rules(kernel: str, arch: str, source: str) -> Result:
    if arch:
        reason = f"there are no machine-code rules for {arch}, only for {', '.join(TARGETS)}"
    else:
        reason = "the listing does not state its target; give it with --arch"
    return Result(kernel, arch, gaps=(Gap(reason),), source=source)


def _distinct(program: Program, group: list[Violation]) -> list[Violation]:
    """The closest pairs, such that no instruction and no pair of source lines is named twice."""
    size = len(program.instructions)
    nearest: dict[int, Violation] = {}
    for violation in sorted(group, key=lambda each: (each.second - each.first - 1) % size):
        nearest.setdefault(violation.first, violation)
    by_second: dict[int, Violation] = {}
    for violation in nearest.values():
        by_second.setdefault(violation.second, violation)
    by_lines: dict[object, Violation] = {}
    for _, violation in sorted(by_second.items()):
        ends = (violation.first, violation.second)
        by_lines.setdefault(tuple(program.source_line(index) or index for index in ends), violation)
    return list(by_lines.values())


def _finding(program: Program, violation: Violation) -> Finding:
    return Finding.of(
        violation.code,
        program.access(violation.first, violation.first_does),
        program.access(violation.second, violation.second_does),
        message=violation.message,
        severity=violation.severity,
    )
