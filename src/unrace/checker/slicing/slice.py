"""Finds the slice of a kernel and strings it into segments."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

from unrace.checker.outcomes import Undecided
from unrace.checker.rules import table
from unrace.checker.rules.barriers.rising_loads import lower_rising_loads
from unrace.checker.rules.convergence.undefined_lanes import follow_undefined_lanes
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.rules.memory.stores import follow_stores
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.segments import LANES, Finish, Group, Segment
from unrace.checker.slicing import loops
from unrace.checker.slicing.branches import LOOPS_END, Branch
from unrace.checker.slicing.lowering import Item, Lowering
from unrace.checker.values import Action
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.model.errors import InputError
from unrace.ordering.events import Meet


class Slice:
    def __init__(self, machine: Machine) -> None:
        self.lowering = lowering = Lowering(machine)
        self.flow = flow = lowering.flow
        self.entries: dict[int, Segment] = {}
        self.branches: dict[int, Branch] = {}
        self._blocks: set[int] = set()
        self._results: set[int] = set()
        self._loop_exits = set(loops.loop_exits(flow))
        self._counted = {
            block: loop for block in self._loop_exits if (loop := loops.counted_loop(flow, block))
        }
        lowering.counted_exits.update(self._counted)
        for position, rule in table.effects(lowering):
            if flow.block_of[position] not in flow.trapping:
                self._lower(rule, position, result=False)
        if any(call.target == "indirect" for _, call in lowering.program.find(ops.Call)):
            machine.assume("a function pointer names a function of this module")
        self._guarded(partial(follow_undefined_lanes, lowering))
        self._guarded(partial(lower_rising_loads, lowering))
        if machine.kernel.watcher:
            machine.kernel.watcher(lowering)
        self.latches = [
            block for block, after in enumerate(flow.successors) if min(after, default=block + 1) <= block
        ]
        lowering.wanted_blocks += flow.endless
        self._close()
        self._add_other_loops()
        lowering.scheduler.cannot_be_freed = self._cannot_be_freed
        self.first = self._assemble()

    def _lower(self, rule: Callable[[Lowering, Op], None], position: int, *, result: bool) -> None:
        self._guarded(partial(rule, self.lowering, self.lowering.at(position, result=result)))

    def _guarded(self, lower: Callable[[], None]) -> None:
        """Rules take the form of their instruction for granted, so a failure in one means bad PTX."""
        try:
            lower()
        except (AssertionError, AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
            op = self.lowering.instruction
            place = f"{self.lowering.program.source_name}:{op.ptx_line}"
            raise InputError(f"{place}: {op.opcode} has malformed modifiers or operands") from error

    def _close(self) -> None:
        lowering, flow = self.lowering, self.flow
        while lowering.wanted_registers or lowering.wanted_blocks or lowering.wanted_spaces or lowering.later:
            while lowering.wanted_registers:
                for position in lowering.program.writers.get(lowering.wanted_registers.pop(), ()):
                    if position not in self._results and position not in lowering.self_defining:
                        self._results.add(position)
                        self._lower(table.lower_result, position, result=True)
            blocks = set(lowering.wanted_blocks) - self._blocks
            lowering.wanted_blocks.clear()
            self._blocks |= blocks
            for block in sorted({branch for new in blocks for branch in flow.controllers[new]}):
                lowering.wanted_blocks.append(block)
                if block not in self.branches and len(flow.successors[block]) > 1:
                    self._lower(
                        lambda *_, b=block: self._add_branch(b), flow.starts[block + 1] - 1, result=False
                    )
            if lowering.wanted_spaces and not lowering.wanted_registers:
                self._guarded(partial(follow_stores, lowering, lowering.wanted_spaces.pop()))
            while lowering.later:
                self._guarded(lowering.later.pop())

    def _add_branch(self, block: int) -> None:
        if loop := self._counted.get(block):
            self.branches[block] = loops.CountedBranch(self.lowering, block, self.entries, loop)
        else:
            self.branches[block] = Branch(self.lowering, block, self.entries)

    def _add_other_loops(self) -> None:
        """Those that decide no effect must end too."""
        for block in sorted(self._loop_exits - self.branches.keys()):
            if (loop := self._counted.get(block)) and loop.always_ends:
                continue
            if loops.depends_on_data(self.flow, block):
                self.lowering.machine.assume(LOOPS_END)
            else:
                self.lowering.wanted_blocks.append(block)
        self._close()

    def _cannot_be_freed(self, head: Segment) -> bool:
        """Whether the loop that starts here reads nothing that another thread could change."""
        flow, body = self.flow, self.lowering.program.body
        block = next(block for block, segment in self.entries.items() if segment is head)
        after = flow.reach([block], lambda _: True)
        loop = {each for each in after if block in flow.reach([each], lambda _: True)}
        inside = (body[at] for at in self._results | self.lowering.self_defining if flow.block_of[at] in loop)
        return all(
            isinstance(op, ops.Compute | ops.Move | ops.Exchange)
            or (isinstance(op, ops.Load) and op.space is ops.StateSpace.PARAM)
            for op in inside
        )

    def _only_exits(self, block: int) -> bool:
        flow, seen = self.flow, set()
        while block not in seen and len(flow.positions(block)) == len(flow.successors[block]) == 1:
            if not isinstance(flow.last(block), ops.Branch | ops.Exit):
                return False
            seen.add(block)
            block = flow.successors[block][0]
        return block == flow.exit

    def _assemble(self) -> Segment:
        flow, entries, scheduler = self.flow, self.entries, self.lowering.scheduler
        entries[flow.exit] = Segment(finish=scheduler.exit, only_exits=True)
        if 0 in flow.trapping:
            return Segment(
                finish=_undecided(self.lowering.program.body[0], "the kernel does nothing but trap")
            )
        following: dict[int, list[int]] = {}
        stack = [0]
        while stack:
            block = stack.pop()
            if block not in entries:
                entries[block] = Segment(self.lowering.program.body[flow.starts[block]])
                entries[block].only_exits = self._only_exits(block)
                skipped = len(flow.successors[block]) > 1 and block not in self.branches
                following[block] = [flow.joins[block]] if skipped else flow.successors[block]
                stack += [*following[block], *([flow.joins[block]] if block in self.branches else [])]
        meetings = table.meetings(self.lowering)
        for block in sorted(following):
            last = _BlockBuilder(self.lowering, entries[block], meetings).build(flow.positions(block))
            last.successors = [entries[successor] for successor in following[block]]
            last.next = last.successors[0]
            if block in self.branches:
                last.finish = self.branches[block].finish
                last.finish_reads = sum(1 << slot for slot in set(self.branches[block].reads))
                last.reads |= last.finish_reads & ~last.writes
            for successor in following[block]:
                entries[successor].starts_iteration |= successor <= block
        scheduler.segments.append(entries[flow.exit])
        return entries[0]


class _BlockBuilder:
    """Also places the events by which a warp's threads meet: once for a run of instructions, not for each."""

    def __init__(self, lowering: Lowering, segment: Segment, meetings: dict[int, table.Meeting]) -> None:
        self.lowering, self.machine, self.segment = lowering, lowering.machine, segment
        self.meetings = meetings
        self.event_slots: list[int] = []
        self.together = 0  # how many threads are known to be here together
        self.met = table.Meeting.NONE  # since the last event
        self.pending_meeting: Op | None = None  # a warp-wide access that no meeting has followed yet
        lowering.scheduler.segments.append(segment)

    def build(self, positions: range) -> Segment:
        body, items = self.lowering.program.body, self.lowering.items
        for position in positions:
            op = body[position]
            if position in items:
                for item in (*items[position][0], *items[position][1]):
                    self._place(item, op)
            if meeting := self.meetings.get(position):
                self._meet(op, meeting)
        self._flush_meeting()
        self._end_segment()
        return self.segment

    def _place(self, item: Item, op: Op) -> None:
        if item.collective > self.together:
            self._stop(Item((LANES,), finish=self._gather(item.collective)), op)
            self.together = item.collective
        if item.meets:
            self.pending_meeting = None
        elif item.emits and item.collective and not self.pending_meeting:
            self._meet(op, table.Meeting.ORDERS)
        elif (item.emits and not item.collective) or item.finish:
            self._flush_meeting()
        if item.finish:
            self._stop(item, op)
            self.together = 0
        else:
            self._step(item)
        if item.emits or item.finish:
            self.met = table.Meeting.ORDERS if item.meets else table.Meeting.NONE
            self.pending_meeting = op if item.collective and item.emits else None
        memory = self.machine.unit(SharedMemory)
        if item.overwrites and memory.is_read and op not in memory.followed_stores:
            slot = item.destination
            self._step(Item((slot,), self.lowering.temporary(), Action(memory.overwrite), itemgetter(slot)))

    def _flush_meeting(self) -> None:
        if self.pending_meeting:
            self._meet(self.pending_meeting, table.Meeting.ORDERS)

    def _meet(self, op: Op, meeting: table.Meeting) -> None:
        if self.pending_meeting:
            meeting = table.Meeting.ORDERS
        elif meeting <= self.met or op.guard:
            return
        machine, orders = self.machine, meeting == table.Meeting.ORDERS
        shares = meeting == table.Meeting.SHARES_ACQUIRED

        def events(lanes: Lanes) -> tuple[Meet]:
            return (machine.event(Meet, op, lanes, orders, shares_acquired=shares),)

        self._step(
            Item((LANES,), self.lowering.temporary(()), machine.memo(events), itemgetter(LANES), emits=True)
        )
        self.met, self.pending_meeting = meeting, None

    def _gather(self, width: int) -> Finish:
        gather = self.lowering.scheduler.gather

        def finish(group: Group, segment: Segment) -> Segment | None:
            return segment.next if group.registers[LANES].fills[width] else gather(group, segment, width)

        return finish

    def _step(self, item: Item) -> None:
        segment = self.segment
        assert item.key
        segment.steps.append((item.destination, item.table, item.key))
        segment.step_reads.append(item.reads)
        segment.cost += 1 if isinstance(item.table, dict) else 8
        self._note_reads(item)
        segment.writes |= 1 << item.destination
        segment.effects |= (item.emits or not isinstance(item.table, dict)) << item.destination
        if item.emits:
            self.event_slots.append(item.destination)

    def _stop(self, item: Item, op: Op) -> None:
        segment, after = self.segment, Segment(op)
        self._note_reads(item)
        self._end_segment()
        again = Segment(op, finish=item.finish, reads=sum(1 << slot for slot in set(item.reads)))
        for each in (segment, again):
            each.finish, each.next, each.again, each.successors = item.finish, after, again, [after]
            each.finish_reads = again.reads
            each.cost += 8
        self.segment = after
        self.lowering.scheduler.segments += [again, after]

    def _note_reads(self, item: Item) -> None:
        for slot in item.reads:
            if not self.segment.writes >> slot & 1:
                self.segment.reads |= 1 << slot

    def _end_segment(self) -> None:
        if len(self.event_slots) == 1:
            self.segment.collect = itemgetter(slice(self.event_slots[0], self.event_slots[0] + 1))
        elif self.event_slots:
            self.segment.collect = itemgetter(*self.event_slots)
        self.event_slots = []


def _undecided(op: Op, reason: str) -> Finish:
    def finish(*_: object) -> None:
        raise Undecided(op, reason)

    return finish
