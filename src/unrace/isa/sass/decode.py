"""One line of sm_90 SASS to the registers that it reads and writes.

NVIDIA publishes no semantics; the forms are those that nvdisasm prints. Only the first register of a wide
operand is printed. Results, stored data and addresses get their full width here. Other wide sources count as
their first register, which is enough because ptxas aligns them and the operands of a GMMA alike.
"""

import re
from dataclasses import dataclass
from functools import cache, lru_cache

from unrace.ir.machine_program import Guard, NvidiaInstruction, span

REGISTER_COUNT = 272
ALL_REGISTERS = span(0, REGISTER_COUNT)
_GENERAL = {f"R{number}": 1 << number for number in range(255)}
_PREDICATES = {
    **{f"P{number}": 1 << (256 + number) for number in range(7)},
    **{f"UP{number}": 1 << (264 + number) for number in range(7)},
}
_BITS = {**_GENERAL, **_PREDICATES, "PR": span(256, 7), "UPR": span(264, 7)}
_GENERAL_MASK = span(0, 255)
_FLAGS = {*_PREDICATES, "PT", "UPT"}
_FRAGMENT_REGISTERS = 4

_NAME = re.compile(r"\b(?:R\d+|U?P[\dR])\b")
_WIDE_ADDRESS = re.compile(r"\b(R\d+)\.64")
_GMMA_SHAPE = re.compile(r"\.64x(\d{1,3})x\d+(\.F16)?")
_LABEL = re.compile(r"`\(([^)]+)\)|\b(LBB\d+)|(?:^|[ ,])(0x[0-9a-fA-F]+)$")
_BRANCH_TABLE = re.compile(r'BRANCH_TARGETS ([^"]+)"')
_WAIT = re.compile(r"gsb\d\s*,\s*(0x[0-9a-fA-F]+|0|[1-9]\d*)$")

# Opcodes by where their results stand. In all of them, predicates that follow a result are results too.
_ONE_RESULT = """
    ATOMS B2R BMSK BREV CS2R DADD DFMA DMMA DMUL F2F F2FP F2I F2IP FADD FADD32I FFMA FFMA32I FLO FMNMX FMUL
    FMUL32I FRND FSEL FSET FSWZADD GETLMEMBASE HADD2 HADD2_32I HFMA2 HFMA2_32I HMMA HMNMX2 HMUL2 HMUL2_32I
    HSET2 BMMA BMOV I2F I2FP I2I I2IP IABS IADD IADD3 IADD32I IDP IDP4A IMAD IMMA IMNMX IMUL IMUL32I ISCADD
    ISCADD32I LDC LDL LDS LDSM LEA LEPC MOV MOV32I MOVM MUFU P2R POPC PRMT R2P REDUX RPCMOV S2R S2UR SEL SGXT
    SHF SHL SHR
    VABSDIFF VABSDIFF4 VHMNMX VIADD VIADDMNMX VIMNMX VIMNMX3 VOTE VOTEU"""
_RESULT_AFTER_PREDICATE = "ATOM ATOMG ELECT LD LDG LOP LOP3 LOP32I MATCH QSPC R2UR SHFL SUATOM SULD SYNCS"
_PREDICATE_RESULTS = "DSETP FCHK FSETP HSETP2 ISETP PLOP3 PSETP"
_GMMA = "BGMMA HGMMA IGMMA QGMMA"
_NO_RESULT = """
    ACQBULK ARRIVES BAR BPT BRA BREAK BRX BRXU BSSY BSYNC CALL CCTL CCTLL CCTLT CGAERRBAR DEPBAR ENDCOLLECTIVE
    ERRBAR EXIT FENCE JMP JMX JMXU KILL LDGDEPBAR LDGSTS MEMBAR NANOSLEEP NOP PMTRIG PREEXIT R2B RED REDAS
    REDG RET
    SETCTAID SETLMEMBASE ST STAS STG STL STS STSM SURED SUST WARPGROUP WARPGROUPSET WARPSYNC YIELD"""
_FAMILY = {
    opcode: family
    for family in (_ONE_RESULT, _RESULT_AFTER_PREDICATE, _PREDICATE_RESULTS, _GMMA, _NO_RESULT)
    for opcode in family.split()
}
_MEMORY = ("LD", "ST", "ATOM", "RED")
_JUMPS = ("BRA", "JMP", "CALL", "BRX", "BRXU", "JMX", "JMXU")


@dataclass(frozen=True, slots=True)
class _Form:
    base: str
    family: str | None
    result_width: int
    data_width: int
    is_plain: bool


@cache
def _form(opcode: str) -> _Form:
    base, *modifiers = opcode.split(".")
    # The uniform datapath writes no general register, but may set a predicate.
    family = _FAMILY.get(base, _RESULT_AFTER_PREDICATE if base.startswith("U") else None)
    width = _width(base, modifiers)
    is_plain = family is _ONE_RESULT and width == 1
    return _Form(base, family, width, width if base.startswith(_MEMORY) else 1, is_plain)


def _width(base: str, modifiers: list[str]) -> int:
    """How many registers the result, or the stored data, takes."""
    if base in ("LDSM", "STSM"):
        return next((int(each) for each in modifiers if each in ("2", "4")), 1)
    if base in ("HMMA", "IMMA", "BMMA"):
        return 2 if modifiers[1:2] == ["F16"] or "8816" in modifiers or "88128" in modifiers else 4
    if base == "DMMA":
        return 4 if "8x8x4" in modifiers or "884" in modifiers else 8
    if base in ("F2F", "FRND", "I2F"):
        return 2 if modifiers[:1] == ["F64"] else 1
    if base == "F2I":
        return 2 if "U64" in modifiers or "S64" in modifiers else 1
    if base.startswith(_MEMORY):
        return 4 if "128" in modifiers else 2 if {"64", "F64", "S64"} & {*modifiers} else 1
    is_pair = base in ("DADD", "DFMA", "DMUL", "LEPC") or (base == "CS2R" and "32" not in modifiers)
    return 2 if is_pair or "WIDE" in modifiers else 1


@lru_cache(maxsize=1 << 13)
def decode(text: str) -> NvidiaInstruction:
    """`text` is the instruction without its address and semicolon. The result is shared: do not change it."""
    opcode, _, operands = text.partition(" ")
    guard = None
    if opcode[0] == "@":
        if opcode == "@!PT":  # padding that never runs
            return NvidiaInstruction("NOP", text)
        guard = _guard(opcode)
        opcode, _, operands = operands.lstrip().partition(" ")
    form = _form(opcode)
    if form.is_plain and "P" not in operands:  # two lines in three
        result, *sources = operands.split(",")
        reads = 0
        for source in sources:
            reads |= _named(source)
        return NvidiaInstruction(opcode, text, reads, _named(result), guard)
    instruction = NvidiaInstruction(opcode, text, 0, 0, guard)
    if form.family is _NO_RESULT:
        _read_registers(instruction, form, operands.split(","), 0)
        _read_control(instruction, form.base, operands.strip())
    elif form.family is _GMMA:
        _read_gmma(instruction, operands)
    elif form.family:
        items = operands.split(",")
        _read_registers(instruction, form, items, _count_results(form.family, items))
    else:
        instruction.reads = instruction.writes = _widened(_named(operands), 4)
        instruction.unknown = f"unrace does not know which operands {form.base} writes"
    return instruction


@cache
def _guard(word: str) -> Guard | None:
    predicate = _PREDICATES.get(word.lstrip("@!"))
    return Guard(predicate, "!" not in word) if predicate else None


@lru_cache(maxsize=1 << 14)
def _named(operand: str) -> int:
    registers = 0
    for name in _NAME.findall(operand):
        registers |= _BITS.get(name, 0)
    for name in _WIDE_ADDRESS.findall(operand) if ".64" in operand else ():
        registers |= _widened(_BITS.get(name, 0), 2)
    return registers


def _widened(registers: int, width: int) -> int:
    general = registers & _GENERAL_MASK
    for shift in range(1, width):
        registers |= general << shift & _GENERAL_MASK
    return registers


def _count_results(family: str, items: list[str]) -> int:
    count = 2 if family is _RESULT_AFTER_PREDICATE and items[0].strip() in _FLAGS and len(items) > 1 else 1
    if "[" in items[count - 1]:
        return count - 1
    while count < 3 and count < len(items) - 1 and items[count].strip() in _FLAGS:
        count += 1
    return count


def _read_registers(instruction: NvidiaInstruction, form: _Form, items: list[str], results: int) -> None:
    reads = writes = 0
    for item in items[:results]:
        writes |= _named(item)
    for item in items[results:]:
        reads |= (
            _named(item) if form.data_width == 1 or "[" in item else _widened(_named(item), form.data_width)
        )
    instruction.reads = reads
    instruction.writes = writes if form.result_width == 1 else _widened(writes, form.result_width)


def _read_gmma(instruction: NvidiaInstruction, operands: str) -> None:
    """`D, [A,] gdesc[UR], C, ...`; a trailing `gsb0` closes the group."""
    shape = _GMMA_SHAPE.search(instruction.opcode)
    before, descriptor, after = operands.partition("gdesc")
    if not shape or not descriptor:
        raise ValueError(f"cannot read the shape and operands of {instruction.opcode}")
    size = int(shape[1]) // (4 if shape[2] else 2)
    result, _, fragment = before.partition(",")
    addend = "".join(after.split(",")[1:2])
    instruction.accumulator = instruction.writes = _range(result, size)
    instruction.fragment = _range(fragment, _FRAGMENT_REGISTERS)
    instruction.reads = instruction.fragment | _range(addend, size) | _named(after)
    instruction.commits = "gsb" in after


def _range(operand: str, size: int) -> int:
    return (_named(operand) & _GENERAL_MASK) * span(0, size) & _GENERAL_MASK


def _read_control(instruction: NvidiaInstruction, base: str, operands: str) -> None:
    # A second condition, as in `@P0 BRA P1, target` or `BRA.DIV UR4, target`, may keep a jump from being
    # taken.
    if base in _JUMPS:
        if table := _BRANCH_TABLE.search(operands):
            instruction.targets, instruction.falls = tuple(table[1].replace(",", " ").split()), False
        elif base in ("BRA", "JMP", "CALL") and (label := _LABEL.search(operands)):
            instruction.targets = (label[1] or label[2] or int(label[3], 16),)
            instruction.falls = base == "CALL" or "," in operands or ".DIV" in instruction.opcode
        else:
            instruction.falls = base == "CALL"
            instruction.reads = instruction.writes = ALL_REGISTERS
            instruction.unknown = "its target is in a register"
    elif base in ("EXIT", "KILL", "RET") or instruction.opcode == "BPT.TRAP":
        instruction.falls = base == "EXIT" and bool(instruction.reads)
    elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
        if not (count := _WAIT.search(operands)):
            raise ValueError(f"cannot read how many groups {instruction.opcode} leaves in flight")
        instruction.keeps = int(count[1], 0)
