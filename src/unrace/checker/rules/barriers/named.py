"""bar and barrier: the numbered barriers of a CTA (PTX ISA 9.7.13.1).

Every arrival releases what its threads have seen, and those that wait acquire it. A barrier finishes no
asynchronous work. The run pairs arrivals in one way only, so an arrival that could fall into the round before
is marked for the ordering pass to prove that it cannot. The lanes of a warp must reach an aligned barrier at
one instruction.

It can miss: `.aligned` is worded for the whole CTA, but CUTLASS's warps meet from different instructions, so
that is allowed.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from unrace.checker.outcomes import Party
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import LANES, Group, Segment
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Sameness, Unknown, Value
from unrace.hardware.named_barrier import NamedBarrier, operand_problem, reduced
from unrace.ir import ops
from unrace.model.threads import WARP, WARP_MASK, rounded_out, warps_of
from unrace.ordering.events import Channel, Event, Flip, Meet, Observe, Publishes, Signal

DIVERGENT = "divergent-barrier"


class Site(NamedTuple):
    """One barrier instruction. For bar.red, `vote` and `result` are register slots."""

    op: ops.NamedBarrier
    vote: int | None = None
    result: int | None = None


class Arrival(NamedTuple):
    group: Group
    site: Site
    resume: Segment
    threads: int  # the count that the instruction states; 0 means every live thread


@dataclass(eq=False)
class Barrier:
    channel: Channel
    state: NamedBarrier = field(default_factory=NamedBarrier)
    rounds: int = 0
    was_partial: bool = False  # some thread did not wait in the last round, so it may come too early
    first: Party | None = None  # who opened this round
    waiting: list[Arrival] = field(default_factory=list)
    stragglers: list[Arrival] = field(default_factory=list)  # came without the rest of their warp

    def end_round(self) -> None:
        self.state.end_round()
        self.first, self.waiting = None, []


class Plan(NamedTuple):
    """Threads that name one barrier and count. If they are a whole round, `rounds` holds its events."""

    lanes: Lanes
    barrier: Barrier
    threads: int
    rounds: tuple[tuple[Event, ...], ...] | None


class Barriers:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.scheduler = machine, machine.unit(Scheduler)
        self.scheduler.exit_hooks.append(self._after_exit)
        self.all_threads = -(-machine.kernel.threads // WARP) * WARP
        self.barriers: dict[int, dict[int, Barrier]] = defaultdict(dict)

    def reset(self) -> None:
        for barrier in (barrier for barriers in self.barriers.values() for barrier in barriers.values()):
            barrier.end_round()
            barrier.rounds, barrier.was_partial, barrier.stragglers = 0, False, []

    def plan(self, op: ops.NamedBarrier, lanes: Lanes, *values: Value) -> list[Plan]:
        plans = []
        for some, (number, threads) in self.machine.spread(lanes, op, "a barrier's operand", *values):
            number, threads = number & 0xFFFFFFFF, threads & 0xFFFFFFFF
            if problem := operand_problem(number, threads, waits=op.waits):
                self.machine.fail("barrier-misuse", problem, op, some)
            barrier = self.barriers[lanes.cta].setdefault(
                number, Barrier(Channel("named", lanes.cta, number))
            )
            is_all = some.fills[WARP] and some.count == threads if threads else some.is_everyone
            rounds = tuple(self._whole_round(op, some, barrier.channel, later) for later in (False, True))
            plans.append(
                Plan(some, barrier, threads, rounds if is_all and op.waits and not op.reduction else None)
            )
        return plans

    def arrive(self, barrier: Barrier, arrival: Arrival) -> None:
        """A warp arrives when all its live threads have."""
        group = arrival.group
        self._block(barrier, arrival)
        if barrier.stragglers or not group.lanes.fills[WARP]:
            barrier.stragglers.append(arrival)
            self._admit_whole_warps(barrier, group.cta)
            return
        while 0 < (room := barrier.state.room(arrival.threads)) < len(warps := warps_of(group.lanes.mask)):
            self._count(barrier, [self._split(barrier, arrival, (1 << WARP * warps[room]) - 1)])
        self._count(barrier, [arrival])

    def _is_partial(self, threads: int) -> bool:
        return 0 < threads != self.all_threads

    def _whole_round(self, op: ops.Op, lanes: Lanes, channel: Channel, later: bool) -> tuple[Event, ...]:
        event = self.machine.event
        return (
            event(Signal, op, lanes, channel, Publishes.EVERYTHING, follows_round=later),
            event(Flip, op, lanes, channel),
            event(Observe, op, lanes, channel),
        )

    def _admit_whole_warps(self, barrier: Barrier, cta: Cta) -> None:
        here = reduce(or_, (arrival.group.lanes.mask for arrival in barrier.stragglers), 0)
        for warp in warps_of(here & ~rounded_out(cta.live & ~here, WARP)):
            threads = WARP_MASK << warp * WARP
            party = [
                self._split(barrier, a, threads) for a in barrier.stragglers if a.group.lanes.mask & threads
            ]
            barrier.stragglers = [
                arrival for arrival in barrier.stragglers if not arrival.group.lanes.mask & threads
            ]
            self._check_alignment(party)
            if len(party) > 1:  # A warp arrives as a whole, so each lane has got as far as any other.
                lanes = self.machine.lanes.get(cta.index, here & threads)
                self.machine.emit([self.machine.event(Meet, party[0].site.op, lanes, False)])
            self._count(barrier, party)

    def _check_alignment(self, party: list[Arrival]) -> None:
        """`party` holds the live lanes of one warp. Those that simply exited early are no fault."""
        machine, here = self.machine, sum(arrival.group.lanes.mask for arrival in party)
        for group, (op, _, _), _, _ in (arrival for arrival in party if arrival.site.op.aligned):
            if other := next((arrival for arrival in party if arrival.site.op is not op), None):
                problem = "the lanes of a warp wait at different barrier instructions"
                machine.misuse(
                    DIVERGENT, problem, op, group.lanes, machine.party(other.site.op, other.group.lanes)
                )
            elif self.scheduler.parted_from(group) & ~here:
                machine.misuse(DIVERGENT, "some lanes of a warp branch round this barrier", op, group.lanes)
            return

    def _split(self, barrier: Barrier, arrival: Arrival, threads: int) -> Arrival:
        part = arrival._replace(group=self.scheduler.split(arrival.group, arrival.group.lanes.mask & threads))
        self._block(barrier, part)
        return part

    def _block(self, barrier: Barrier, arrival: Arrival) -> None:
        obstacle = partial(self._obstacle, barrier, arrival)
        self.scheduler.block(arrival.group, arrival.resume, arrival.site.op, obstacle)

    def _count(self, barrier: Barrier, party: list[Arrival]) -> None:
        """`party` makes up whole warps."""
        machine, state = self.machine, barrier.state
        for group, (op, _, _), _, threads in party:
            barrier.first = barrier.first or machine.party(op, group.lanes)
            if problem := state.disagreement(threads, self.all_threads, reduces=bool(op.reduction)):
                machine.fail("barrier-misuse", problem, op, group.lanes, barrier.first)
            if group is party[0].group:
                mask = reduce(or_, (arrival.group.lanes.mask for arrival in party))
                if again := mask & state.present:
                    machine.misuse("repeated-arrival", "", op, machine.lanes.get(group.cta.index, again))
                state.arrive(mask, threads, reduces=bool(op.reduction))
            later = barrier.rounds > 0 and (self._is_partial(threads) or barrier.was_partial)
            machine.emit(self._whole_round(op, group.lanes, barrier.channel, later)[:1])
        barrier.waiting += [arrival for arrival in party if arrival.site.op.waits]
        self.scheduler.wake([arrival.group for arrival in party if not arrival.site.op.waits])
        self._finish_if_full(barrier, party[0].group.cta)

    def _finish_if_full(self, barrier: Barrier, cta: Cta) -> None:
        if barrier.first is None or not barrier.state.is_full(cta.live):
            return
        machine, (opener, _, mask, _) = self.machine, barrier.first
        machine.emit([machine.event(Flip, opener, machine.lanes.get(cta.index, mask), barrier.channel)])
        total = self._reduce(barrier.waiting) if barrier.state.reduces else 0
        resumed: dict[tuple[Segment, tuple[object, ...]], Group] = {}
        for group, site, resume, _ in barrier.waiting:
            machine.emit([machine.event(Observe, site.op, group.lanes, barrier.channel)])
            if site.result is not None:
                group.registers[site.result] = total
            if (other := resumed.setdefault((resume, group.joins), group)) is not group:
                del self.scheduler.blocked[group]
                self.scheduler.merge(other, group, resume)
        waited = reduce(or_, (group.lanes.mask for group in resumed.values()), 0)
        barrier.was_partial = self._is_partial(barrier.state.threads) or bool(cta.live & ~waited)
        barrier.rounds += 1
        barrier.end_round()
        self.scheduler.wake(list(resumed.values()))

    def _reduce(self, arrivals: list[Arrival]) -> Value:
        machine, yes, voters = self.machine, 0, 0
        for group, site, _, _ in arrivals:
            assert site.vote is not None
            vote = group.registers[site.vote]
            if isinstance(vote, Unknown):
                return Unknown(vote.sources, Sameness.CTA)
            yes, voters = yes + machine.true_in[vote, group.lanes].bit_count(), voters + group.lanes.count
        return reduced(arrivals[0].site.op.reduction or "", yes, voters)

    def _after_exit(self, cta: Cta) -> None:
        for barrier in self.barriers[cta.index].values():
            self._admit_whole_warps(barrier, cta)
            self._finish_if_full(barrier, cta)

    def _obstacle(self, barrier: Barrier, arrival: Arrival) -> Obstacle:
        cta, name, state = arrival.group.cta, f"barrier {barrier.channel.address}", barrier.state
        mask = arrival.group.lanes.mask
        if any(straggler.group is arrival.group for straggler in barrier.stragglers):
            absent = rounded_out(mask, WARP) & cta.live & ~mask
            return Obstacle(name, "the other threads of the warp never came", ((cta.index, absent),), rank=4)
        needed = state.needed_warps(cta.live) * WARP
        missing = f"{needed - state.warps * WARP} of {needed} threads never came"
        return Obstacle(
            name, missing, ((cta.index, cta.live & ~state.present),), rank=2 if arrival.threads else 3
        )


def lower_barrier(lowering: Lowering, op: ops.NamedBarrier) -> None:
    scheduler, barriers = lowering.scheduler, lowering.machine.unit(Barriers)
    site = Site(op, lowering.read(op.vote), lowering.result_slot(op.result)) if op.reduction else Site(op)
    plans, key, reads = lowering.plan(
        partial(barriers.plan, op), lowering.read(op.number), lowering.read(op.threads)
    )
    append = lowering.machine.pending.append

    def finish(group: Group, segment: Segment) -> Segment | None:
        planned: list[Plan] | None = plans[key(group.registers)]
        if not planned:
            return segment.next
        lanes, barrier, threads, rounds = planned[0]
        if rounds and lanes is group.registers[LANES] and not barrier.first and not barrier.stragglers:
            is_partial = 0 < threads != barriers.all_threads
            append(rounds[barrier.rounds > 0 and (is_partial or barrier.was_partial)])
            barrier.rounds, barrier.was_partial = barrier.rounds + 1, is_partial
            group.cta.epoch += lanes.is_everyone
            return segment.next
        if idle := group.lanes.mask ^ sum(plan.lanes.mask for plan in planned):
            sides = [(group.lanes.mask ^ idle, segment.again), (idle, segment.next)]
            return scheduler.diverge(group, sides, segment.next)
        for lanes, barrier, threads, _ in planned:
            barriers.arrive(barrier, Arrival(scheduler.split(group, lanes.mask), site, segment.next, threads))
        return None

    votes = () if site.vote is None else (site.vote,)
    lowering.stop(finish, (*reads, *votes), meets=op.waits and not op.guard)
