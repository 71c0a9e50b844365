"""setmaxnreg: warps trade registers through their CTA's pool (PTX ISA 9.7.19.5).

An increase blocks until other warps have given up enough, so it can hang. It orders no memory. All the warps
of a warpgroup must move together, synchronise between two moves, and neither grow to fewer registers nor
shrink to more.

It can miss: the count at launch comes from the PTX's directives, not from an option given to ptxas. The
warps of a warpgroup may run different setmaxnreg instructions with one count, as FlashAttention-4's do.
"""

from collections import defaultdict

from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Memo
from unrace.hardware.register_pool import RegisterPool, registers_at_launch
from unrace.ir import ops
from unrace.model.threads import WARP, WARPGROUP

MISUSE = "register-misuse"


class RegisterMoves:
    def __init__(self, machine: Machine) -> None:
        self.machine, program = machine, machine.kernel.program
        largest = max(op.count for _, op in program.find(ops.SetRegisters))
        self.at_launch = registers_at_launch(program.directives, largest)
        # DeepGEMM has one lane give up registers that no warp waits for.
        self.partial_code = MISUSE if largest > self.at_launch else "partial-register-move"
        self._may_meet = Memo(self._has_barrier_between)
        machine.unit(Scheduler).exit_hooks.append(self._check_warpgroups)

    def reset(self) -> None:
        self.pools: dict[int, RegisterPool] = defaultdict(lambda: RegisterPool(self.at_launch))
        self.waiting: list[Group] = []
        self._made: dict[tuple[int, int], list[ops.SetRegisters]] = defaultdict(list)  # by CTA and warp

    def move(self, op: ops.SetRegisters, lanes: Lanes) -> bool:
        """False if the warp must wait."""
        pool, warp = self.pools[lanes.cta], lanes.first // WARP
        if problem := pool.problem(warp, op.count, grows=op.increases):
            self.machine.misuse(MISUSE, problem, op, lanes)
        if not lanes.fills[WARP]:
            self.machine.misuse(self.partial_code, "only some lanes of a warp move its registers", op, lanes)
        made = self._made[lanes.cta, warp]
        if made and not self._may_meet[made[-1], op]:
            problem = "a warpgroup moves its registers again without synchronising first"
            self.machine.misuse("partial-register-move", problem, op, lanes)
        if moved := pool.move(warp, op.count, grows=op.increases):
            made.append(op)
        return moved

    def _has_barrier_between(self, earlier: ops.Op, later: ops.Op) -> bool:
        """On any path, and of any kind."""
        program, flow = self.machine.kernel.program, self.machine.kernel.flow

        def leads(start: int, end: int) -> bool:
            home, goal = flow.block_of[start], flow.block_of[end]
            return (home == goal and start < end) or goal in flow.reach(flow.successors[home], lambda _: True)

        barriers = program.find(ops.NamedBarrier, ops.MbarrierWait, ops.ClusterWait)
        return any(
            leads(program.position_of[earlier], at) and leads(at, program.position_of[later])
            for at, _ in barriers
        )

    def _check_warpgroups(self, cta: Cta) -> None:
        everyone = self.machine.lanes.get(cta.index, self.machine.lanes.everyone)
        for warpgroup in () if cta.live else everyone.units(WARPGROUP):
            made = {warp: self._made[cta.index, warp.first // WARP] for warp in warpgroup.units(WARP)}
            fewest, busiest = min(map(len, made.values())), max(made, key=lambda warp: len(made[warp]))
            if len(made[busiest]) > fewest:
                problem = "only some warps of a warpgroup move their registers"
                self.machine.misuse(self.partial_code, problem, made[busiest][-1], busiest)
            elif len({tuple(op.count for op in moves) for moves in made.values()}) > 1:
                problem = "the warps of a warpgroup move to different numbers of registers"
                self.machine.misuse("partial-register-move", problem, made[busiest][-1], busiest)


def lower_register_move(lowering: Lowering, op: ops.SetRegisters) -> None:
    moves, scheduler = lowering.machine.unit(RegisterMoves), lowering.scheduler
    if not moves.at_launch:
        return
    plans, key, reads = lowering.plan(lambda lanes: lanes)
    missing = f"no warp gives up enough for it to grow from {moves.at_launch} to {op.count}"

    def finish(group: Group, segment: Segment) -> Segment | None:
        lanes, stuck = plans[key(group.registers)], 0
        for warp in lanes.units(WARP) if lanes else ():
            if not moves.move(op, warp):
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

    lowering.stop(finish, reads, collective=WARP)
