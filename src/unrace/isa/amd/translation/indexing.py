"""Moves that pick a VGPR at run time, as compilers index a small array (CDNA3 and CDNA4 guides, 6.6).

Between `s_set_gpr_idx_on` and `s_set_gpr_idx_off`, the index is added to the number of an operand.
"""

from typing import NamedTuple

from unrace.isa.amd.listing import AmdProgram
from unrace.isa.amd.opcodes import Kind
from unrace.isa.amd.statements import Register, parse

LONGEST_ARRAY, VGPRS = 32, 256
_MODES = {"gpr_idx(SRC0)": False, "gpr_idx(DST)": True}


class Indexed(NamedTuple):
    """The instruction at `start` set the index, and `first` is the register that an index of 0 names."""

    start: int
    first: int
    is_destination: bool


def indexed_moves(program: AmdProgram) -> dict[int, Indexed]:
    """By position, from each stretch of straight code in which the index serves only plain moves."""
    found: dict[int, Indexed] = {}
    code = program.instructions
    for start in (at for at, each in enumerate(code) if each.kind & Kind.INDEXING):
        block = next(block for block in program.blocks if start in block)
        stop = next((at for at in range(start, block.stop) if code[at].opcode == "s_set_gpr_idx_off"), None)
        is_destination = _MODES.get(str(parse(code[start].text).terms[-1]))
        if stop is not None and is_destination is not None:
            moves = {at: _move(program, start, at, is_destination) for at in range(start + 1, stop)}
            if all(moves.values()):
                found |= {at: move for at, move in moves.items() if move}
    return found


def _move(program: AmdProgram, start: int, position: int, is_destination: bool) -> Indexed | None:
    name, terms, modifiers = parse(program.instructions[position].text)
    if name != "v_mov_b32" or modifiers or len(terms) != 2:
        return None
    operand = terms[not is_destination]
    if not isinstance(operand, Register) or operand.first >= VGPRS:
        return None
    return Indexed(start, operand.first, is_destination)
