"""Wait states after an MFMA (CDNA3 ISA guide, section 7.5; CDNA4, section 7.6).

Where the guide and LLVM's hazard recogniser differ, the smaller number is used.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from unrace.isa.amd.decode import VECTOR, AmdInstruction
from unrace.isa.amd.opcodes import Kind

_OPCODE = re.compile(
    r"v_(mfma|smfmac)_(?:scale_)?[fi]\d+_(\d+)x\d+x(\d+)_?(?:\d+b_)?(f8f6f4|x?b?f\d+|fp8|i8)"
)
_FORMAT = re.compile(r"\b(?:cbsz|blgp):(\d)")
_INPUT_BITS = {"xf32": 32, "f16": 16, "bf16": 16, "i8": 8, "fp8": 8, "bf8": 8}


class Mfma(NamedTuple):
    unit: Literal["xdl", "sgemm", "dgemm"]
    passes: int


class _Waits(NamedTuple):
    """Wait states from an MFMA to an instruction that uses its result, or overwrites its C, in each way."""

    same_c: int
    xdl_c: int
    other_c: int
    a_or_b: int
    valu_read: int
    memory_read: int
    write: int
    write_c: int


_BOTH = {
    Mfma("sgemm", 2): _Waits(0, 0, 2, 4, 4, 4, 4, 0),
    Mfma("sgemm", 4): _Waits(0, 0, 4, 6, 6, 6, 6, 0),
    Mfma("sgemm", 8): _Waits(0, 0, 8, 10, 10, 10, 10, 0),
    Mfma("sgemm", 16): _Waits(0, 0, 16, 18, 18, 18, 18, 0),
    Mfma("dgemm", 4): _Waits(4, 0, 4, 6, 6, 9, 6, 0),
}
_WAITS = {
    "gfx942": _BOTH
    | {
        Mfma("xdl", 2): _Waits(2, 3, 3, 5, 5, 5, 5, 1),
        Mfma("xdl", 4): _Waits(0, 5, 5, 7, 7, 7, 7, 3),
        Mfma("xdl", 8): _Waits(0, 9, 9, 11, 11, 11, 11, 7),
        Mfma("xdl", 16): _Waits(0, 17, 17, 19, 19, 19, 19, 15),
        Mfma("dgemm", 8): _Waits(0, 0, 9, 11, 11, 18, 11, 0),
    },
    "gfx950": _BOTH
    | {
        Mfma("xdl", 2): _Waits(2, 4, 3, 5, 5, 5, 5, 1),
        Mfma("xdl", 4): _Waits(0, 6, 6, 8, 8, 8, 8, 3),
        Mfma("xdl", 8): _Waits(0, 10, 10, 12, 12, 12, 12, 7),
        Mfma("xdl", 16): _Waits(0, 18, 18, 20, 20, 20, 20, 15),
        Mfma("sgemm", 2): _Waits(2, 0, 2, 4, 4, 4, 4, 0),
        Mfma("dgemm", 16): _Waits(0, 0, 17, 19, 19, 18, 11, 0),
    },
}


@lru_cache(maxsize=4096)
def describe(instruction: AmdInstruction, arch: str) -> Mfma | None:
    """The unit that runs an MFMA and for how many passes; None for an opcode that the guides do not list."""
    if not (match := _OPCODE.match(instruction.opcode)):
        return None
    family, side, depth, inputs = match[1], int(match[2]), int(match[3]), match[4]
    if inputs == "f64":
        mfma = Mfma("dgemm", 4 if side == 4 else 16 if arch == "gfx950" else 8)
    elif inputs == "f32":
        mfma = Mfma("sgemm", {4: 2, 16: 8, 32: 16}.get(side, 0))
    elif inputs == "f8f6f4":  # twice as fast if neither A nor B has 8 bits, which are formats 0 and 1
        narrow = sum(int(code) > 1 for code in _FORMAT.findall(instruction.text)) == 2
        mfma = Mfma("xdl", side // (4 if narrow else 2))
    elif inputs not in _INPUT_BITS:
        return None
    else:
        several_blocks = family == "mfma" and side * depth * _INPUT_BITS[inputs] < 4096
        mfma = Mfma("xdl", side // (2 if several_blocks else 4))
    return mfma if mfma in _WAITS[arch] else None


def chains_freely(instruction: AmdInstruction, arch: str) -> bool:
    mfma = describe(instruction, arch)
    return mfma is not None and _WAITS[arch][mfma].same_c == 0


def lands_by(first: AmdInstruction, registers: int, states: int, arch: str) -> int:
    """After how many wait states these of its results are written, if each pass writes the next few.

    The guides give only `states`, for the whole result. AMD's assembly kernels read each register this early.
    """
    mfma, result = describe(first, arch), first.writes
    if not mfma or mfma.unit != "xdl" or registers & ~result:
        return states
    later = result.bit_length() - registers.bit_length()
    return states - later * mfma.passes // result.bit_count()


def elapsed(run: Sequence[AmdInstruction], arch: str) -> int:
    """The wait states after the first of these, given that an MFMA waits for the last one's passes."""
    clock = free = -1
    for each in run:
        if mfma := describe(each, arch):
            clock = max(clock, free)
            free = clock + mfma.passes
        clock += each.slots
    return clock


def required(first: AmdInstruction, second: AmdInstruction, arch: str) -> tuple[int, int]:
    """The wait states that `second` needs after the MFMA `first`, and the registers that this is about."""
    if not (mfma := describe(first, arch)):
        return 0, 0
    waits, result = _WAITS[arch][mfma], first.writes
    if second.kind & Kind.MFMA:
        if operands := second.reads & ~second.special & result:
            return waits.a_or_b, operands
        later = describe(second, arch) or mfma
        if second.special == result and (mfma.unit != "dgemm" or later.unit == "dgemm"):
            return waits.same_c, result
        if addend := second.special & result:
            return waits.xdl_c if later.unit == "xdl" else waits.other_c, addend
        return 0, 0
    if read := second.reads & result:
        return waits.valu_read if second.kind & Kind.VALU else waits.memory_read, read
    if written := second.writes & result:
        return waits.write, written
    return waits.write_c, second.writes & first.special & VECTOR
