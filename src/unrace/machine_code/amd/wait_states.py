"""Dependencies that the hardware does not check: enough instructions have to stand between the two ends.

The table is section 4.5 of the CDNA3 and CDNA4 ISA guides; those after an MFMA are in `mfma`. `s_nop N` counts
N + 1. The rows on `s_setreg` are not checked.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from unrace.codes import Severity
from unrace.machine_code.amd import mfma
from unrace.machine_code.amd.decode import EXEC, M0, SCALAR, VCC, VECTOR, AmdInstruction, names
from unrace.machine_code.amd.listing import AmdProgram
from unrace.machine_code.amd.opcodes import Kind
from unrace.machine_code.dataflow import Overlap, Track, overlaps
from unrace.machine_code.summary import Violation

_SENSITIVE = Kind.MFMA | Kind.DPP | Kind.PERMLANE | Kind.LANE  # to a VALU's writes of VGPRs or of EXEC
_SLOW = Kind.TRANSCENDENTAL | Kind.PARTIAL | Kind.DOT
_VECTOR_ALU = Kind.VALU | Kind.MFMA

Shared = Callable[[AmdInstruction, AmdInstruction], int]


def _read(registers: int) -> Shared:
    return lambda first, second: first.writes & second.reads & registers


def _exec(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.writes & EXEC


def _special(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.writes & second.special & SCALAR


def _constant(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.writes & second.reads & SCALAR & ~second.special


def _forwarded(first: AmdInstruction, second: AmdInstruction) -> int:
    return 0 if second.kind & Kind.TRANSCENDENTAL else first.writes & second.reads & VECTOR


def _dot_result(first: AmdInstruction, second: AmdInstruction) -> int:
    if first.opcode == second.opcode:
        return first.writes & second.reads & ~second.special
    return first.writes & (second.reads | (0 if second.kind & Kind.MFMA else second.writes))


def _stored(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.special & second.writes


class _Rule(NamedTuple):
    first: int
    second: int
    shared: Shared
    states: int
    severity: Severity | None = None


_RULES = (
    _Rule(Kind.VALU, Kind.MFMA, _read(VECTOR), 2),
    _Rule(Kind.VALU, Kind.DPP | Kind.PERMLANE, _read(VECTOR), 2),
    _Rule(Kind.VALU, Kind.READ_LANE, _read(VECTOR), 1),
    _Rule(Kind.VALU, Kind.VMEM, _read(SCALAR), 5),
    _Rule(Kind.VALU, Kind.LANE, _special, 4),
    _Rule(Kind.VALU, Kind.DIV_FMAS, _read(VCC), 4),
    _Rule(Kind.VALU, Kind.VALU, _constant, 2),
    _Rule(
        Kind.VALU, Kind.CARRY, _special, 2, "warning"
    ),  # LLVM keeps this one; the guide does not ask for it
    _Rule(Kind.VALU, Kind.DPP, _exec, 5),
    _Rule(Kind.VALU, Kind.MFMA | Kind.LANE | Kind.PERMLANE, _exec, 4),
    _Rule(Kind.TRANSCENDENTAL, Kind.VALU, _forwarded, 1),
    _Rule(Kind.PARTIAL, Kind.VALU, _read(VECTOR), 1),
    _Rule(Kind.DOT, _VECTOR_ALU | Kind.VMEM | Kind.DS, _dot_result, 3),
    _Rule(Kind.WIDE_STORE, Kind.VALU, _stored, 2),
    _Rule(Kind.SALU, Kind.READS_M0, _read(M0), 1),
)


class Need(NamedTuple):
    states: int
    registers: int
    severity: Severity | None = None


def need(first: AmdInstruction, second: AmdInstruction, arch: str, between: int) -> Need | None:
    """The gravest rule that the pair breaks with `between` wait states."""
    if first.kind & Kind.MFMA:
        states, registers = mfma.required(first, second, arch)
        return Need(states, registers) if registers and states > between else None
    for rule in _rules(first.kind, second.kind):
        if rule.states > between and (registers := rule.shared(first, second)):
            return Need(rule.states, registers, rule.severity)
    return None


@cache
def _rules(first: int, second: int) -> list[_Rule]:
    fitting = (rule for rule in _RULES if rule.first & first and rule.second & second)
    return sorted(fitting, key=lambda rule: (rule.severity is not None, -rule.states))


def violations(program: AmdProgram, arch: str) -> Iterator[Violation]:
    code = program.instructions
    for track in _tracks(program):
        for pair in overlaps(program, track):
            if broken := need(code[pair.first], code[pair.second], arch, pair.age - 1):
                yield _violation(program, pair, broken)


def _tracks(program: AmdProgram) -> Iterator[Track]:
    """Between them these meet every pair that breaks a rule, and few of the many that do not."""
    code = program.instructions
    slots = [mfma.LONGEST_WAIT if each.kind & Kind.CALL else each.slots for each in code]
    no_access, no_write = program.no_access, program.no_write
    matrix, vector, rare = {}, {}, {}
    for index, each in enumerate(code):
        kind = each.kind
        if kind & Kind.VALU:
            vector[index] = each.writes
            if kind & _SLOW:
                rare[index] = no_access(each.writes)
        elif kind & Kind.MFMA:
            matrix[index] = no_access(each.writes) | no_write(each.special)
        elif kind & Kind.WIDE_STORE:
            rare[index] = no_write(each.special)
        elif each.writes & M0:
            rare[index] = M0
    yield Track(matrix, program.touches, slots, horizon=mfma.LONGEST_WAIT)
    yield Track(rare, program.touches, slots, horizon=3)
    exposed = [each.reads | EXEC if each.kind & _SENSITIVE else each.reads & SCALAR for each in code]
    yield Track(vector, exposed, slots, horizon=5)


def _violation(program: AmdProgram, pair: Overlap, broken: Need) -> Violation:
    first, second = program.instructions[pair.first], program.instructions[pair.second]
    registers, between = names(broken.registers), pair.age - 1
    action = "overwrites" if broken.registers & second.writes & ~second.reads else "uses"
    return Violation(
        "missing-wait-states",
        pair.first,
        f"{'writes' if first.writes & broken.registers else 'reads'} {registers}",
        pair.second,
        f"{action} {registers} after {between} of the {broken.states} wait states that it needs",
        broken.severity,
    )
