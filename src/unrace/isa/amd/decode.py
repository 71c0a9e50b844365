"""One line of AMDGCN for gfx942 or gfx950 to its kind and the registers that it reads and writes."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache

from unrace.ir.machine_program import Instruction, span
from unrace.isa.amd import opcodes
from unrace.isa.amd.opcodes import Kind

REGISTER_COUNT = 704
_BANKS = {"v": (0, 256), "a": (256, 256), "acc": (256, 256), "s": (512, 106), "ttmp": (624, 16)}
VECTOR = span(0, 512)
VCC, EXEC, M0 = span(618, 2), span(620, 2), span(622)
SCALAR = span(512, 128)
HARDWARE = span(640, 64)  # those of s_setreg, by their number
MODE = span(641)
_HARDWARE_NAMES = {"MODE": 1, "STATUS": 2, "TRAPSTS": 3}
_HARDWARE_FIELD = re.compile(r"hwreg\((?:HW_REG_)?(\w+)(?:\s*,\s*(\d+)\s*,\s*(\d+))?")
_VSKIP_BIT = 28
_NAMED = {
    **{"vcc": VCC, "vcc_lo": span(618), "vcc_hi": span(619)},
    **{"exec": EXEC, "exec_lo": span(620), "exec_hi": span(621), "m0": M0},
}
# Kinds whose first operand, if any, is the result, and that have nothing more to them.
_PLAIN = Kind.SALU | Kind.VALU | Kind.SMEM | Kind.DS | Kind.LDS_READ | Kind.LDS_WRITE | Kind.TRANSCENDENTAL
_REGISTER = re.compile(
    r"(?<![\w.$])(?:(v|a|acc|s|ttmp)(?:(\d+)\b|\[([^\]]*)\])|((?:vcc|exec)(?:_lo|_hi)?|m0)\b)"
)
_BOUNDS = re.compile(r"\s*(\d+)\s*(?::\s*(\d+)\s*)?")
_COUNTER = re.compile(r"(vmcnt|lgkmcnt|expcnt)(?:_sat)?\s*\(\s*(\w+)\s*\)")
_OP_SEL = re.compile(r"op_sel:\[([01, ]+)\]")
_PART_OF_DWORD = re.compile(r"dst_sel:(?!DWORD)")
_DPP = re.compile(r"\b(?:quad_perm|row_\w+|wave_(?:sh|ro)[lr])\b")
_RETURNS = re.compile(r"\b(?:sc0|glc)\b")
_TO_LDS = re.compile(r"\blds\b")


@dataclass(slots=True, eq=False)
class AmdInstruction(Instruction):
    """`kind` holds `Kind` flags, and `slots` is how many wait states the instruction counts for.

    `special` is the operand that has rules of its own: an MFMA's C, a lane select, a carry, a wide store's
    data, the source that DPP moves between lanes, or the mode that holds VSKIP.
    A wait has `vm_keeps` or `lgkm_keeps`, the number of operations that it leaves in flight.
    """

    kind: int = 0
    special: int = 0
    slots: int = 1
    vm_keeps: int | None = None
    lgkm_keeps: int | None = None


def names(registers: int) -> str:
    """The first run of registers in the set, as the assembler spells it."""
    if registers & HARDWARE:
        return "a hardware register"
    for name, bits in _NAMED.items():
        if registers == bits:
            return name
    first = (registers & -registers).bit_length() - 1
    last = first + (~registers >> first & -(~registers >> first)).bit_length() - 2
    for bank, (base, size) in _BANKS.items():
        if base <= first < base + size:
            return f"{bank}{first - base}" if first == last else f"{bank}[{first - base}:{last - base}]"
    return next(name for name, bits in _NAMED.items() if bits & registers)


@lru_cache(maxsize=1 << 14)
def registers_in(operand: str) -> int:
    registers = 0
    for bank, single, bounds, name in _REGISTER.findall(operand):
        if name:
            registers |= _NAMED[name]
        elif numbers := _BOUNDS.fullmatch(single or bounds):
            first, last = int(numbers[1]), int(numbers[2] or numbers[1])
            base, size = _BANKS[bank]
            if not first <= last < size:
                raise ValueError(f"{operand.strip()} is not a register")
            registers |= span(base + first, last - first + 1)
        else:
            raise ValueError("it names a register by a symbol; scan the assembled code object")
    return registers


@lru_cache(maxsize=1 << 13)
def decode(text: str) -> AmdInstruction:
    """`text` is the instruction without its comment. The result is shared: do not change it."""
    opcode, _, operands = text.replace("\t", " ").partition(" ")
    kind, results = opcodes.classify(opcode)
    instruction = AmdInstruction(opcode, text, 0, 0, None, (), True, "", kind)
    try:
        is_plain = results < 2 and "_" not in operands and "z" not in operands
        if kind & _PLAIN == kind != 0 and is_plain:  # four lines in five
            result, _, sources = operands.partition(",")
            instruction.writes = registers_in(result) if results else 0
            for each in (sources if results else operands).split(","):
                instruction.reads |= registers_in(each)
        elif kind & Kind.CONTROL:
            _read_control(instruction, operands.strip())
        elif kind:
            _read_operands(instruction, operands, results)
        else:
            raise ValueError("it is not an instruction of this target")
        if kind & Kind.HARDWARE_REGISTER:
            _read_hardware_register(instruction, operands)
    except ValueError as error:
        instruction.unknown = str(error)
    return instruction


def _read_operands(instruction: AmdInstruction, operands: str, results: int) -> None:
    registers = [*map(registers_in, operands.split(","))]
    if instruction.kind & Kind.VMEM:
        results = _read_memory(instruction, operands, registers, results)
    kind = instruction.kind
    instruction.reads = _implicit_reads(kind)
    for each in registers[0 if kind & Kind.ACCUMULATES else results :]:
        instruction.reads |= each
    for each in registers[:results]:
        instruction.writes |= each
    if kind & (Kind.VALU | Kind.MFMA):
        _read_vector(instruction, operands, registers)


@cache
def _implicit_reads(kind: int) -> int:
    implied = ((Kind.READS_M0, M0), (Kind.DIV_FMAS, VCC), (Kind.INDEXING, VECTOR))
    return sum(registers for flag, registers in implied if kind & flag)


def _read_memory(instruction: AmdInstruction, operands: str, registers: list[int], results: int) -> int:
    """Note what the modifiers say of a vector-memory instruction, and return the number of its results."""
    is_buffer = "buffer_" in instruction.opcode
    if results and _TO_LDS.search(operands):
        instruction.kind |= Kind.LOAD_TO_LDS | Kind.READS_M0
        return 0
    if instruction.kind & Kind.WIDE_STORE:
        if is_buffer and registers[-1]:
            instruction.kind ^= Kind.WIDE_STORE | Kind.OFFSET_STORE
        instruction.special = registers[0 if is_buffer else min(1, len(registers) - 1)]
    if "_atomic_" in instruction.opcode and _RETURNS.search(operands):
        instruction.kind |= Kind.ACCUMULATES if is_buffer else 0
        if is_buffer and "cmpswap" in instruction.opcode:  # only the lower half of the operand comes back
            registers.append(registers[0])
            registers[0] &= registers[0] >> registers[0].bit_count() // 2
        return 1
    return results


def _read_vector(instruction: AmdInstruction, operands: str, registers: list[int]) -> None:
    kind = instruction.kind
    if kind & (Kind.MFMA | Kind.DOT):
        position = 0 if kind & Kind.ACCUMULATES else 3
        instruction.special = registers[position] if position < len(registers) else 0
    elif kind & Kind.LANE and len(registers) > 2:
        instruction.special = registers[2]
    elif kind & Kind.CARRY:
        instruction.special = registers[-1] & SCALAR
    elif kind & Kind.WRITES_EXEC:
        instruction.writes |= EXEC
    if "_" in operands and not kind & Kind.MFMA:
        instruction.kind |= _modifier_kinds(instruction, operands)
    if "op_sel_hi:[0" in operands:
        instruction.kind &= ~Kind.PACKED
    if instruction.kind & Kind.DPP and not kind & Kind.DOT:
        instruction.special |= next((each for each in registers[1:] if each & VECTOR), 0)
    for flag, mask in (("vccz", VCC), ("execz", EXEC)):
        if flag in operands:
            instruction.kind, instruction.reads = instruction.kind | Kind.ZERO_FLAG, instruction.reads | mask


def _read_hardware_register(instruction: AmdInstruction, operands: str) -> None:
    if instruction.opcode.startswith(("s_rfe", "s_setvskip")):
        is_return = instruction.opcode.startswith("s_rfe")
        instruction.reads |= span(640 + _HARDWARE_NAMES["TRAPSTS"]) * is_return
        instruction.writes |= MODE * (not is_return)
    elif field := _HARDWARE_FIELD.search(operands):
        name, first, size = field[1], int(field[2] or 0), int(field[3] or 32)
        register = span(640 + (int(name) & 63 if name.isdigit() else _HARDWARE_NAMES.get(name, 0)))
        if instruction.opcode.startswith("s_getreg"):
            instruction.reads |= register
        else:
            instruction.writes |= register
            instruction.special = register & MODE if first <= _VSKIP_BIT < first + size else 0


def _modifier_kinds(instruction: AmdInstruction, operands: str) -> int:
    if "sel" not in operands:
        return Kind.DPP if _DPP.search(operands) else 0
    if _PART_OF_DWORD.search(operands):
        return Kind.PARTIAL
    if not (selected := _OP_SEL.search(operands)):
        return 0
    halves = selected[1].replace(" ", "").split(",")
    if instruction.kind & Kind.PACKED_F32:
        return Kind.CROSSED if "1" in halves else 0
    if instruction.kind & Kind.MERGES and "_cvt_" in instruction.opcode and "1" in halves[2:]:
        return Kind.PARTIAL  # op_sel[3:2] picks the byte
    # Outside the packed and mixed forms, the last entry selects the half of the result.
    return Kind.PARTIAL if halves[-1] == "1" and not opcodes.selects_only_sources(instruction.opcode) else 0


def _read_control(instruction: AmdInstruction, operands: str) -> None:
    opcode = instruction.opcode
    if opcode == "s_nop":
        instruction.slots = (_number(operands) & 15) + 1
    elif opcode == "s_waitcnt":
        _read_wait(instruction, operands)
    elif opcode == "s_branch" or opcode.startswith("s_cbranch"):
        instruction.targets, instruction.falls = (operands,), opcode != "s_branch"
        instruction.reads = VCC if "vcc" in opcode else 0
    elif opcode in ("s_swappc_b64", "s_call_b64"):
        instruction.reads = registers_in(operands.rpartition(",")[2])
        instruction.slots = opcodes.LONGEST_WAIT
        # By the calling convention, a function waits for everything on entry and before it returns.
        instruction.vm_keeps = instruction.lgkm_keeps = 0
    else:
        instruction.falls = False
        instruction.reads = registers_in(operands)
        if opcode == "s_setpc_b64" and operands != "s[30:31]":  # which holds the return address
            instruction.unknown = "its target is in a register"


def _read_wait(instruction: AmdInstruction, operands: str) -> None:
    if counters := dict(_COUNTER.findall(operands)):
        vm, lgkm = _number(counters.get("vmcnt", "63")), _number(counters.get("lgkmcnt", "15"))
    else:
        bits = _number(operands)
        vm, lgkm = bits & 15 | bits >> 10 & 48, bits >> 8 & 15
    instruction.vm_keeps = vm if vm < opcodes.MAX_VMCNT else None
    instruction.lgkm_keeps = lgkm if lgkm < opcodes.MAX_LGKMCNT else None


def _number(text: str) -> int:
    try:
        return int(text, 0)
    except ValueError:
        raise ValueError("its operand is not a number; scan the assembled code object") from None
