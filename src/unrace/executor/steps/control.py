"""Guards, branches and exits (PTX ISA 9.7.12)."""

from collections.abc import Callable

import numpy as np

from unrace.executor.simt.grid import CLOCKS
from unrace.executor.simt.operands import Operands, Reader
from unrace.executor.simt.strand import Registers, Signal, Step, Strand
from unrace.executor.stops import Fault, Undefined
from unrace.ir import ops
from unrace.ir.arithmetic.lanes import BOOL, U32, Lanes, select


def guard_of(op: ops.Op, operands: Operands, *, opposite: bool = False) -> Reader:
    return operands.reader("!" * (op.negated != opposite) + str(op.guard), BOOL)


def sides(strand: Strand, flags: Lanes) -> tuple[bool, bool]:
    """Whether the flag is set in some of the strand's threads, and whether it is clear in some."""
    count: Lanes = np.count_nonzero(flags) if flags.ndim else int(flags)
    if strand.mask is None or count in (0, flags.size):
        return count > 0, count < flags.size
    return bool(np.count_nonzero(flags & strand.mask)), bool(np.count_nonzero(strand.mask > flags))


def guarded(op: ops.Op, operands: Operands, step: Step) -> Step:
    guard, slots = guard_of(op, operands), [operands.target(name) for name in op.results]

    def run(strand: Strand, registers: Registers) -> Signal | None:
        flags = guard(registers)
        some_run, some_skip = sides(strand, flags)
        if not (some_run and some_skip):
            return step(strand, registers) if some_run else None
        before, outer = [registers[slot] for slot in slots], strand.mask
        strand.mask = strand.among(flags)
        step(strand, registers)
        strand.mask = outer
        for slot, old in zip(slots, before, strict=True):
            registers[slot] = select(flags, registers[slot], old)
        return None

    return run


def jump(guard: Reader | None, target: Callable[[], int], following: int, *, polls: bool = False) -> Step:
    """Threads that go round a loop which `polls` memory let everyone else run first."""

    def run(strand: Strand, registers: Registers) -> Signal | None:
        if guard:
            flags = guard(registers)
            some_go, some_stay = sides(strand, flags)
            if not some_go:
                return None
            if some_stay:
                strand.split(~flags).pc = following
        strand.pc, strand.awaits = target(), str
        strand.is_parked = polls and strand.wave.has_polled_since(following)
        return Signal.JUMPED

    return run


def jump_by_index(op: ops.Branch, operands: Operands, target: Callable[[int], int], following: int) -> Step:
    read, guard = operands.reader(op.index or 0, U32), guard_of(op, operands) if op.guard else None

    def run(strand: Strand, registers: Registers) -> Signal | None:
        index = read(registers).astype(np.int64)
        index = np.where(guard(registers), index, -1) if guard else index
        *others, last = np.unique(strand.active(index)[1]).tolist()
        if last >= len(op.targets):
            raise Fault(f"the index {last} is past the end of its table of {len(op.targets)} labels")
        for choice in others:
            strand.split(index == choice).pc = target(choice) if choice >= 0 else following
        strand.pc = target(last) if last >= 0 else following
        strand.is_parked = strand.pc < following and strand.wave.has_polled_since(following)
        return Signal.JUMPED

    return run


def leave(strand: Strand, registers: Registers) -> Signal:
    return Signal.EXITED


def stop(reason: str) -> Step:
    def run(strand: Strand, registers: Registers) -> None:
        raise Undefined(reason)

    return run


def read_clock(name: str, slot: int) -> Step:
    def run(strand: Strand, registers: Registers) -> None:
        registers[slot] = strand.wave.grid.read_clock(name)

    return run if CLOCKS.fullmatch(name) else stop(f"the register {name} has no value here")


def falls_through(op: ops.Op) -> bool:
    return bool(op.guard) or not isinstance(op, ops.Branch | ops.Exit | ops.Trap)


def polls(op: ops.Op) -> bool:
    """Whether it can see what another thread writes in the meantime."""
    if isinstance(op, ops.Load):
        return op.order is not ops.Order.WEAK or op.skips_l1
    return isinstance(op, ops.Atomic) and bool(op.results)
