"""The mbarriers of a run, and everything that counts towards their phases (PTX ISA 9.7.13.15).

Copies land at once here, which is one legal schedule. Each contribution to a later phase is marked, so that
the ordering pass proves that it falls into the same phase in every schedule.

It can miss: a count of bytes that overflows only in another schedule.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from unrace.checker.outcomes import Broken
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Lowering
from unrace.hardware.mbarrier import MAX_COUNT, Mbarrier
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.model.targets import SHARED_START
from unrace.model.threads import from_members
from unrace.ordering.events import (
    Access,
    Channel,
    Done,
    Event,
    Flip,
    Kind,
    Publishes,
    Reach,
    Role,
    Signal,
    Space,
)

UNINITIALISED = -2  # the rank of an Obstacle that is a barrier which nothing initialises
_USE_TIMES = {Publishes.CARRIED: Done.SIGNAL, Publishes.COPIES: Done.SIGNAL, Publishes.PIPE: Done.PIPE}


@dataclass(eq=False)
class Contribution:
    """The counts are for each thread. `carried` holds the accesses whose completion it reports."""

    op: Op
    lanes: Lanes
    channel: Channel
    publishes: Publishes
    arrivals: int = 0
    expects: int = 0
    lands: int = 0
    drops: bool = False
    carried: tuple[Access, ...] = ()
    twin: Access | None = None
    signals: dict[bool, tuple[Event, ...]] = field(default_factory=dict)


@dataclass(eq=False)
class Delivery:
    """What one instruction does: its accesses, then its contributions."""

    accesses: tuple[Event, ...] = ()
    contributions: Sequence[Contribution] = ()


class Phases:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.scheduler = machine, machine.unit(Scheduler)
        self.shared = machine.unit(SharedMemory)

    def reset(self) -> None:
        self.barriers: dict[Channel, Mbarrier] = {}
        self.waiting: dict[Channel, list[Group]] = defaultdict(list)
        # For a wait and a CTA: the threads that may skip it, by their peek, its barrier and its parity.
        self.peeked: dict[tuple[int, int], dict[tuple[Any, Channel, int], int]] = defaultdict(dict)
        self._flipped = False

    def channel(
        self, op: Op, lanes: Lanes, address: int, *, peers: bool, owner: int | None = None
    ) -> Channel:
        pattern, kind = self.shared.stretch(lanes, 8), Kind(Space.SHARED, False)
        found = self.shared.pieces(op, lanes, pattern, address, kind, align=8, peers=peers, owner=owner)
        if not found:
            raise Broken
        return Channel("mbarrier", found[0].owner, found[0].base)

    def touch(self, op: Op, lanes: Lanes, channel: Channel, kind: Kind) -> Access:
        """The access to the barrier's own eight bytes."""
        pattern, _ = self.machine.kernel.patterns.place(lanes.threads, lanes.threads * 0, 8)
        return self.machine.event(Access, op, lanes, kind, channel.owner, pattern, channel.address)

    def use(self, op: Op, lanes: Lanes, channel: Channel, done: Done = Done.AT_ONCE) -> Access:
        return self.touch(op, lanes, channel, Kind(Space.SHARED, False, done, role=Role.BARRIER_USE))

    def block(self, group: Group, resume: Segment, op: Op, channel: Channel) -> None:
        self.scheduler.block(group, resume, op, partial(self._obstacle, channel, group.cta.index))
        self.waiting[channel].append(group)

    def deliver(self, group: Group, segment: Segment, delivery: Delivery | None) -> Segment | None:
        """A barrier that is not initialised yet may be in another schedule, so the group waits for it."""
        if delivery is None:
            return segment.next
        for contribution in delivery.contributions:
            if contribution.channel not in self.barriers:
                self.block(group, segment.again, contribution.op, contribution.channel)
                return None
        if delivery.accesses:
            self.machine.pending.append(delivery.accesses)
            if self.shared.is_read:
                self.shared.overwrite(*delivery.accesses)
        self._flipped = False
        for contribution in delivery.contributions:
            self._contribute(contribution)
        return self.scheduler.give_way(group, segment.next) if self._flipped else segment.next

    def _contribute(self, contribution: Contribution) -> None:
        barrier, lanes, machine = self.barriers[contribution.channel], contribution.lanes, self.machine
        arrivals = contribution.arrivals * lanes.count
        if arrivals > barrier.pending:
            self._overflow(contribution, barrier)
            return
        later = barrier.phase > 0
        machine.pending.append(contribution.signals.get(later) or self._signal(contribution, later))
        if contribution.drops:
            barrier.expected -= arrivals
        if barrier.contribute(
            lanes, arrivals, contribution.expects * lanes.count, contribution.lands * lanes.count
        ):
            unaided = barrier.contributor is lanes and lanes.in_one_warp
            fields = contribution.channel, unaided, barrier.arrival_expects
            machine.pending.append((machine.event(Flip, contribution.op, lanes, *fields),))
            barrier.flip()
            self._flipped = True
            self.scheduler.wake(self.waiting[contribution.channel])
        elif not -MAX_COUNT <= barrier.bytes_due <= MAX_COUNT:
            problem = f"{abs(barrier.bytes_due)} bytes are more than an mbarrier can count"
            machine.fail("mbarrier-misuse", problem, contribution.op, lanes)

    def _overflow(self, contribution: Contribution, barrier: Mbarrier) -> None:
        """Some of the threads complete the phase, and the rest fall into the next."""
        lanes = contribution.lanes
        while lanes.count * contribution.arrivals > barrier.pending:
            fitting = barrier.pending // contribution.arrivals
            if not fitting:
                problem = (
                    f"more arrivals come in one phase than the {barrier.expected} that the mbarrier counts"
                )
                self.machine.fail("early-phase", problem, contribution.op, lanes)
            first = from_members(lanes.threads[:fitting])
            self._contribute(replace(contribution, lanes=lanes.only(first), signals={}))
            lanes = lanes.only(lanes.mask ^ first)
        self._contribute(replace(contribution, lanes=lanes, signals={}))

    def _signal(self, contribution: Contribution, later: bool) -> tuple[Event, ...]:
        op, lanes, channel = contribution.op, contribution.lanes, contribution.channel
        use = self.use(op, lanes, channel, _USE_TIMES.get(contribution.publishes, Done.AT_ONCE))
        holds_open = contribution.publishes == Publishes.FENCED and not (
            contribution.arrivals or contribution.lands
        )
        fields = channel, contribution.publishes, use, contribution.carried, later, holds_open
        reach = Reach.CTA if channel.owner == lanes.cta else Reach.CLUSTER
        is_narrow = reach > Reach.CTA and isinstance(op, ops.MbarrierArrive) and op.scope is ops.Scope.CTA
        contribution.signals[later] = (
            self.machine.event(
                Signal,
                op,
                lanes,
                *fields,
                reach=reach,
                is_narrow=is_narrow,
                twin=contribution.twin,
                arrives=contribution.arrivals > 0,
                lands=contribution.lands > 0,
            ),
        )
        return contribution.signals[later]

    def _obstacle(self, channel: Channel, cta: int) -> Obstacle:
        place = f"the mbarrier at shared offset {channel.address - SHARED_START}"
        place += "" if channel.owner == cta else f" of CTA {self.machine.run.cta_numbers[channel.owner]}"
        barrier = self.barriers.get(channel)
        if barrier is None:
            return Obstacle(place, "it is not initialised, or was invalidated", rank=UNINITIALISED)
        late = tuple((who.cta, who.mask) for who, phase in barrier.arrivers.items() if phase < barrier.phase)
        rank = 0 if barrier.bytes_due else 1 if barrier.pending < barrier.expected else 2
        return Obstacle(f"phase {barrier.phase} of {place}", barrier.shortfall(), late, rank)


def lower_delivery(lowering: Lowering, build: Callable[..., Delivery], *slots: int) -> None:
    """Lowers an instruction whose whole effect is a Delivery."""
    deliver = lowering.machine.unit(Phases).deliver
    plans, key, reads = lowering.plan(build, *slots)
    lowering.stop(lambda group, segment: deliver(group, segment, plans[key(group.registers)]), reads)


def require_barrier_beside(
    machine: Machine, op: Op, lanes: Lanes, owner: int, hearer: int, *, paired: bool = False
) -> None:
    """Bytes count on an mbarrier of the CTA that gets them, or with cta_group::2 of its pair (9.7.9.12)."""
    ours, theirs = machine.ctas[owner].rank, machine.ctas[hearer].rank
    if ours >> paired != theirs >> paired:
        problem = f"the data goes to rank {ours} of the cluster, but its mbarrier is in rank {theirs}"
        machine.misuse("mbarrier-misuse", problem, op, lanes)
