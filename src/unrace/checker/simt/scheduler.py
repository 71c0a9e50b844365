"""Runs groups of threads until each has exited or none can move.

It picks one schedule. Nothing here orders memory: the ordering pass proves the rest of the schedules.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_
from typing import NamedTuple

from unrace.checker.outcomes import Endless, OutOfSteps, Undecided
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.segments import LANES, Group, Join, Segment, Shortcut, live_registers
from unrace.checker.values import Memo, Unknown
from unrace.ir.ops import Op
from unrace.model.threads import WARP, ones, rounded_out

MAX_ITERATIONS = 500_000
_BATCHES_PER_CHUNK = 12
_MAX_JOINS_RELEASED = 16
_REPEAT_CHECK_PERIOD = 4096
_LONG_LOOK = range(4 * _REPEAT_CHECK_PERIOD, 21 * _REPEAT_CHECK_PERIOD)  # covers a 16-bit counter's cycle
_ELEMENTS_PER_STEP = 16
_VISITS_BEFORE_SHORTCUT = 32
_STEPS_WORTH_A_SHORTCUT = 8


class Obstacle(NamedTuple):
    """What a blocked group waits on. `awaited` holds the CTAs and threads that it expects to act.
    The lowest `rank` is the likeliest cause."""

    name: str
    missing: str
    awaited: tuple[tuple[int, int], ...] = ()
    rank: int = 2


class Split(NamedTuple):
    """A guard on unknown data, under whose `outcome` the threads now run. The rest go to block `other`."""

    op: Op
    guard: Unknown
    outcome: bool
    other: int | None


class Scheduler:
    """`budget` is the steps left for all runs. `changes` counts writes to memory that a loop could read.

    When nothing can run, each of `first_resorts` is asked to wake a group; and once no divided threads wait
    to rejoin and no cluster can start, each of `last_resorts`.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.budget = self.spent_on_arrays = 0
        self.segments: list[Segment] = []
        self.exit_hooks: list[Callable[[Cta], None]] = []
        self.first_resorts: list[Callable[[], bool]] = []
        self.last_resorts: list[Callable[[], bool]] = []
        self.cannot_be_freed: Callable[[Segment], bool] = lambda _: False
        self._live: dict[Segment, int] = {}
        self.live = Memo(self._live_at)
        self._choose = machine.pool.memo("choose", lambda: machine.pool.choose)

    def reset(self) -> None:
        self.ready: deque[Group] = deque()
        self.blocked: dict[Group, tuple[Op, Callable[[], Obstacle]]] = {}
        self.splits: list[Split] = []
        self.iterations = 0
        self.changes = 0
        self._holding: dict[Join, None] = {}
        self._gathering: dict[tuple[Cta, Segment], Group] = {}
        self._elements = self.machine.pool.elements
        for segment in self.segments:
            segment.visits, segment.shortcut = 0, None

    def run(self, clusters: Iterator[list[Group]]) -> None:
        """The next cluster starts only when those before it have finished or are stuck."""
        while True:
            while self.ready:
                group = self.ready.popleft()
                self.advance(group, group.segment)
            self._charge(None, stop=False)
            if any(resort() for resort in self.first_resorts):
                self._charge(None)
            elif self._holding:
                self._release(next(reversed(self._holding)))
            elif groups := next(clusters, None):
                self._charge(None)
                self.ready += groups
            elif not any(resort() for resort in self.last_resorts) and not self._give_up_gathering():
                return

    def advance(self, group: Group, segment: Segment | None, until: Segment | None = None) -> None:
        registers, extend = group.registers, self.machine.pending.extend
        while segment is not None and segment is not until:
            if group.joins and segment is group.joins[-1].segment and not self._join(group):
                return
            if segment.starts_iteration:
                self._count_iteration(group, segment)
            self.budget -= segment.cost
            if segment.shortcut:
                extend(segment.shortcut.run(registers))
            elif segment.steps:
                for destination, table, key in segment.steps:
                    registers[destination] = table[key(registers)]
                if segment.collect:
                    extend(segment.collect(registers))
                segment.visits += 1
                if segment.visits == _VISITS_BEFORE_SHORTCUT:
                    self._add_shortcut(segment)
            segment = segment.finish(group, segment) if segment.finish else segment.next

    def block(self, group: Group, resume: Segment, at: Op, obstacle: Callable[[], Obstacle]) -> None:
        group.segment = resume
        self.blocked[group] = at, obstacle

    def wake(self, groups: list[Group]) -> None:
        """They run next, so that a wait sees the phase that woke it. The list is emptied."""
        for group in reversed(groups):
            if self.blocked.pop(group, None):
                self.ready.appendleft(group)
        groups.clear()

    def give_way(self, group: Group, resume: Segment) -> Segment | None:
        if not self.ready:
            return resume
        group.segment = resume
        self.ready.append(group)
        return None

    def split(self, group: Group, mask: int) -> Group:
        """Takes these threads out of the group."""
        lanes = group.lanes
        if mask == lanes.mask:
            return group
        other = Group(group.cta, group.registers.copy(), group.segment, group.joins, group.iterations)
        other.registers[LANES], group.registers[LANES] = lanes.only(mask), lanes.only(lanes.mask ^ mask)
        return other

    def diverge(
        self, group: Group, sides: list[tuple[int, Segment]], join: Segment, *, in_loop: bool = False
    ) -> Segment:
        """Sends each set of threads its own way. The group goes on as the first that does not just exit."""
        if not group.joins or group.joins[-1].segment is not join:
            group.joins += (Join(join, group.lanes.mask),)
        if in_loop or not join.only_exits:
            group.joins[-1].parted |= group.lanes.mask
        first, *others = sorted(sides, key=lambda side: side[1].only_exits)
        for mask, segment in reversed(others):
            other = self.split(group, mask)
            other.segment = segment
            if segment.only_exits:
                self.exit(other, segment)
            else:
                self.ready.appendleft(other)
        return first[1]

    def parted_from(self, group: Group) -> int:
        """The other lanes of these warps that a branch has sent round this place."""
        parted = reduce(or_, (join.parted for join in group.joins), 0)
        return parted & rounded_out(group.lanes.mask, WARP) & ~group.lanes.mask

    def merge(self, group: Group, other: Group, segment: Segment) -> None:
        """`group` takes in `other`. Both stand at the start of `segment`."""
        if group.joins != other.joins:
            shared = tuple(join for join in group.joins if join in other.joins)
            for member in (group, other):
                self._leave(member, [join for join in member.joins if join not in shared])
            group.joins = shared
        ours, theirs, condition = group.registers, other.registers, other.lanes.predicate
        for slot in self.live[segment]:
            if ours[slot] is not theirs[slot]:
                ours[slot] = self._choose[condition, theirs[slot], ours[slot]]
        ours[LANES] = group.lanes.only(group.lanes.mask | other.lanes.mask)

    def gather(self, group: Group, segment: Segment, width: int) -> Segment | None:
        """Holds threads back until their whole warp, or warpgroup, is here."""
        if group.lanes.maybe:
            return segment.next
        if waiting := self._gathering.pop((group.cta, segment.again), None):
            self.merge(group, waiting, segment.again)
        mask = group.lanes.mask
        early = rounded_out(rounded_out(mask, width) & group.cta.live & ~mask, width) & mask
        if early:
            self._gathering[group.cta, segment.again] = self.split(group, early)
        return None if early == mask else segment.next

    def exit(self, group: Group, _: Segment) -> None:
        group.cta.live &= ~group.lanes.mask
        self._leave(group, list(group.joins))
        for cta, segment in [key for key in self._gathering if key[0] is group.cta]:
            waiting = self._gathering.pop((cta, segment))
            waiting.segment = segment
            self.ready.append(waiting)
        for hook in self.exit_hooks:
            hook(group.cta)

    def release_joins(self, width: int) -> bool:
        """Warps do not wait for other warps at a join, and lanes need not wait for other lanes."""
        for join in list(self._holding) if len(self._holding) <= _MAX_JOINS_RELEASED else ():
            held = rounded_out(join.awaited, width)
            if any(group.lanes.mask & ~held for group in join.arrived):
                self._release(join, held)
        return bool(self.ready)

    def _join(self, group: Group) -> bool:
        join = group.joins[-1]
        group.joins = group.joins[:-1]
        join.awaited &= ~group.lanes.mask
        if join.awaited:
            join.arrived.append(group)
            self._holding[join] = None
            return False
        self._holding.pop(join, None)
        while join.arrived:
            self.merge(group, join.arrived.pop(), join.segment)
        return True

    def _leave(self, group: Group, joins: list[Join]) -> None:
        for join in joins:
            join.awaited &= ~group.lanes.mask
            if join.arrived and not join.awaited:
                self._release(join)

    def _release(self, join: Join, held: int = 0) -> None:
        """Hardware does not have to reconverge, so threads at a join go on if the others cannot come."""
        group = join.arrived.pop()
        while join.arrived:
            self.merge(group, join.arrived.pop(), join.segment)
        if staying := group.lanes.mask & held:
            join.arrived.append(self.split(group, staying))
        else:
            del self._holding[join]
        group.segment = join.segment
        self.ready.append(group)

    def _give_up_gathering(self) -> bool:
        """The instruction that needed the rest reports their absence."""
        if not self._gathering:
            return False
        (_, segment), group = self._gathering.popitem()
        group.segment = segment.next
        self.ready.append(group)
        return True

    def _count_iteration(self, group: Group, segment: Segment) -> None:
        if len(self.machine.pending) >= _BATCHES_PER_CHUNK:
            self.machine.run.trace.cut()
        self.iterations += 1
        group.iterations += 1
        count = group.iterations
        if not count & 3:
            self._charge(segment.op)
        if self.iterations > MAX_ITERATIONS:
            raise Undecided(segment.op, f"a loop is still running after {MAX_ITERATIONS:,} iterations")
        looks_far = count in _LONG_LOOK
        if count % _REPEAT_CHECK_PERIOD == 16 and not looks_far:
            group.earlier = segment, group.registers.copy(), self.changes
        elif (count % _REPEAT_CHECK_PERIOD < 48 or looks_far) and not self.ready:
            # Short cycles are looked for all along, and long ones once.
            self._check_for_repeat(group, segment)

    def _check_for_repeat(self, group: Group, segment: Segment) -> None:
        if group.earlier == (segment, group.registers, self.changes):
            if segment.op and not self.machine.run.guessed and self.cannot_be_freed(segment):
                self.machine.fail("hang", "this loop never ends", segment.op, group.lanes)
            raise Endless(segment.op, "this loop never ends")

    def _charge(self, op: Op | None, *, stop: bool = True) -> None:
        elements = self.machine.pool.elements
        steps = (elements - self._elements) // _ELEMENTS_PER_STEP
        self.budget -= steps
        self.spent_on_arrays += steps
        self._elements = elements
        if self.budget < 0 and stop:
            raise OutOfSteps(op, "the check ran out of steps")

    def _add_shortcut(self, segment: Segment) -> None:
        if len(segment.steps) >= _STEPS_WORTH_A_SHORTCUT and all(
            isinstance(step[1], dict) for step in segment.steps
        ):
            self._live = self._live or live_registers(self.segments)
            live_after = reduce(
                or_, (self._live[after] for after in segment.successors), segment.finish_reads
            )
            segment.shortcut = Shortcut(segment, live_after)

    def _live_at(self, segment: Segment) -> list[int]:
        self._live = self._live or live_registers(self.segments)
        return [slot for slot in ones(self._live[segment]) if slot != LANES]
