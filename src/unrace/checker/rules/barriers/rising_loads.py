"""Read-only loads that ptxas may lift above griddepcontrol.wait (PTX ISA 9.7.9.9 and 9.7.13.13).

ld.global.nc promises that its memory does not change while the kernel runs, so it may move to wherever its
address is known. ptxas 13.0 lifts one over the wait, barriers, stores and branches, and out of loops. A
memory fence stopped it.

It can miss: a load whose address changes in a loop, if the first iteration is peeled off.
"""

from unrace.checker.outcomes import Misuse, Party
from unrace.checker.simt.lanes import Lanes
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.ir import ops
from unrace.ir.flow import Flow

_PROBLEM = "this read-only load can be lifted above griddepcontrol.wait: drop __restrict__ or __ldg from it"


def lower_rising_loads(lowering: Lowering) -> None:
    if ops.GridWait in lowering.program.by_type and not lowering.machine.focus.skips_shared:
        for position, load in lowering.program.find(ops.Load):
            if may_rise(lowering.flow, position):
                lowering.at(position)
                lowering.emit(lambda lanes, load=load: _report(lowering, load, lanes), effect=Effect.NONE)


def _report(lowering: Lowering, load: ops.Load, lanes: Lanes) -> tuple[()]:
    """It holds wherever the load may run, so unknown data leaves no doubt."""
    machine, party = lowering.machine, Party(load, lanes.cta, lanes.mask)
    machine.reports += 1
    if all(known.parties[-1].instruction is not load for known in machine.run.misuses):
        machine.run.misuses.append(Misuse("access-before-grid-wait", _PROBLEM, (party,)))
    return ()


def may_rise(flow: Flow, position: int) -> bool:
    """Whether the operation is a read-only load that follows a wait, and need not stay behind it."""
    program, load = flow.program, flow.program.body[position]
    waits = [at for at in program.by_type.get(ops.GridWait, ()) if at < position]
    if (
        not (isinstance(load, ops.Load) and load.non_coherent and waits)
        or flow.block_of[position] in flow.trapping
    ):
        return False
    blocks = flow.block_of[waits[-1]], flow.block_of[position]
    fences = (at for at, fence in program.find(ops.MemoryFence) if not fence.guard and not fence.only_inits)
    if any(waits[-1] < at < position and flow.block_of[at] in blocks for at in fences):
        return False
    return _is_known_before(flow, load.sources, waits[0])


def _is_known_before(flow: Flow, registers: list[str], wait: int) -> bool:
    """Whether these can be computed there, from what is itself free to rise."""
    program, seen = flow.program, set(registers)
    while registers:
        writers = program.writers.get(registers.pop(), [])
        for at in (at for at in writers if at > wait):
            op = program.body[at]
            is_free = isinstance(op, ops.Compute | ops.Move) or (
                isinstance(op, ops.Load) and (op.non_coherent or op.space in ("param", "const"))
            )
            if not is_free or (len(writers) > 1 and flow.on_cycle(flow.block_of[at])):
                return False
            registers += set(op.sources) - seen
            seen.update(op.sources)
    return True
