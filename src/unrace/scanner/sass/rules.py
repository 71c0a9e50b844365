"""wgmma's register rule on physical registers, a note on serialised GMMAs, and convergence."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from unrace.isa.sass.listing import SassProgram
from unrace.model.results import Coverage, Result
from unrace.scanner import summary
from unrace.scanner.dataflow import EVERYTHING, Overlap, Track, overlaps
from unrace.scanner.predicates import feasible
from unrace.scanner.sass import convergence
from unrace.scanner.sass.calls import resolve_calls
from unrace.scanner.summary import Violation
from unrace.scanner.wgmma import Groups

TARGET = "sm_90"
COVERAGE = Coverage(
    checks=("SASS: A registers and accumulators of GMMAs in flight",),
    assumptions=("SASS operands mean what ptxas's output suggests; NVIDIA publishes no semantics",),
)
_WHEN_DISASSEMBLED = replace(COVERAGE, checks=(*COVERAGE.checks, "SASS: warps that reach a barrier in parts"))


class _Rule(NamedTuple):
    code: str
    track: Callable[[Groups], Track]
    field: str
    first_does: str


_RULES = (
    _Rule("fragment-overwritten", Groups.fragments, "fragment", "reads its A fragment from"),
    _Rule("accumulator-in-flight", Groups.accumulators, "accumulator", "accumulates into"),
)


def check_program(program: SassProgram) -> Result:
    has_gmma = any(each.accumulator for each in program.instructions)
    arch = program.arch or (TARGET if has_gmma else "")
    if arch != TARGET:
        return summary.no_rules(program.name, arch, program.file)
    program.link()
    reasons = program.open_end(padding=("NOP",))
    found = list(convergence.violations(program))
    if has_gmma:
        resolve_calls(program)
        reasons |= program.lost_jumps()
        groups = Groups(program)
        for rule in _RULES:
            track = rule.track(groups)
            pairs, code = overlaps(program, track), program.instructions
            certain = feasible(program, track, (pair for pair in pairs if not code[pair.second].unknown))
            found += (_violation(program, rule, pair) for pair in certain)
            opaque = feasible(program, track, (pair for pair in pairs if code[pair.second].unknown))
            reasons |= {pair.second: code[pair.second].unknown for pair in opaque}
        found += _serialised(groups)
    return summary.result(program, arch, found, reasons, _WHEN_DISASSEMBLED)


def _violation(program: SassProgram, rule: _Rule, pair: Overlap) -> Violation:
    held = getattr(program.instructions[pair.first], rule.field)
    second = program.instructions[pair.second]
    written = 0 if second.accumulator and rule.field == "accumulator" else second.writes & held
    action = f"writes {_names(written)}" if written else f"reads {_names(second.reads & held)}"
    if pair.age:
        when = f"before a `WARPGROUP.DEPBAR.LE gsb0, {pair.age - 1:#x}` or stricter"
    else:
        when = "before the group is even closed with gsb0"
    return Violation(
        rule.code, pair.first, f"{rule.first_does} {_names(held)}", pair.second, f"{action} {when}"
    )


def _names(registers: int) -> str:
    first, last = (registers & -registers).bit_length() - 1, registers.bit_length() - 1
    return f"R{first}" if first == last else f"R{first}-R{last}"


def _serialised(groups: Groups) -> Iterator[Violation]:
    """No GMMA ever overlaps another, though some follow each other on one accumulator with no use between."""
    program, mmas = groups.program, groups.mmas
    if not all(mma.commits for mma in mmas.values()):
        return
    touches = [EVERYTHING if each.accumulator else 0 for each in program.instructions]
    if overlaps(program, groups.track(dict.fromkeys(mmas, EVERYTHING), touches)):
        return
    for first, second in pairwise(mmas):
        accumulator = mmas[first].accumulator
        between = program.instructions[first + 1 : second]
        if accumulator == mmas[second].accumulator and not any(
            each.targets or (each.reads | each.writes) & accumulator for each in between
        ):
            waited = f"is waited for at once, as are all {len(mmas)} GMMAs of the kernel"
            yield Violation("wgmma-serialized", first, waited, second, "could have been in the same group")
            return
