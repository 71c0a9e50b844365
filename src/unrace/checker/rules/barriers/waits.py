"""mbarrier.try_wait and test_wait (PTX ISA 9.7.13.15.16).

One that repeats until it says yes is a blocking wait, and acquires what the phase's arrivals released. Any
other, such as a poll that gives up, is a peek. It says no, which it always may. That stands for a yes too
only if all that a yes skips is a wait for the same phase; otherwise the result is incomplete.

It can miss: a wait that times out into a trap is taken to be patient enough.
"""

from functools import cached_property

from unrace.checker.rules.barriers.mbarriers import channels
from unrace.checker.rules.barriers.phases import Phases
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.slicing.polling import repeats_until_yes
from unrace.checker.values import Memo, Value
from unrace.ir import ops
from unrace.ordering.events import Channel, Event, Observe

# For each set of threads: its barrier, its parity, and its events in the first phase and in later ones.
Waits = list[tuple[Lanes, Channel, int, tuple[tuple[Event, ...], ...]]]
_WHILE_WAITING = (ops.MbarrierWait, ops.MemoryFence, ops.AsyncProxyFence, ops.TensorMapFence, ops.WarpBarrier)


def lower_wait(lowering: Lowering, op: ops.MbarrierWait) -> None:
    _Wait(lowering, op)


class _Wait:
    def __init__(self, lowering: Lowering, op: ops.MbarrierWait) -> None:
        self.lowering, self.op, self.position = lowering, op, lowering.position
        self.machine, self.phases = lowering.machine, lowering.machine.unit(Phases)
        self.result = lowering.result_slot(op.result) or lowering.temporary()
        self.still_counts_at = Memo(self._still_counts)
        self.plans, self.key, reads = lowering.plan(
            self._plan, lowering.read(op.barrier), lowering.read(op.phase)
        )
        lowering.stop(self.finish, reads)

    def finish(self, group: Group, segment: Segment) -> Segment | None:
        registers, machine = group.registers, self.machine
        plan: Waits | None = self.plans[self.key(registers)]
        if not plan:
            return segment.next
        if not self.spins and not self.decides_work:
            for lanes, channel, parity, _ in plan:
                self.lowering.assign(registers, self.result, lanes, 0)
                self._remember_peek(lanes, channel, parity & 1)
            return segment.next
        stopped = None
        for lanes, channel, parity, events in plan:
            barrier = self.phases.barriers.get(channel)
            if self.phases.peeked:
                self._settle_peeks(lanes, channel, parity & 1)
            if barrier and barrier.passes(parity):
                machine.pending.append(events[barrier.phase > 1])
                self.lowering.assign(registers, self.result, lanes, 1)
            elif self.spins:
                stopped = self.lowering.scheduler.split(group, lanes.mask)
                self.phases.block(stopped, segment.again, self.op, channel)
            else:
                self.lowering.assign(registers, self.result, lanes, 0)
        if self.spins:
            return None if stopped is group else segment.next
        machine.gap(self.op, "what the threads do depends on whether a phase has ended yet")
        return self.lowering.scheduler.give_way(group, segment.next)

    def _remember_peek(self, lanes: Lanes, channel: Channel, parity: int) -> None:
        for wait in self.skippable_waits:
            tried = self.phases.peeked[wait, lanes.cta]
            for earlier in tried:
                if not earlier[0].still_counts_at[self.position]:
                    tried[earlier] &= ~lanes.mask
            tried[self, channel, parity] = tried.get((self, channel, parity), 0) | lanes.mask

    def _settle_peeks(self, lanes: Lanes, channel: Channel, parity: int) -> None:
        tried = self.phases.peeked[self.position, lanes.cta]
        for peek, threads in list(tried.items()):
            if threads & lanes.mask and peek[1:] != (channel, parity):
                self.machine.gap(self.op, "this wait is skipped if another phase, tried earlier, has ended")
            if rest := tried.pop(peek) & ~lanes.mask:
                tried[peek] = rest

    def _still_counts(self, position: int) -> bool:
        """A pipeline's last peek goes unused, and the next tile's first takes its register."""
        body, flow = self.lowering.program.body, self.lowering.flow
        holders = {name for at in (self.position, *self._users) for name in body[at].results}
        return self._is_decided(position) or any(flow.is_live(name, position) for name in holders)

    @cached_property
    def spins(self) -> bool:
        body, effects = self.lowering.program.body, self.lowering.effects

        def asks_again(other: ops.Op) -> bool:
            asked = self.op.barrier, self.op.phase
            return isinstance(other, ops.MbarrierWait) and (other.barrier, other.phase) == asked

        def is_work(at: int) -> bool:
            return effects.get(at, Effect.NONE) > Effect.NONE and not isinstance(body[at], _WHILE_WAITING)

        flow = self.lowering.flow
        return flow.on_cycle(flow.block_of[self.position]) and repeats_until_yes(
            flow, self.position, asks_again=asks_again, is_work=is_work
        )

    @cached_property
    def skippable_waits(self) -> list[int]:
        """A peek that says no stands for one that says yes only if these wait for the same phase."""
        return [at for at in self.lowering.effects if self._is_wait(at) and self._is_decided(at)]

    @cached_property
    def decides_work(self) -> bool:
        """Whether the answer decides anything but further waiting."""
        return any(self._is_decided(at) for at in self.lowering.effects if not self._is_wait(at))

    def _is_wait(self, position: int) -> bool:
        return isinstance(self.lowering.program.body[position], ops.MbarrierWait)

    def _is_decided(self, position: int) -> bool:
        return position in self._users or self.lowering.flow.block_of[position] in self._decided

    @cached_property
    def _decided(self) -> set[int]:
        """The blocks that run or not by the answer."""
        flow, body = self.lowering.flow, self.lowering.program.body
        branches = (at for at in self._users if isinstance(body[at], ops.Branch | ops.Exit))
        return {block for at in branches for block in flow.region(flow.block_of[at])}

    @cached_property
    def _users(self) -> set[int]:
        """The instructions in the slice that depend on the answer."""
        users: set[int] = set()
        registers = list(self.op.results)
        while registers:
            for at in set(self.lowering.readers.get(registers.pop(), ())) - users:
                users.add(at)
                registers += self.lowering.program.body[at].results
        return users

    def _plan(self, lanes: Lanes, *values: Value) -> Waits:
        machine, op = self.machine, self.op
        plan: Waits = []
        for some, channel, (parity,) in channels(self.lowering, op, lanes, *values):
            if channel.owner != lanes.cta:
                machine.fail("mbarrier-misuse", "a thread can wait only on its own CTA's mbarrier", op, some)
            fields = channel, op.order.acquires, self.phases.use(op, some, channel)
            events = tuple(
                (machine.event(Observe, op, some, *fields, later, op.scope is ops.Scope.CTA),)
                for later in (False, True)
            )
            plan.append((some, channel, parity, events))
        return plan
