"""Instructions that deal with the launch itself: registers, the grid before, and work stealing."""

from collections import defaultdict
from functools import partial
from typing import Any

from unrace.checker.kernel import coordinates
from unrace.checker.rules.barriers.mbarriers import channels
from unrace.checker.rules.barriers.phases import Contribution, Delivery, Phases
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Value, where
from unrace.hardware.register_pool import registers_at_launch
from unrace.ir.operands import items_of
from unrace.ir.ops import Op
from unrace.ir.pointers import address_of
from unrace.model.threads import WARP, warps_of
from unrace.ordering.events import Access, Done, GridWait, Kind, Publishes, Space

_RESPONSE_BYTES = 16
_RESPONSE = Kind(Space.SHARED, True, Done.SIGNAL, async_proxy=True)


class RegisterPool:
    """`free` counts a CTA's unused registers, per lane. `held` counts each warp's."""

    def __init__(self, machine: Machine) -> None:
        self.initial = registers_at_launch(machine.kernel.program.directives, machine.kernel.threads)

    def reset(self) -> None:
        self.free: dict[int, int] = defaultdict(int)
        self.held: dict[tuple[int, int], int] = defaultdict(lambda: self.initial)
        self.waiting: list[Group] = []


class WorkQueue:
    """Answers requests to cancel a cluster: the resident ones take the rest in turn."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def reset(self) -> None:
        self.requests = 0

    def next_answer(self) -> Value:
        """One more than the number of the cancelled cluster, or 0 if none is left."""
        machine, total = self.machine, self.machine.kernel.clusters
        self.requests += 1
        if not machine.resident_clusters:
            return 0
        ahead = self.requests * machine.resident_clusters
        return machine.pool.apply(
            lambda own: where(own + ahead < total, own + ahead + 1, 0), machine.group.cluster
        )


def lower_register_move(lowering: Lowering, instruction: Op) -> None:
    pool, scheduler, count = lowering.machine.unit(RegisterPool), lowering.scheduler, instruction.operands[0]
    assert isinstance(count, int)
    if not pool.initial:
        return
    plans, key, reads = lowering.plan(lambda lanes: lanes)

    def finish(group: Group, segment: Segment) -> Segment | None:
        lanes, stuck = plans[key(group.registers)], 0
        for warp in warps_of(lanes.mask) if lanes else ():
            more = count - pool.held[lanes.cta, warp]
            more = max(more, 0) if "inc" in instruction.parts else min(more, 0)
            if more > pool.free[lanes.cta]:
                stuck |= lanes.mask & (1 << WARP) - 1 << warp * WARP
                continue
            pool.free[lanes.cta] -= more
            pool.held[lanes.cta, warp] += more
        if "dec" in instruction.parts:
            scheduler.wake(pool.waiting)
        if not stuck:
            return segment.next
        if stuck != group.lanes.mask:
            return scheduler.diverge(
                group, [(stuck, segment.again), (group.lanes.mask ^ stuck, segment.next)], segment.next
            )
        missing = f"no warp gives up enough for it to grow from {pool.initial} to {count}"
        scheduler.block(
            group, segment.again, instruction, lambda: Obstacle("the CTA's registers", missing, rank=1)
        )
        pool.waiting.append(group)
        return None

    lowering.stop(finish, reads)


def lower_dependency(lowering: Lowering, instruction: Op) -> None:
    machine = lowering.machine
    if instruction.parts[1] == "wait" and machine.sees_global:
        lowering.emit(lambda lanes: [] if lanes.maybe else [machine.event(GridWait, instruction, lanes)])


def lower_work_request(lowering: Lowering, instruction: Op) -> None:
    if instruction.parts[1] != "try_cancel":
        return
    machine, address = lowering.machine, address_of(instruction)
    shared, phases, queue = machine.unit(SharedMemory), machine.unit(Phases), machine.unit(WorkQueue)

    def build(lanes: Lanes, barrier: Value, place: Value) -> Delivery:
        contributions = []
        everyone = [peer.index for peer in machine.ctas[lanes.cta].peers]
        for some, channel, (start,) in channels(lowering, instruction, lanes, barrier, place, which=1):
            for thread in some.units(1):
                for owner in everyone if "multicast" in instruction.opcode else [lanes.cta]:
                    pattern, at = shared.stretch(thread, _RESPONSE_BYTES), start + address.offset
                    writes = tuple(
                        shared.pieces(instruction, thread, pattern, at, _RESPONSE, align=16, owner=owner)
                    )
                    fields = instruction, thread, channel._replace(owner=owner), Publishes.CARRIED
                    contributions.append(Contribution(*fields, lands=_RESPONSE_BYTES, carried=writes))
        return Delivery(tuple(write for made in contributions for write in made.carried), contributions)

    plans, key, reads = lowering.plan(
        build, lowering.read(address_of(instruction, 1)), lowering.read(address)
    )

    def finish(group: Group, segment: Segment) -> Segment | None:
        delivery = plans[key(group.registers)]
        happens = delivery and all(made.channel in phases.barriers for made in delivery.contributions)
        after = phases.deliver(group, segment, delivery)
        answer = queue.next_answer() if happens else 0
        for write in delivery.accesses if happens else ():
            assert isinstance(write, Access)
            shared.cells[write.owner].write(write.base, 8, answer)
            shared.cells[write.owner].write(write.base + 8, 8, 0)
            machine.unit(Scheduler).changes += 1
        return after

    lowering.stop(finish, reads)


def lower_work_query(lowering: Lowering, instruction: Op) -> None:
    kernel, pool, what = lowering.kernel, lowering.pool, instruction.parts[2]
    answer = lowering.read(items_of(instruction.operands[1])[0])
    if what == "is_canceled":
        table = pool.memo(what, lambda: partial(pool.apply, lambda number: number != 0))
        lowering.define(instruction.operands[0], table, answer)
        return

    def first_cta(number: Any, axis: int) -> Any:
        return coordinates(where(number, number - 1, 0), kernel.cluster_grid)[axis] * kernel.cluster[axis]

    axes = ["xyz".index(what[-1])] if "::" in what else [0, 1, 2]
    for target, axis in zip(items_of(instruction.operands[0]), axes, strict=False):
        lowering.define(
            target,
            pool.memo("first cta", lambda: partial(pool.apply, first_cta)),
            answer,
            lowering.read(axis),
        )
