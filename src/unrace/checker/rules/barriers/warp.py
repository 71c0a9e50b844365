"""bar.warp.sync (PTX ISA 9.7.13.2).

A thread must be in its own member mask, and waits until every live lane of that mask has come with the same
one, at this instruction or another. Their accesses are then ordered.

It can miss: under a branch on unknown data, the lanes are taken to come together.
"""

from collections import defaultdict
from functools import partial

from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import LANES, Group, Segment
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Value
from unrace.hardware.warp import named_threads
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.model.threads import WARP, WARP_MASK, warps_of
from unrace.ordering.events import Event, Meet


class WarpBarriers:
    """`waiting` is keyed by the CTA and the threads that must come."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.scheduler = machine, machine.unit(Scheduler)
        self.scheduler.exit_hooks.append(self._after_exit)

    def reset(self) -> None:
        self.waiting: dict[tuple[Cta, int], list[tuple[Group, Op]]] = defaultdict(list)

    def arrive(self, group: Group, op: Op, members: int, resume: Segment) -> None:
        self.scheduler.block(group, resume, op, partial(self._obstacle, group.cta, members))
        self.waiting[group.cta, members].append((group, op))
        self._finish_if_full(group.cta, members)

    def _absent(self, cta: Cta, members: int) -> int:
        return members & cta.live & ~sum(group.lanes.mask for group, _ in self.waiting[cta, members])

    def _finish_if_full(self, cta: Cta, members: int) -> None:
        if self._absent(cta, members):
            return
        arrivals, machine = self.waiting.pop((cta, members)), self.machine
        machine.emit([machine.event(Meet, arrivals[-1][1], machine.lanes.get(cta.index, members & cta.live))])
        self.scheduler.wake([group for group, _ in arrivals])

    def _after_exit(self, cta: Cta) -> None:
        for members in [members for owner, members in self.waiting if owner is cta]:
            self._finish_if_full(cta, members)

    def _obstacle(self, cta: Cta, members: int) -> Obstacle:
        absent = self._absent(cta, members)
        return Obstacle(
            "a warp barrier", f"{absent.bit_count()} of its lanes never came", ((cta.index, absent),), 4
        )


def lower_warp_barrier(lowering: Lowering, op: ops.WarpBarrier) -> None:
    machine, scheduler, barriers = lowering.machine, lowering.scheduler, lowering.machine.unit(WarpBarriers)
    active = lowering.active(Effect.LOCAL)

    def plan(lanes: Lanes, guard: Value, mask: Value) -> tuple[tuple[Event, ...], list[tuple[int, int]]]:
        """The meetings that are complete, and the threads that must wait, each with their full set."""
        running = active[lanes, guard]
        meetings, waits = [], []
        for some, (named,) in machine.spread(running, op, "a member mask", mask) if running else ():
            complete = 0
            for warp in warps_of(some.mask):
                members = named_threads(named, warp) & machine.lanes.everyone
                here = some.mask & WARP_MASK << warp * WARP
                if here & ~members:
                    machine.fail(
                        "barrier-misuse",
                        "a thread is not in its own member mask",
                        op,
                        some.only(here),
                    )
                if here == members or some.maybe:
                    complete |= here
                else:
                    waits.append((here, members))
            meetings += [machine.event(Meet, op, some.only(complete))] if complete else []
        return tuple(meetings), waits

    plans, reads = machine.memo(plan), (LANES, lowering.guard(), lowering.read(op.members))

    def finish(group: Group, segment: Segment) -> Segment | None:
        registers = group.registers
        meetings, waits = plans[registers[LANES], registers[reads[1]], registers[reads[2]]]
        machine.pending.append(meetings)
        if not waits:
            return segment.next
        goes_on = group.lanes.mask != sum(here for here, _ in waits)
        for here, members in waits:
            barriers.arrive(scheduler.split(group, here), op, members, segment.next)
        return segment.next if goes_on else None

    whole = op.members in (-1, WARP_MASK) and not op.guard
    lowering.stop(finish, reads, Effect.LOCAL, meets=whole)
