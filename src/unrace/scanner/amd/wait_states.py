"""Dependencies that the hardware does not check: enough instructions have to stand between the two ends.

The table is section 4.5 of the CDNA3 and CDNA4 ISA guides; those after an MFMA are in `mfma`. `s_nop N`
counts N + 1. Where only LLVM's hazard recogniser asks for a wait, its absence is a note.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from unrace.isa.amd.decode import EXEC, HARDWARE, M0, MODE, SCALAR, VCC, VECTOR, AmdInstruction, names
from unrace.isa.amd.listing import AmdProgram
from unrace.isa.amd.opcodes import LONGEST_WAIT, Kind
from unrace.model.codes import Severity
from unrace.scanner.amd import mfma
from unrace.scanner.dataflow import EVERYTHING, Overlap, Track, overlaps
from unrace.scanner.summary import Violation

_SENSITIVE = Kind.MFMA | Kind.DPP | Kind.PERMLANE | Kind.LANE  # to a VALU's writes of VGPRs or of EXEC
_RARE = (
    Kind.MFMA
    | Kind.MERGES
    | Kind.TRANSCENDENTAL
    | Kind.PARTIAL
    | Kind.DOT
    | Kind.WIDE_STORE
    | Kind.OFFSET_STORE
    | Kind.PACKED
    | Kind.HARDWARE_REGISTER
)
_STORES = Kind.WIDE_STORE | Kind.OFFSET_STORE
_VECTOR_ALU = Kind.VALU | Kind.MFMA
_DOUBLE_FMAS = ("v_fma_f64", "v_fmac_f64")  # they share a unit with the FP64 MFMAs
_LANDED = ", and the pass that writes it is over by then, though the guide does not promise that"
_GUIDES = {"gfx942": ("CDNA3", "7.5"), "gfx950": ("CDNA4", "7.6")}

Shared = Callable[[AmdInstruction, AmdInstruction], int]


def _read(registers: int) -> Shared:
    return lambda first, second: first.writes & second.reads & registers


def _exec(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.writes & EXEC


def _special(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.writes & second.special & SCALAR


def _moved(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.writes & second.special & VECTOR


def _overwritten(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.writes & second.writes & VECTOR


def _used(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.writes & (second.reads | second.writes)


def _same_hardware_register(first: AmdInstruction, second: AmdInstruction) -> int:
    is_setreg = first.opcode.startswith("s_setreg") and second.opcode.startswith("s_setreg")
    used = second.writes if is_setreg else 0 if second.kind & Kind.CONTROL else second.reads
    return first.writes & used & HARDWARE


def _vskip(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.special & MODE


def _constant(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.writes & second.reads & SCALAR & ~second.special


def _forwarded(first: AmdInstruction, second: AmdInstruction) -> int:
    return 0 if second.kind & Kind.TRANSCENDENTAL else first.writes & second.reads & VECTOR


def _dot_result(first: AmdInstruction, second: AmdInstruction) -> int:
    if first.opcode == second.opcode:
        return first.writes & second.reads & ~second.special
    return first.writes & (second.reads | (0 if second.kind & Kind.MFMA else second.writes))


def _small_float(first: AmdInstruction, second: AmdInstruction) -> int:
    return _used(first, second) if "_fp4_" in first.opcode else 0


def _stored(first: AmdInstruction, second: AmdInstruction) -> int:
    return first.special & second.writes


def _listed_use_of_m0(first: AmdInstruction, second: AmdInstruction) -> int:
    return 0 if second.opcode.startswith("buffer_load") else first.writes & M0


class _Rule(NamedTuple):
    first: int
    second: int
    shared: Shared
    states: int
    severity: Severity | None = None
    source: str = ""


_ONLY_LLVM = "LLVM would leave; the guide asks for none"
_MEASURED = "LLVM has left since its pull request 197267, which measured wrong results on gfx950"
_RULES = (
    _Rule(Kind.VALU, Kind.MFMA, _read(VECTOR), 2),
    _Rule(Kind.VALU, Kind.DPP, _moved, 2),
    _Rule(Kind.VALU, Kind.PERMLANE, _read(VECTOR), 2),
    _Rule(Kind.VALU, Kind.ZERO_FLAG, _read(VCC | EXEC), 5),
    _Rule(Kind.VALU, Kind.READ_LANE, _read(VECTOR), 1),
    _Rule(Kind.VALU, Kind.VMEM, _read(SCALAR), 5),
    _Rule(Kind.VALU, Kind.LANE, _special, 4),
    _Rule(Kind.VALU, Kind.DIV_FMAS, _read(VCC), 4),
    _Rule(Kind.VALU, Kind.VALU, _constant, 2),
    _Rule(Kind.VALU, Kind.DPP, _exec, 5),
    _Rule(Kind.VALU, Kind.MFMA | Kind.LANE | Kind.PERMLANE, _exec, 4),
    _Rule(Kind.TRANSCENDENTAL, Kind.VALU, _forwarded, 1),
    _Rule(Kind.PARTIAL, Kind.VALU, _read(VECTOR), 1),
    _Rule(Kind.PARTIAL, Kind.MERGES | Kind.PARTIAL, _overwritten, 1),
    _Rule(Kind.DOT, _VECTOR_ALU | Kind.VMEM | Kind.DS, _dot_result, 3),
    _Rule(Kind.WIDE_STORE, Kind.VALU, _stored, 2),
    _Rule(Kind.SALU, Kind.READS_M0, _listed_use_of_m0, 1),
    _Rule(Kind.HARDWARE_REGISTER, Kind.HARDWARE_REGISTER, _same_hardware_register, 2),
    _Rule(Kind.HARDWARE_REGISTER, Kind.CONTROL, _read(HARDWARE), 1),
    _Rule(Kind.HARDWARE_REGISTER, _VECTOR_ALU | Kind.VMEM | Kind.DS, _vskip, 2),
    # The guides exempt such a store. The wrong results came from packed FP32 arithmetic after it.
    _Rule(Kind.OFFSET_STORE, Kind.PACKED_F32, _stored, 1, None, _MEASURED),
    _Rule(Kind.OFFSET_STORE, Kind.VALU, _stored, 1, "warning", _MEASURED),
    # LLVM keeps these. The guides do not ask for them, and AMD's own assembly kernels do without.
    _Rule(Kind.VALU, Kind.DPP, _read(VECTOR), 2, "note"),  # an operand that stays in its lane
    _Rule(Kind.VALU, Kind.VMEM, _exec, 5, "note"),
    _Rule(Kind.PARTIAL, Kind.VALU, _overwritten, 1, "note"),
    _Rule(Kind.PACKED, Kind.VALU, _used, 1, "note"),
    _Rule(Kind.MERGES, Kind.VALU, _small_float, 1, "note"),
    _Rule(Kind.VALU, Kind.CARRY, _special, 2, "note"),
    _Rule(Kind.SALU, Kind.LOAD_TO_LDS, _read(M0), 1, "note"),
)


class Need(NamedTuple):
    states: int
    registers: int
    severity: Severity | None = None
    source: str = ""
    excuse: str = ""


def need(first: AmdInstruction, second: AmdInstruction, arch: str, between: int) -> Need | None:
    """The gravest rule that the pair breaks with `between` wait states."""
    if first.kind & Kind.MFMA:
        states, registers = mfma.required(first, second, arch)
        if registers and states > between:
            return Need(states, registers)
        is_double = "_f64" in first.opcode and second.opcode.startswith(_DOUBLE_FMAS)
        return Need(2, second.writes, "note", _ONLY_LLVM) if is_double and between < 2 else None
    for rule in _rules(first.kind, second.kind):
        if rule.states > between and (registers := rule.shared(first, second)):
            return Need(
                rule.states, registers, rule.severity, rule.source or _ONLY_LLVM * bool(rule.severity)
            )
    return None


@cache
def _rules(first: int, second: int) -> list[_Rule]:
    fitting = (rule for rule in _RULES if rule.first & first and rule.second & second)
    return sorted(fitting, key=lambda rule: (rule.severity is not None, -rule.states))


def violations(program: AmdProgram, arch: str) -> Iterator[Violation]:
    code = program.instructions
    for track in _tracks(program, arch):
        for pair in overlaps(program, track):
            broken = need(code[pair.first], code[pair.second], arch, pair.age - 1)
            if broken and not _is_superseded(program, pair, broken):
                yield _violation(program, arch, pair, _excused(code, arch, pair, broken))


def _is_superseded(program: AmdProgram, pair: Overlap, broken: Need) -> bool:
    """On every path that is too short, others rewrite the registers first, and their own rules apply."""
    stack = [(index, broken.registers, 0) for index in program.successors(pair.first)]
    seen = set()
    while stack:
        state = index, registers, between = stack.pop()
        if registers and between < broken.states and state not in seen:
            if index == pair.second:
                return False
            seen.add(state)
            each = program.instructions[index]
            left = registers & ~each.writes
            stack += ((following, left, between + each.slots) for following in program.successors(index))
    return True


def _excused(code: list[AmdInstruction], arch: str, pair: Overlap, broken: Need) -> Need:
    """Less than an error, where an MFMA is followed as in code that many run."""
    if broken.severity or not code[pair.first].kind & Kind.MFMA:
        return broken
    run = code[pair.first : pair.second]
    is_straight = bool(run) and all(each.falls and not each.targets for each in run)
    elapsed = mfma.elapsed(run, arch) if is_straight else pair.age - 1
    needed = mfma.lands_by(code[pair.first], broken.registers, broken.states, arch)
    has_landed = elapsed >= needed and not code[pair.second].kind & Kind.MFMA
    if _is_llvms_shortfall(code, pair, broken):
        excuse = "LLVM's own code is one short here" + _LANDED * has_landed
        return broken._replace(severity="note" if has_landed else "warning", excuse=excuse)
    # Whoever wrote an `s_nop` meant to keep the guide's number, and miscounted.
    onward = takewhile(lambda each: not each.targets, code[pair.first : pair.first + pair.age])
    is_padded = any(each.opcode == "s_nop" for each in (*onward, code[pair.second - 1]))
    if has_landed and not is_padded:
        return broken._replace(severity="warning", excuse="AMD's assembly kernels do the same" + _LANDED)
    return broken


def _is_llvms_shortfall(code: list[AmdInstruction], pair: Overlap, broken: Need) -> bool:
    """It looks back 19 instructions where gfx950 needs 20. And where it waits for a load to LDS, it counts a
    marker that is no code."""
    if pair.age < broken.states:
        return False
    between = code[max(pair.second - pair.age, 0) : pair.second]
    return (broken.states == LONGEST_WAIT and code[pair.second - 1].opcode != "s_nop") or (
        any(each.vm_keeps is not None for each in between)
        and any(each.kind & Kind.LOAD_TO_LDS for each in code)
    )


def _tracks(program: AmdProgram, arch: str) -> Iterator[Track]:
    """Between them these meet every pair that breaks a rule, and few of the many that do not."""
    code = program.instructions
    slots = [each.slots for each in code]
    no_access, no_write, valu = program.no_access, program.no_write, Kind.VALU
    vector = {index: each.writes for index, each in enumerate(code) if each.kind & valu}
    matrix, rare = {}, {}
    for index in [index for index, each in enumerate(code) if each.kind & _RARE or each.writes & M0]:
        each = code[index]
        if each.kind & Kind.MFMA:
            matrix[index] = no_access(each.writes) | no_write(each.special)
        else:
            rare[index] = no_write(each.special) if each.kind & _STORES else no_access(each.writes)
            rare[index] |= EVERYTHING if each.special & MODE else 0
    if matrix:
        yield Track(matrix, _touches_of_results(program, arch, [*matrix]), slots, horizon=LONGEST_WAIT)
    if doubles := {index: EVERYTHING for index in matrix if "_f64" in code[index].opcode}:
        yield Track(doubles, [each.opcode.startswith(_DOUBLE_FMAS) for each in code], slots, horizon=2)
    yield Track(rare, program.touches, slots, horizon=3)
    exposed = [
        each.reads | EXEC
        if each.kind & _SENSITIVE
        else each.reads & SCALAR | EXEC * bool(each.kind & Kind.VMEM)
        for each in code
    ]
    yield Track(vector, exposed, slots, horizon=5)


def _touches_of_results(program: AmdProgram, arch: str, mfmas: list[int]) -> list[int]:
    """Leaves out the commonest pair: an MFMA that adds to exactly what others write, which needs no wait."""
    code, touches = program.instructions, program.touches.copy()
    distinct = {code[index] for index in mfmas}
    results = {each.writes for each in distinct}
    seen = unsafe = 0
    for result in results:
        seen, unsafe = seen | result, unsafe | seen & result
    for each in distinct:
        unsafe |= 0 if mfma.chains_freely(each, arch) else each.writes
    for index in mfmas:
        each = code[index]
        is_chained = each.special in results and not each.special & unsafe
        touches[index] = each.reads & ~each.special if is_chained else each.reads
    return touches


def _violation(program: AmdProgram, arch: str, pair: Overlap, broken: Need) -> Violation:
    first, second = program.instructions[pair.first], program.instructions[pair.second]
    registers, between = names(broken.registers), pair.age - 1
    action = "overwrites" if broken.registers & second.writes & ~second.reads else "uses"
    guide, after_mfma = _GUIDES[arch]
    section = after_mfma if (first.kind | second.kind) & (Kind.MFMA | Kind.DOT) else "4.5"
    who = "that " + (broken.source or f"it needs ({guide} guide, {section})")
    who += f"; {broken.excuse}" if broken.excuse else ""
    return Violation(
        "missing-wait-states",
        pair.first,
        f"{'writes' if first.writes & broken.registers else 'reads'} {registers}",
        pair.second,
        f"{action} {registers} after {between} of the {broken.states} wait states {who}",
        broken.severity,
    )
