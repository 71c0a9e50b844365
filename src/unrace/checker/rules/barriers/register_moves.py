"""setmaxnreg: warps trade registers through their CTA's pool (PTX ISA 9.7.19.5).

An increase blocks until other warps have given up enough, so it can hang. It orders no memory.

It can miss: the count at launch comes from the PTX's directives, not from an option given to ptxas.
"""

from collections import defaultdict

from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Obstacle
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Lowering
from unrace.hardware.register_pool import RegisterPool, registers_at_launch
from unrace.ir import ops
from unrace.model.threads import WARP, warps_of


class RegisterMoves:
    def __init__(self, machine: Machine) -> None:
        self.at_launch = registers_at_launch(machine.kernel.program.directives, machine.kernel.threads)

    def reset(self) -> None:
        self.pools: dict[int, RegisterPool] = defaultdict(lambda: RegisterPool(self.at_launch))
        self.waiting: list[Group] = []


def lower_register_move(lowering: Lowering, op: ops.SetRegisters) -> None:
    moves, scheduler = lowering.machine.unit(RegisterMoves), lowering.scheduler
    if not moves.at_launch:
        return
    plans, key, reads = lowering.plan(lambda lanes: lanes)
    missing = f"no warp gives up enough for it to grow from {moves.at_launch} to {op.count}"

    def finish(group: Group, segment: Segment) -> Segment | None:
        lanes, stuck = plans[key(group.registers)], 0
        for warp in lanes.units(WARP) if lanes else ():
            if not moves.pools[warp.cta].move(warps_of(warp.mask)[0], op.count, grows=op.increases):
                stuck |= warp.mask
        if not op.increases:
            scheduler.wake(moves.waiting)
        if not stuck:
            return segment.next
        if stuck != group.lanes.mask:
            sides = [(stuck, segment.again), (group.lanes.mask ^ stuck, segment.next)]
            return scheduler.diverge(group, sides, segment.next)
        scheduler.block(group, segment.again, op, lambda: Obstacle("the CTA's registers", missing, rank=1))
        moves.waiting.append(group)
        return None

    lowering.stop(finish, reads)
