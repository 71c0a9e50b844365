"""Instructions with a member mask: bar.warp.sync, and the exchanges (PTX ISA 9.7.13.2, 9.7.9.6, 9.7.13.9).

A thread must be in its own mask. It waits until every live lane of that mask has come to the same kind of
instruction with the same mask, here or elsewhere; if one never does, that is a hang. Only bar.warp.sync
orders the lanes' writes.

It can miss: an exchange is taken to finish the earlier reads of all the lanes that run it, in any mask.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from unrace.checker.outcomes import Widen
from unrace.checker.rules.convergence.unknown_splits import UnknownSplits
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import LANES, Group, Segment
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Unknown, Value
from unrace.hardware.warp import named_threads
from unrace.ir import ops
from unrace.model.threads import WARP, WARP_MASK, warps_of
from unrace.ordering.events import Event, Meet

Masked = ops.Exchange | ops.WarpBarrier
# A CTA, the threads that must come, and the kind of instruction that they must come to.
Place = tuple[Cta, int, str]
_NEVER_BLOCK = (ops.Compute, ops.Move, ops.Hint, ops.WarpMma, ops.MatrixTransfer)


@dataclass(eq=False)
class Arrival:
    group: Group
    left: deque[Masked]  # the instructions at which it has still to meet the others
    resume: Segment


class Plan(NamedTuple):
    meetings: tuple[Event, ...]  # of the sets that are all here
    short: list[tuple[int, int]]  # the threads of each other set that are here, and the whole set
    sets: list[int]
    are_whole_warps: bool


class Meetings:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.scheduler = machine, machine.unit(Scheduler)
        self.scheduler.exit_hooks.append(self._after_exit)
        self.valued: set[ops.Op] = set()  # the exchanges whose results the slice computes

    def reset(self) -> None:
        self.waiting: dict[Place, list[Arrival]] = defaultdict(list)
        self.met_apart: dict[int, int] = defaultdict(int)  # by CTA: threads that met at different places

    def arrive(self, arrival: Arrival, members: int) -> None:
        place = arrival.group.cta, members, _kind(arrival.left[0])
        self.scheduler.block(arrival.group, arrival.resume, arrival.left[0], partial(self._obstacle, place))
        self.waiting[place].append(arrival)
        self._finish_if_full(place)

    def check_bypass(self, group: Group, op: Masked, exited: int) -> None:
        """The meeting ends only because lanes that branched round it happen to run on to their exit."""
        if any(join.parted & exited and not join.segment.only_exits for join in group.joins):
            problem = "lanes of the member mask branch round this instruction"
            self.machine.misuse("divergent-barrier", problem, op, group.lanes)

    def _absent(self, place: Place) -> int:
        cta, members, _ = place
        return members & cta.live & ~sum(arrival.group.lanes.mask for arrival in self.waiting[place])

    def _finish_if_full(self, place: Place) -> None:
        if place not in self.waiting or self._absent(place):
            return
        (cta, members, _), arrivals, machine = place, self.waiting.pop(place), self.machine
        met = [arrival.left.popleft() for arrival in arrivals]
        self.check_bypass(arrivals[0].group, met[0], members & ~cta.live)
        if isinstance(met[-1], ops.WarpBarrier):
            machine.emit([machine.event(Meet, met[-1], machine.lanes.get(cta.index, members & cta.live))])
        elif len(set(met)) > 1:
            self.met_apart[cta.index] |= members & cta.live
            for op in (op for op in met if op in self.valued):
                machine.gap(op, "lanes exchange a value that matters from different instructions")
        resumed: dict[Segment, Group] = {}
        for arrival in arrivals:
            if arrival.left:
                self.arrive(arrival, members)
            elif (other := resumed.setdefault(arrival.resume, arrival.group)) is not arrival.group:
                del self.scheduler.blocked[arrival.group]
                self.scheduler.merge(other, arrival.group, arrival.resume)
        self.scheduler.wake(list(resumed.values()))

    def _after_exit(self, cta: Cta) -> None:
        for place in [place for place in self.waiting if place[0] is cta]:
            self._finish_if_full(place)

    def _obstacle(self, place: Place) -> Obstacle:
        absent, name = self._absent(place), place[2].partition(" ")[0]
        missing = f"{absent.bit_count()} of the lanes in its member mask never came"
        return Obstacle(f"a warp {name}", missing, ((place[0].index, absent),), rank=1)


def lower_masked(lowering: Lowering, op: Masked) -> None:
    if op.members is None or not lowering.first_time(("member mask", op)):
        return
    series = _series(lowering, op)
    for later in series[1:]:
        lowering.first_time(("member mask", later))
    _Series(lowering, series)


class _Series:
    """Instructions that follow one another with the same mask. Their lanes meet once, for all of them."""

    def __init__(self, lowering: Lowering, series: Sequence[Masked]) -> None:
        self.lowering, self.machine, self.series, self.op = lowering, lowering.machine, series, series[0]
        self.meetings, self.splits = self.machine.unit(Meetings), self.machine.unit(UnknownSplits)
        self.orders = isinstance(self.op, ops.WarpBarrier)
        self.shuffles = any(isinstance(op, ops.Exchange) and op.kind == "shuffle" for op in series)
        self.hides_sources = self.shuffles and not (
            self.machine.focus.skips_shared or self.machine.tracked & {*series}
        )
        self.active, self.plans = lowering.active(Effect.NONE), self.machine.memo(self._plan)
        mask = self.op.members
        reads = (LANES, lowering.guard(), lowering.read(mask))
        self.key = itemgetter(*reads)
        meets = self.orders and mask in (-1, WARP_MASK) and not self.op.guard
        effect = Effect.LOCAL if self.orders else Effect.NONE
        lowering.stop(self.finish, reads, effect, meets=meets, converges=True)

    def finish(self, group: Group, segment: Segment) -> Segment | None:
        lanes, guard, mask = self.key(group.registers)
        running = self.active[lanes, guard] if self.op.guard else lanes
        if running is None:
            return segment.next
        plan: Plan = self.plans[running, mask]
        if running.maybe or type(mask) is Unknown:
            self.splits.check_mask(self.op, running, guard, mask, plan.sets, may_exit=not self.shuffles)
        if plan.meetings:
            self.machine.pending.append(plan.meetings)
        if plan.are_whole_warps:
            return segment.next
        if self.hides_sources and type(mask) is not Unknown:
            program = self.lowering.program
            raise Widen(frozenset(op for _, op in program.find(ops.Exchange) if op.kind == "shuffle"))
        return self._wait_for_the_rest(group, segment, running, plan.short)

    def _wait_for_the_rest(
        self, group: Group, segment: Segment, running: Lanes, short: list[tuple[int, int]]
    ) -> Segment | None:
        machine, waits = self.machine, []
        for here, members in short:
            if not members & group.cta.live & ~here:
                self.meetings.check_bypass(group, self.op, members & ~here)
                machine.emit([machine.event(Meet, self.op, running.only(here))] if self.orders else [])
            elif running.maybe:
                machine.misuse("hang", "lanes of the member mask do not come", self.op, running.only(here))
            else:
                waits.append((here, members))
        goes_on = group.lanes.mask != sum(here for here, _ in waits)
        for here, members in waits:
            part = self.lowering.scheduler.split(group, here)
            self.meetings.arrive(Arrival(part, deque(self.series), segment.next), members)
        return segment.next if goes_on else None

    def _plan(self, lanes: Lanes, mask: Value) -> Plan:
        machine, op = self.machine, self.op
        if isinstance(mask, Unknown):
            return Plan((), [], [warp.mask for warp in lanes.units(WARP)], False)
        meetings, short, sets = [], [], []
        for some, (named,) in machine.spread(lanes, op, "a member mask", mask):
            complete = 0
            for warp in warps_of(some.mask):
                members = named_threads(named, warp) & machine.lanes.everyone
                here = some.mask & WARP_MASK << warp * WARP
                if here & ~members:
                    problem = f"a thread is not in its own member mask, {named & WARP_MASK:#010x}"
                    machine.fail("barrier-misuse", problem, op, some.only(here & ~members))
                sets.append(members)
                complete |= here if here == members else 0
                short += [] if here == members else [(here, members)]
            meetings += [machine.event(Meet, op, some.only(complete))] if complete and self.orders else []
        return Plan(tuple(meetings), short, sets, not short and all(s.bit_count() == WARP for s in sets))


def _series(lowering: Lowering, first: Masked) -> list[Masked]:
    program, series = lowering.program, [first]
    if isinstance(first, ops.WarpBarrier):
        return series
    mask, block = first.members, lowering.flow.block_of[lowering.position]
    for op in program.body[lowering.position + 1 : lowering.flow.positions(block).stop]:
        if mask in series[-1].results or first.guard in series[-1].results:
            break
        if isinstance(op, ops.Exchange) and op.members is not None:
            if (op.members, op.guard, op.negated) != (mask, first.guard, first.negated):
                break
            series.append(op)
        elif mask in op.results or first.guard in op.results or not _never_blocks(op):
            break
    return series


def _never_blocks(op: ops.Op) -> bool:
    return isinstance(op, _NEVER_BLOCK) or (isinstance(op, ops.MemoryOp) and op.order is ops.Order.WEAK)


def _kind(op: Masked) -> str:
    """Lanes meet only at instructions with the same qualifiers."""
    return "barrier" if isinstance(op, ops.WarpBarrier) else f"{op.kind} {op.mode} {op.operation}"
