"""Flags in LDS. An atomic load or store there is the same instruction as a plain one, so its use has to tell.

A read is a poll if its wave can repeat it, at one address and with no other work between, and compares what
it gets. A compiler would have moved a plain read out of such a loop. A store sets the flag if its address is
written as a poll's is. Any other store to a polled word is plain, and races with the poll.
"""

from unrace.isa.amd.decode import AmdInstruction
from unrace.isa.amd.opcodes import Kind
from unrace.isa.amd.statements import Register, parse
from unrace.isa.amd.translation.definitions import ENTRY, Definitions, Place, View

_READS = ("ds_read_b32", "ds_read_b64", "ds_read_u16", "ds_read_u8")
_STORES = ("ds_write_b32", "ds_write_b64", "ds_write_b16", "ds_write_b8")
_TESTS = ("v_cmp", "v_readfirstlane", "v_and_b32")
_WORK = Kind.BARRIER | Kind.LDS_WRITE | Kind.VMEM | Kind.MFMA


def flag_accesses(definitions: Definitions) -> set[int]:
    """The positions of the polls, and of the stores that they wait for."""
    code = definitions.program.instructions
    polls = {at for at, each in enumerate(code) if each.opcode in _READS and _is_poll(definitions, at)}
    polled = {_address(definitions, at, 1) for at in polls} - {None}
    stores = (at for at, each in enumerate(code) if polled and each.opcode in _STORES)
    return polls | {at for at in stores if _address(definitions, at, 0) in polled}


def _is_poll(definitions: Definitions, position: int) -> bool:
    code, block = definitions.program.instructions, definitions.program.blocks[definitions.block_of[position]]
    read = code[position]

    def is_work(each: AmdInstruction) -> bool:
        return bool(each.kind & _WORK or each.writes & read.reads)

    if any(is_work(code[at]) for at in block):
        return False
    user = next((code[at] for at in range(position + 1, block.stop) if code[at].reads & read.writes), None)
    if not (user and user.opcode.startswith(_TESTS)):
        return False
    return position in definitions.leading_to([position], lambda at: is_work(code[at]))


def _address(definitions: Definitions, position: int, operand: int) -> tuple[bool, int] | None:
    """Whether it is a constant, and that constant; or else the offset of an array of flags."""
    code = definitions.program.instructions
    statement = parse(code[position].text)
    base, offset = statement.terms[operand], statement.number("offset")
    assert isinstance(base, Register)
    writers = definitions.reaching(Place(View.WORD, base.first), position)
    values = {
        each.terms[-1] if at != ENTRY and each.name == "v_mov_b32" and not each.modifiers else None
        for at, each in ((at, parse(code[at].text)) for at in writers)
    }
    if len(values) == 1 and isinstance(constant := values.pop(), int):
        return True, constant + offset
    return (False, offset) if offset else None
