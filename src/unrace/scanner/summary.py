"""From the pairs of instructions that break a rule to a few findings. One lost wait breaks hundreds."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from unrace.ir.machine_program import Program
from unrace.model.codes import Severity
from unrace.model.results import Coverage, Finding, Gap, Result

MAX_PER_CODE = 5
TARGETS = ("sm_90", "gfx942", "gfx950")
# wgmma exists only on sm_90a. tcgen05.mma has no register operand that it holds, and the result of tcgen05.ld
# may be used with no wait (PTX ISA 9.7.16.6.4.5). So no instruction here leaves registers for code to guard.
BLACKWELL = ("sm_100", "sm_101", "sm_103", "sm_110", "sm_120", "sm_121")
_NONE_NEEDED = Coverage(
    checks=("SASS: registers in flight (no instruction of this target leaves any to the program)",),
    assumptions=(
        "ptxas guards the registers of tcgen05.ld and tcgen05.st as it does those of any load or store",
    ),
    skipped=("races in shared and tensor memory need a launch: use `unrace check` or `unrace run`",),
)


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
    """Clean for a target that needs none, and else incomplete."""
    if arch in BLACKWELL:
        return Result(kernel, arch, coverage=_NONE_NEEDED, source=source)
    if arch:
        reason = f"there are no machine-code rules for {arch}, only for {', '.join((*TARGETS, *BLACKWELL))}"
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
