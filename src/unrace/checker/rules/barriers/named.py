"""bar and barrier: the numbered barriers of a CTA."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from unrace.checker.outcomes import Party
from unrace.checker.rules.barriers.cluster import lower_cluster_barrier
from unrace.checker.rules.barriers.warp import lower_warp_barrier
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import LANES, Group, Segment
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Sameness, Unknown, Value
from unrace.ir.ops import Op
from unrace.model.threads import WARP, rounded_out, warps_of
from unrace.ordering.events import Channel, Event, Flip, Observe, Publishes, Signal

BARRIERS = 16


class Operation(NamedTuple):
    """For bar.red, `vote` and `result` are the slots of its predicate and its destination."""

    instruction: Op
    waits: bool
    vote: int | None = None
    result: int | None = None


class Arrival(NamedTuple):
    """`threads` is the count that the instruction states; 0 means every live thread.

    Only that form is released by exits: an exited warp never counts towards a stated number.
    """

    group: Group
    operation: Operation
    resume: Segment
    threads: int


@dataclass(eq=False)
class Barrier:
    """`stragglers` have come without the rest of their warp. `was_partial` says that some thread did
    not wait in the round before, so it may come to this one too early.
    """

    channel: Channel
    warps: int = 0
    present: int = 0
    rounds: int = 0
    was_partial: bool = False
    first: tuple[Arrival, Party] | None = None
    waiting: list[Arrival] = field(default_factory=list)
    stragglers: list[Arrival] = field(default_factory=list)

    def empty(self) -> None:
        self.warps, self.present, self.first, self.waiting = 0, 0, None, []


class Barriers:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.scheduler = machine, machine.unit(Scheduler)
        self.scheduler.exit_hooks.append(self._after_exit)
        self.all_threads = -(-machine.kernel.threads // WARP) * WARP
        self.barriers: dict[int, dict[int, Barrier]] = defaultdict(dict)

    def reset(self) -> None:
        for barrier in (barrier for barriers in self.barriers.values() for barrier in barriers.values()):
            barrier.empty()
            barrier.rounds, barrier.was_partial, barrier.stragglers = 0, False, []

    def is_partial(self, threads: int) -> bool:
        return 0 < threads != self.all_threads

    def get(self, cta: int, number: int) -> Barrier:
        if number not in self.barriers[cta]:
            self.barriers[cta][number] = Barrier(Channel("named", cta, number))
        return self.barriers[cta][number]

    def whole_round(
        self, instruction: Op, lanes: Lanes, channel: Channel, checked: bool
    ) -> tuple[Event, ...]:
        event = partial(self.machine.event, instruction=instruction, lanes=lanes, channel=channel)
        return (
            event(Signal, publishes=Publishes.EVERYTHING, follows_round=checked),
            event(Flip),
            event(Observe),
        )

    def arrive(self, barrier: Barrier, arrival: Arrival) -> None:
        """A warp arrives when all its live threads have."""
        group = arrival.group
        self._block(barrier, arrival)
        if barrier.stragglers or not group.lanes.fills[WARP]:
            barrier.stragglers.append(arrival)
            self._admit_whole_warps(barrier, group.cta)
            return
        while (
            arrival.threads
            and len(warps := warps_of(group.lanes.mask))
            > (room := arrival.threads // WARP - barrier.warps)
            > 0
        ):
            self._count(barrier, [self._split(barrier, arrival, (1 << WARP * warps[room]) - 1)])
        self._count(barrier, [arrival])

    def _admit_whole_warps(self, barrier: Barrier, cta: Cta) -> None:
        here = reduce(or_, (arrival.group.lanes.mask for arrival in barrier.stragglers), 0)
        for warp in warps_of(here & ~rounded_out(cta.live & ~here, WARP)):
            threads = (1 << WARP) - 1 << warp * WARP
            party = [
                self._split(barrier, a, threads) for a in barrier.stragglers if a.group.lanes.mask & threads
            ]
            barrier.stragglers = [
                arrival for arrival in barrier.stragglers if not arrival.group.lanes.mask & threads
            ]
            self._count(barrier, party)

    def _split(self, barrier: Barrier, arrival: Arrival, threads: int) -> Arrival:
        part = arrival._replace(group=self.scheduler.split(arrival.group, arrival.group.lanes.mask & threads))
        self._block(barrier, part)
        return part

    def _block(self, barrier: Barrier, arrival: Arrival) -> None:
        obstacle = partial(self._obstacle, barrier, arrival)
        self.scheduler.block(arrival.group, arrival.resume, arrival.operation.instruction, obstacle)

    def _count(self, barrier: Barrier, party: list[Arrival]) -> None:
        machine = self.machine
        for arrival in party:
            instruction, lanes = arrival.operation.instruction, arrival.group.lanes
            barrier.first = barrier.first or (arrival, machine.party(instruction, lanes))
            self._check_agreement(barrier.first, arrival)
            checked = barrier.rounds > 0 and (self.is_partial(arrival.threads) or barrier.was_partial)
            machine.emit(self.whole_round(instruction, lanes, barrier.channel, checked)[:1])
            barrier.present |= lanes.mask
        barrier.warps += len(warps_of(reduce(or_, (arrival.group.lanes.mask for arrival in party))))
        barrier.waiting += [arrival for arrival in party if arrival.operation.waits]
        self.scheduler.wake([arrival.group for arrival in party if not arrival.operation.waits])
        self._finish_if_full(barrier, party[0].group.cta)

    def _check_agreement(self, first: tuple[Arrival, Party], arrival: Arrival) -> None:
        earlier, instruction = first[0], arrival.operation.instruction
        if (earlier.threads or self.all_threads) != (arrival.threads or self.all_threads):
            counts = " and ".join(str(each.threads or self.all_threads) for each in (earlier, arrival))
            problem = f"one round of a barrier is given two thread counts, {counts}"
        elif (earlier.operation.vote is None) != (arrival.operation.vote is None):
            problem = "one round of a barrier mixes bar.red with bar.sync or bar.arrive"
        else:
            return
        self.machine.fail("barrier-misuse", problem, instruction, arrival.group.lanes, first[1])

    def _finish_if_full(self, barrier: Barrier, cta: Cta) -> None:
        if barrier.first is None:
            return
        (first, party), machine = barrier.first, self.machine
        if barrier.warps < (first.threads // WARP or len(warps_of(cta.live | barrier.present))):
            return
        machine.emit(
            [
                machine.event(
                    Flip, party.instruction, machine.lanes.get(cta.index, party.mask), barrier.channel
                )
            ]
        )
        total = self._reduce(barrier.waiting) if first.operation.vote is not None else 0
        resumed: dict[tuple[Segment, tuple[object, ...]], Group] = {}
        for group, operation, resume, _ in barrier.waiting:
            machine.emit([machine.event(Observe, operation.instruction, group.lanes, barrier.channel)])
            if operation.result is not None:
                group.registers[operation.result] = total
            if (twin := resumed.setdefault((resume, group.joins), group)) is not group:
                del self.scheduler.blocked[group]
                self.scheduler.merge(twin, group, resume)
        waited = reduce(or_, (group.lanes.mask for group in resumed.values()), 0)
        barrier.was_partial = self.is_partial(first.threads) or bool(cta.live & ~waited)
        barrier.rounds += 1
        barrier.empty()
        self.scheduler.wake(list(resumed.values()))

    def _reduce(self, arrivals: list[Arrival]) -> Value:
        machine, yes, voters = self.machine, 0, 0
        for group, operation, _, _ in arrivals:
            assert operation.vote is not None
            vote = group.registers[operation.vote]
            if isinstance(vote, Unknown):
                return Unknown(vote.sources, Sameness.CTA)
            yes, voters = yes + machine.true_in[vote, group.lanes].bit_count(), voters + group.lanes.count
        parts = arrivals[0].operation.instruction.parts
        return yes if "popc" in parts else int(yes == voters if "and" in parts else yes > 0)

    def _after_exit(self, cta: Cta) -> None:
        for barrier in self.barriers[cta.index].values():
            self._admit_whole_warps(barrier, cta)
            self._finish_if_full(barrier, cta)

    def _obstacle(self, barrier: Barrier, arrival: Arrival) -> Obstacle:
        cta, name = arrival.group.cta, f"barrier {barrier.channel.address}"
        mask = arrival.group.lanes.mask
        if any(straggler.group is arrival.group for straggler in barrier.stragglers):
            absent = rounded_out(mask, WARP) & cta.live & ~mask
            return Obstacle(name, "the other threads of the warp never came", ((cta.index, absent),), rank=4)
        needed = arrival.threads or len(warps_of(cta.live | barrier.present)) * WARP
        missing = f"{needed - barrier.warps * WARP} of {needed} threads never came"
        return Obstacle(
            name, missing, ((cta.index, cta.live & ~barrier.present),), rank=2 if arrival.threads else 3
        )


def lower_barrier(lowering: Lowering, instruction: Op) -> None:
    parts, operands = instruction.parts, instruction.operands
    if parts[1] in ("warp", "cluster"):
        (lower_warp_barrier if parts[1] == "warp" else lower_cluster_barrier)(lowering, instruction)
        return
    machine, scheduler, barriers = lowering.machine, lowering.scheduler, lowering.machine.unit(Barriers)
    operation = Operation(instruction, "arrive" not in parts)
    if "red" in parts:
        operation = Operation(
            instruction, True, lowering.read(operands[-1]), lowering.result_slot(operands[0])
        )
        operands = operands[1:-1]

    def plan(
        lanes: Lanes, *values: Value
    ) -> list[tuple[Lanes, Barrier, int, tuple[tuple[Event, ...], ...] | None]]:
        found = []
        for some, (number, threads) in machine.spread(lanes, instruction, "a barrier's operand", *values):
            number, threads = number & 0xFFFFFFFF, threads & 0xFFFFFFFF
            if number >= BARRIERS or threads % WARP or not (threads or operation.waits):
                problem = (
                    f"barrier {number} with {threads} threads: ids run to 15, and counts are multiples of 32"
                )
                machine.fail("barrier-misuse", problem, instruction, some)
            barrier = barriers.get(lanes.cta, number)
            is_all = some.fills[WARP] and some.count == threads if threads else some.is_everyone
            rounds = tuple(
                barriers.whole_round(instruction, some, barrier.channel, flag) for flag in (False, True)
            )
            found.append(
                (some, barrier, threads, rounds if is_all and operation[1:3] == (True, None) else None)
            )
        return found

    plans, key, reads = lowering.plan(plan, lowering.read(operands[0]), lowering.read((*operands, 0)[1]))
    append = machine.pending.append

    def finish(group: Group, segment: Segment) -> Segment | None:
        planned = plans[key(group.registers)]
        if not planned:
            return segment.next
        lanes, barrier, threads, rounds = planned[0]
        if rounds and lanes is group.registers[LANES] and not barrier.warps and not barrier.stragglers:
            is_partial = 0 < threads != barriers.all_threads
            append(rounds[barrier.rounds > 0 and (is_partial or barrier.was_partial)])
            barrier.rounds, barrier.was_partial = barrier.rounds + 1, is_partial
            return segment.next
        idle = group.lanes.mask ^ sum(part[0].mask for part in planned)
        if idle:
            return scheduler.diverge(
                group, [(group.lanes.mask ^ idle, segment.again), (idle, segment.next)], segment.next
            )
        for lanes, barrier, threads, _ in planned:
            barriers.arrive(
                barrier, Arrival(scheduler.split(group, lanes.mask), operation, segment.next, threads)
            )
        return None

    votes = () if operation.vote is None else (operation.vote,)
    lowering.stop(finish, (*reads, *votes), meets=operation.waits and not instruction.guard)
