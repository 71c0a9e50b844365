"""wgmma's register rule on the virtual registers of PTX. Only machine code can confirm what it finds.

Besides the plain breaches, it finds a fragment whose safety rests on register allocation: the next fragment
is loaded while a committed wgmma reads this one, and no later read keeps this one's registers taken.
Unrolling turns a reused buffer into that form. ptxas drops plain copies, so a register that is copied into a
fragment counts as that fragment, and a copy of an accumulator counts as the accumulator and not as a use of
it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from unrace.ir import ops
from unrace.ir import program as ir
from unrace.ir.machine_program import Guard, NvidiaInstruction, Program
from unrace.ir.operands import Operand, Vector, names_in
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
_STEERING = (ops.Branch, ops.Exit, ops.Trap, ops.WarpgroupMma, ops.Commit, ops.Drain)


@dataclass(eq=False)
class _Source(Program[NvidiaInstruction]):
    def access(self, index: int, action: str) -> Access:
        return Access(*self.location(index), self.instructions[index].opcode, action, self.places[index])


def latent_hazards(function: ir.Program) -> list[Finding]:
    mmas = [op for _, op in function.find(ops.WarpgroupMma)]
    if not mmas:
        return []
    registers = _Registers(function, mmas)
    groups = Groups(_program(function, registers))
    found = [*_redefined(groups)] or [*_left_to_allocation(groups, registers)]
    return summary.findings(groups.program, [*found, *_accumulator_uses(groups, registers)], _SHOWN)


class _Registers:
    """A bit for each register that matters: wgmma operands, their copies, and the predicates of branches."""

    def __init__(self, function: ir.Program, mmas: list[ops.WarpgroupMma]) -> None:
        self.sources: dict[str, list[str]] = {}
        self.copies: dict[str, list[str]] = {}
        names = []
        for op in function.body:
            if op.guard and isinstance(op, _STEERING):
                names.append(op.guard)
            elif _is_copy(op):
                copy, source = op.results[0], op.sources[0]
                self.sources.setdefault(copy, []).append(source)
                self.copies.setdefault(source, []).append(copy)
        names += _closure((name for mma in mmas for name in _names(mma.accumulator)), self.copies)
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


def _is_copy(op: ops.Op) -> bool:
    match op:
        case ops.Move(destinations=(str(),), values=(str(),)):
            return bool(op.results)
    return False


def _closure(names: Iterable[str], links: dict[str, list[str]]) -> list[str]:
    reached = dict.fromkeys(names)
    stack = [name for name in reached if name in links]
    while stack:
        for name in links.get(stack.pop(), ()):
            if name not in reached:
                reached[name] = None
                stack.append(name)
    return list(reached)


def _names(operands: Iterable[Operand]) -> list[str]:
    return [name for operand in operands for name in names_in(operand)]


def _fragment(mma: ops.WarpgroupMma) -> list[str]:
    return names_in(mma.a) if isinstance(mma.a, Vector) else []


def _program(function: ir.Program, registers: _Registers) -> _Source:
    """Only the control flow and what touches `registers`."""
    program = _Source(function.name, "", "", width=len(registers.bits))
    positions, tracked = [], registers.bits.keys()
    for op in function.body:
        positions.append(len(program.instructions))
        if isinstance(op, _STEERING) or not (
            tracked.isdisjoint(op.results) and tracked.isdisjoint(op.sources)
        ):
            program.add(_instruction(op, registers), op.ptx_line, op.location)
    positions.append(len(program.instructions))
    program.labels = {label: positions[index] for label, index in function.labels.items()}
    return program


def _instruction(op: ops.Op, registers: _Registers) -> NvidiaInstruction:
    predicate = registers.bits.get(op.guard or "")
    guard = Guard(predicate, not op.negated) if predicate else None
    reads, writes = registers.of(op.sources), registers.of(op.results)
    instruction = NvidiaInstruction(op.opcode, "copy" if _is_copy(op) else "", reads, writes, guard)
    match op:
        case ops.WarpgroupMma():
            instruction.accumulator, instruction.fragment = writes, registers.of(_fragment(op))
        case ops.Commit(queue=ops.Queue.WGMMA):
            instruction.commits = True
        case ops.Drain(queue=ops.Queue.WGMMA):
            instruction.keeps = op.keep
        case ops.Branch():
            instruction.falls, instruction.targets = False, op.targets
        case ops.Exit() | ops.Trap():
            instruction.falls = False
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
