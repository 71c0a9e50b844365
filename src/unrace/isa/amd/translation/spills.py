"""Stack slots that serve as more VGPRs. Treating them so keeps what is known of a spilled value."""

import re

from unrace.isa.amd.listing import AmdProgram
from unrace.isa.amd.statements import Register, parse

FIRST_SLOT = 1024  # as a register's number
_WHOLE_WORDS = re.compile(r"scratch_(?:load|store)_dword(?:x(\d))?")


def spill_slots(program: AmdProgram, stack_bytes: int) -> dict[int, Register]:
    """By the position of each stack access. Empty unless all are of whole words at constant places."""
    slots = {}
    for position, each in enumerate(program.instructions):
        if each.opcode.startswith("scratch_"):
            statement, form = parse(each.text), _WHOLE_WORDS.fullmatch(each.opcode)
            offset = statement.modifiers.get("offset", "0")
            if not form or statement.terms.count("off") != 2 or not offset.isdigit():
                return {}
            start, words = int(offset), int(form[1] or 1)
            if start % 4 or start + 4 * words > stack_bytes:
                return {}
            slots[position] = Register(FIRST_SLOT + start // 4, words)
    return slots
