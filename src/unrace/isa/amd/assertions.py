"""A check assumes that no assertion fails. Where one is compiled as `if` and `else`, that decides `exec`.

The `if` runs first, for the lanes that pass, and the `else` traps if any lane is left. So all pass.
"""

from dataclasses import replace

from unrace.isa.amd.decode import decode
from unrace.isa.amd.listing import AmdProgram
from unrace.isa.amd.statements import Register, Statement, parse
from unrace.isa.amd.translation.definitions import ENTRY, EXEC, Definitions, Place, View

_EXEC = Register(EXEC, 2)


def with_assertions_met(program: AmdProgram) -> AmdProgram:
    code = program.instructions
    if not any(each.text == "s_trap 2" for each in code[1:]):
        return program
    program.link()
    definitions, met = Definitions(program), replace(program, instructions=code.copy())
    for branch in (at for at in program.branches if code[at].opcode.startswith("s_cbranch_exec")):
        some_left = program.jumps(branch) if code[branch].opcode.endswith("nz") else [branch + 1]
        if some_left and _traps(program, some_left[0]) and (start := _if_of_else(definitions, branch)):
            met.replace(start, decode(code[start].text.rpartition(",")[0] + ", -1"))
    return met


def _traps(program: AmdProgram, position: int) -> bool:
    ends = (
        each
        for each in program.instructions[position:]
        if each.targets or not each.falls or each.opcode == "s_trap"
    )
    return next((each.text for each in ends), "") == "s_trap 2"


def _if_of_else(definitions: Definitions, position: int) -> int | None:
    """The instruction that left out just the lanes which are on at `position`."""
    position, statement = _writer(definitions, _EXEC, position)
    if statement.name == "s_xor_b64" and statement.terms[1] == _EXEC:
        saved = statement.terms[2]
        position, statement = _writer(definitions, _EXEC, position)
        if statement.name != "s_or_saveexec_b64" or statement.terms[0] != saved:
            return None
    elif statement.name != "s_andn2_saveexec_b64":
        return None
    position, others = _writer(definitions, statement.terms[1], position)
    if others.name != "s_xor_b64" or others.terms[1] != _EXEC:
        return None
    start, test = _writer(definitions, _EXEC, position)
    return (
        start
        if test.name == "s_and_saveexec_b64" and _writer(definitions, others.terms[2], position)[0] == start
        else None
    )


def _writer(definitions: Definitions, mask: object, position: int) -> tuple[int, Statement]:
    """The only one, or else an empty statement."""
    writers = (
        definitions.reaching(Place(View.MASK, mask.first), position)
        if isinstance(mask, Register)
        else {ENTRY}
    )
    if len(writers) > 1 or ENTRY in writers:
        return position, Statement("", (), {})
    return min(writers), parse(definitions.program.instructions[min(writers)].text)
