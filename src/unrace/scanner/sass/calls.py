"""Calls in SASS. ptxas puts its helpers, such as 64-bit division, in the caller's own section."""

from dataclasses import replace

from unrace.ir.machine_program import NvidiaInstruction
from unrace.isa.sass.decode import ALL_REGISTERS
from unrace.isa.sass.listing import SassProgram


def resolve_calls(program: SassProgram) -> None:
    """Make each call one instruction with the callee's effect, so that no path joins two call sites."""
    code = program.instructions
    calls = [index for index in program.branches if code[index].opcode.startswith("CALL")]
    bodies: dict[tuple[int, ...], set[int]] = {}
    resolved = {}
    for index in calls:
        entry = tuple(program.jumps(index))
        if entry not in bodies:
            bodies[entry] = _body(program, entry)
        resolved[index] = _resolved(program, index, bodies[entry])
    for index in program.branches:
        if code[index].opcode.startswith("RET"):
            resolved[index] = _opaque(code[index], "it returns while a GMMA is in flight")
    for index, instruction in resolved.items():
        program.replace(index, instruction)


def _body(program: SassProgram, entry: tuple[int, ...]) -> set[int]:
    body: set[int] = set()
    stack = list(entry)
    while stack:
        if (index := stack.pop()) not in body:
            body.add(index)
            stack += program.successors(index)
    return body


def _resolved(program: SassProgram, index: int, body: set[int]) -> NvidiaInstruction:
    call = program.instructions[index]
    callee = [program.instructions[each] for each in body]
    if not callee:
        return _opaque(call, "the function that it calls is not in this listing")
    # ptxas also leaves long loops by a call that never returns.
    if any(each.opcode == "EXIT" for each in callee) or not any(
        each.opcode.startswith("RET") for each in callee
    ):
        return replace(call, falls=False)
    if any(each.commits or each.keeps is not None or each.unknown for each in callee):
        return _opaque(call, "the function that it calls has GMMAs or calls of its own")
    reads = writes = 0
    for each in callee:
        reads, writes = reads | each.reads, writes | each.writes
    return replace(call, targets=(), reads=reads, writes=writes)


def _opaque(instruction: NvidiaInstruction, reason: str) -> NvidiaInstruction:
    return replace(instruction, targets=(), reads=ALL_REGISTERS, writes=ALL_REGISTERS, unknown=reason)
