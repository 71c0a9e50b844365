"""wgmma's register rule on the virtual registers of PTX. Only machine code can confirm what it finds.

Besides the plain breaches, it finds a fragment whose safety rests on register allocation: the next fragment
is loaded while a committed wgmma reads this one, and no later read keeps this one's registers taken.
Unrolling turns a reused buffer into that form. ptxas drops plain copies, so a register that is copied into a
fragment counts as that fragment, and a copy of an accumulator counts as the accumulator and not as a use of
it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from unrace.ir.machine_program import Guard, NvidiaInstruction, Program
from unrace.ir.operands import Vector
from unrace.isa.ptx import syntax
from unrace.model.results import Access, Finding
from unrace.scanner import summary
from unrace.scanner.dataflow import Overlap, Track, overlaps
from unrace.scanner.paths import Paths
from unrace.scanner.predicates import feasible
from unrace.scanner.summary import Violation
from unrace.scanner.wgmma import Groups

CODE = "latent-register-hazard"
ACCUMULATOR_USED = "an accumulator is used while a wgmma may still write it"
_SHOWN = 2
_FLOW = {"wgmma", "bra", "brx", "ret", "exit", "trap"}
_NO_RESULT = {"bar", "barrier", "nanosleep"}


@dataclass(eq=False)
class _Source(Program[NvidiaInstruction]):
    def access(self, index: int, action: str) -> Access:
        return Access(*self.location(index), self.instructions[index].opcode, action, self.places[index])


def has_wgmma(function: syntax.Function) -> bool:
    return any(each.parts[0] == "wgmma" for each in function.body)


def latent_hazards(function: syntax.Function) -> list[Finding]:
    mmas = [each for each in function.body if each.opcode.startswith("wgmma.mma_async")]
    if not mmas:
        return []
    registers = _Registers(function, mmas)
    groups = Groups(_program(function, registers))
    found = [*_redefined(groups)] or [*_left_to_allocation(groups, registers)]
    return summary.findings(groups.program, [*found, *_accumulator_uses(groups, registers)], _SHOWN)


class _Registers:
    """A bit for each register that matters: wgmma operands, their copies, and the predicates of branches."""

    def __init__(self, function: syntax.Function, mmas: list[syntax.Instruction]) -> None:
        self.sources: dict[str, list[str]] = {}
        self.copies: dict[str, list[str]] = {}
        names = []
        for each in function.body:
            if each.guard and each.parts[0] in _FLOW:
                names.append(each.guard)
            elif _is_copy(each):
                copy, source = map(str, each.operands)
                self.sources.setdefault(copy, []).append(source)
                self.copies.setdefault(source, []).append(copy)
        names += _closure((name for mma in mmas for name in _names(mma.operands[:1])), self.copies)
        names += _closure((name for mma in mmas for name in _fragment(mma)), self.sources)
        self.names = list(dict.fromkeys(names))
        self.bits = {name: 1 << position for position, name in enumerate(self.names)}

    def of(self, names: Iterable[str]) -> int:
        found = 0
        for name in self.bits.keys() & names:
            found |= self.bits[name]
        return found

    def linked(self, registers: int, links: dict[str, list[str]]) -> int:
        return self.of(_closure((name for name, bit in self.bits.items() if bit & registers), links))


def _is_copy(instruction: syntax.Instruction) -> bool:
    operands = instruction.operands
    return (
        instruction.parts[0] == "mov" and len(operands) == 2 and all(type(each) is str for each in operands)
    )


def _closure(names: Iterable[str], links: dict[str, list[str]]) -> list[str]:
    reached = dict.fromkeys(names)
    stack = [name for name in reached if name in links]
    while stack:
        for name in links.get(stack.pop(), ()):
            if name not in reached:
                reached[name] = None
                stack.append(name)
    return list(reached)


def _names(operands: Iterable[syntax.Operand]) -> list[str]:
    names = []
    for operand in operands:
        if isinstance(operand, str):
            names.append(operand)
        elif isinstance(operand, Vector):
            names += (item for item in operand.items if isinstance(item, str))
    return names


def _fragment(mma: syntax.Instruction) -> list[str]:
    return _names(operand for operand in mma.operands[1:2] if isinstance(operand, Vector))


def _program(function: syntax.Function, registers: _Registers) -> _Source:
    """Only the control flow and what touches `registers`."""
    program = _Source(function.name, "", "", width=len(registers.bits))
    positions, tracked = [], registers.bits.keys()
    for each in function.body:
        positions.append(len(program.instructions))
        if each.parts[0] in _FLOW or not tracked.isdisjoint(_names(each.operands)):
            program.add(_instruction(each, function, registers), each.ptx_line, each.location)
    positions.append(len(program.instructions))
    program.labels = {label: positions[index] for label, index in function.labels.items()}
    return program


def _instruction(
    ptx: syntax.Instruction, function: syntax.Function, registers: _Registers
) -> NvidiaInstruction:
    base, operands = ptx.parts[0], ptx.operands
    predicate = registers.bits.get(ptx.guard or "")
    guard = Guard(predicate, not ptx.negated) if predicate else None
    instruction = NvidiaInstruction(ptx.opcode, "copy" if _is_copy(ptx) else "", guard=guard)
    results = 0 if base in _NO_RESULT and "red" not in ptx.parts else 1
    instruction.writes = registers.of(_names(operands[:results]))
    instruction.reads = registers.of(_names(operands[results:]))
    if base == "wgmma":
        instruction.accumulator, instruction.fragment = instruction.writes, registers.of(_fragment(ptx))
        instruction.commits = "commit_group" in ptx.parts
        if "wait_group" in ptx.parts:
            instruction.keeps = next((each for each in operands if isinstance(each, int)), None)
    elif base in _FLOW:
        labels = _names(operands[-1:])
        instruction.falls, instruction.writes = False, 0
        instruction.targets = (
            function.branch_tables.get(labels[0], ()) if base == "brx" and labels else (*labels,)
        )
    return instruction


def _found(groups: Groups, track: Track) -> list[Overlap]:
    return feasible(groups.program, track, overlaps(groups.program, track))


def _redefined(groups: Groups) -> Iterator[Violation]:
    message = "an A fragment is redefined while a wgmma may still read it"
    for pair in _found(groups, groups.fragments()):
        reads, writes = "reads its A fragment from registers", "writes one of them before the wait"
        yield Violation(CODE, pair.first, reads, pair.second, writes, message=message)


def _left_to_allocation(groups: Groups, registers: _Registers) -> Iterator[Violation]:
    program, track = groups.program, groups.fragments()
    code, fragments = program.instructions, 0
    for index in track.holds:
        fragments |= code[index].fragment
    origins = program.no_write(registers.linked(fragments, registers.sources))
    track = replace(track, holds=dict.fromkeys(track.holds, origins))
    nearest = {pair.first: pair for pair in reversed(overlaps(program, track)) if pair.age}
    exposed = (pair for pair in sorted(nearest.values()) if not _is_kept(groups, registers, pair))
    if pair := next((pair for pair in exposed if feasible(program, track, [pair])), None):
        reads, writes = "reads its A fragment from registers", "defines a later fragment before the wait"
        message = (
            "only register allocation keeps the next A fragment from overwriting one that a wgmma may read"
        )
        yield Violation(CODE, pair.first, reads, pair.second, writes, message=message)


def _is_kept(groups: Groups, registers: _Registers, pair: Overlap) -> bool:
    """The fragment is read again later, so that no allocator can hand its registers on."""
    code = groups.program.instructions
    fragment = code[pair.first].fragment
    if code[pair.second].writes & registers.linked(fragment, registers.sources):
        return False
    uses = {index for index, each in enumerate(code) if (each.reads | each.writes) & fragment}
    following = Paths(groups.program, uses).after([pair.second], until=uses)
    return any(code[index].reads & fragment for index in following)


def _accumulator_uses(groups: Groups, registers: _Registers) -> Iterator[Violation]:
    program, track = groups.program, groups.accumulators()
    code, holds = program.instructions, dict(track.holds)
    while copied := [
        pair
        for pair in overlaps(program, replace(track, holds=holds))
        if code[pair.second].text
        and code[pair.second].reads & holds[pair.first]
        and code[pair.second].writes & ~holds[pair.first]
    ]:
        for pair in copied:
            holds[pair.first] |= code[pair.second].writes
    touches = [0 if each.text else touch for each, touch in zip(code, track.touches, strict=True)]
    for pair in _found(groups, replace(track, holds=holds, touches=touches)):
        verb = "reads" if code[pair.second].reads & holds[pair.first] else "writes"
        first, second = "accumulates into registers", f"{verb} one of them before the wait"
        yield Violation(CODE, pair.first, first, pair.second, second, message=ACCUMULATOR_USED)
