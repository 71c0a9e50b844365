"""Strong loads, stores and atomics on memory from which the run reads a flag.

Once the slice needs the value of one strong read, every strong operation that can touch the same memory is
carried out, each in its turn. Global flags are carried out only where all clusters run side by side.

Rule: a wait that nothing can satisfy is a hang. A flag in a buffer of unknown contents that this kernel never
writes is someone else's to set, so a wait on it is undecided.
"""

from functools import cached_property, partial

from unrace.checker.rules.flags.counters import Counters
from unrace.checker.rules.flags.turns import Turns
from unrace.checker.rules.flags.words import Word, Words, atomic_update, names_of
from unrace.checker.rules.memory.addressing import by_space, is_polled, may_use
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.rules.registers import is_cheap
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Obstacle
from unrace.checker.simt.segments import LANES, Group, Segment
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import UNDEFINED, Action, Source, Unknown, Value
from unrace.ir import ops
from unrace.model.threads import WARP, rounded_out
from unrace.ordering.events import Access, Space

Strong = ops.Load | ops.Store | ops.Atomic
# Up to this many threads of different warps take their turns apart.
_MAX_THREADS_APART = 4
_STEPS_FOR_A_WORD = 120


class Flags:
    """`valued` holds the strong reads whose results the slice needs."""

    def __init__(self, machine: Machine) -> None:
        self.valued: set[ops.Op] = set()
        self.carried_out: set[ops.Op] = set()
        self.in_shared = False
        self.buffers: set[object] = set()

    def reset(self) -> None:
        pass


def is_flag_read(lowering: Lowering, op: ops.Load) -> bool:
    """For a load whose value is needed. A volatile table that nothing updates atomically is only data."""
    if op.order is ops.Order.WEAK or op.space in ("param", "const", "local"):
        return False
    flow, writers = lowering.flow, lowering.program.find(ops.MemoryOp)
    if flow.on_cycle(flow.block_of[lowering.position]) or op.order is not ops.Order.VOLATILE:
        return True
    if may_use(lowering, op, "global") and lowering.kernel.may_be_written(op.address):
        return True
    is_strong = (each for _, each in writers if each.order not in (ops.Order.WEAK, ops.Order.VOLATILE))
    return may_use(lowering, op, "shared") and any(may_use(lowering, each, "shared") for each in is_strong)


def lower_flag_read(lowering: Lowering, op: ops.Load | ops.Atomic) -> None:
    flags, kernel = lowering.machine.unit(Flags), lowering.kernel
    flags.valued.add(op)
    if may_use(lowering, op, "shared"):
        flags.in_shared = True
        lowering.wants_values_of("shared")
    if may_use(lowering, op, "global"):
        flags.buffers |= kernel.buffers(op.address) if lowering.machine.focus.runs_flags else set()
    _lower(lowering, op)
    lowering.later.append(partial(_lower_partners, lowering))


def lower_flag_update(lowering: Lowering, op: ops.Atomic) -> None:
    """An atomic on shared memory, whose sum a plain load needs."""
    lowering.machine.unit(Flags).in_shared = True
    lowering.at(lowering.position, result=True)
    _lower(lowering, op)


def _lower_partners(lowering: Lowering) -> None:
    flags, flow = lowering.machine.unit(Flags), lowering.flow
    for position, op in lowering.program.find(ops.MemoryOp):
        if flow.block_of[position] in flow.trapping or op.space in ("param", "const", "local"):
            continue
        in_shared = flags.in_shared and may_use(lowering, op, "shared")
        in_global = may_use(lowering, op, "global") and flags.buffers & lowering.kernel.buffers(op.address)
        lowering.at(position, result=True)
        if op.order is ops.Order.WEAK:
            if in_global and isinstance(op, ops.Store) and lowering.first_time(("plain store to a flag", op)):
                _follow_plain_store(lowering, op)
        elif (
            isinstance(op, Strong)
            and (in_shared or in_global)
            and (op.order.acquires or not isinstance(op, ops.Load))
        ):
            _lower(lowering, op)


def _follow_plain_store(lowering: Lowering, op: ops.Store) -> None:
    """Such a store sets a flag up, or resets it. One that is not followed leaves its bytes unknown."""
    if all(is_cheap(lowering.program, value) for value in op.values):
        store = Action(partial(lowering.machine.unit(Words).store_plainly, op))
        for slot in lowering.event_slots[op]:
            lowering.compute(store, slot, *map(lowering.read, op.values))


def _lower(lowering: Lowering, op: Strong) -> None:
    if op not in (carried_out := lowering.machine.unit(Flags).carried_out):
        carried_out.add(op)
        _Operation(lowering, op)


class _Operation:
    def __init__(self, lowering: Lowering, op: Strong) -> None:
        self.lowering, self.op, self.position = lowering, op, lowering.position
        self.machine = machine = lowering.machine
        self.flags, self.turns, self.words = machine.unit(Flags), machine.unit(Turns), machine.unit(Words)
        self.shared, self.counters = machine.unit(SharedMemory), machine.unit(Counters)
        self.shared.followed_stores.add(op)
        self.targets = [lowering.slot(name) for name in op.results]
        is_summed = isinstance(op, ops.Atomic) and atomic_update(op) is None
        self.values = (
            [] if isinstance(op, ops.Load) or is_summed else [lowering.read(each) for each in op.values]
        )
        self.address, self.guard = lowering.read(op.address), lowering.guard()
        self.accesses = lowering.event_slots[op]
        self.active = lowering.active(Effect.LOCAL)
        kept = self.targets if op.guard else ()
        reads = (LANES, self.guard, self.address, *self.values, *self.accesses, *kept)
        self.replaced = set(self.targets) - set(reads)
        lowering.stop(self.finish, reads, Effect.LOCAL, goes_on=lambda: self.is_table)

    def finish(self, group: Group, segment: Segment) -> Segment | None:
        registers, op = group.registers, self.op
        running, address = self.active[registers[LANES], registers[self.guard]], registers[self.address]
        if running is None:
            return segment.next
        parts = list(by_space(self.machine, op, running, address))
        is_run = not isinstance(address, Unknown) and any(self._runs_in(space) for space, _ in parts)
        if is_run and not running.maybe and not self.is_table:
            if running.count <= _MAX_THREADS_APART and len(running.units(op.lockstep or WARP)) > 1:
                return self._part_warps(group, segment)
            going = rounded_out(running.mask, op.lockstep) & group.lanes.mask if op.lockstep else running.mask
            if self.machine.plan.overtakes and going != group.lanes.mask:
                sides = [(going, segment.again), (group.lanes.mask ^ going, segment.next)]
                return self.lowering.scheduler.diverge(group, sides, segment.next)
            self.turns.note_bystanders(group, running)
            for slot in self.replaced:
                registers[slot] = UNDEFINED  # so that what the last poll saw does not make this one look new
            if not self.turns.may_go(
                group, segment.again, op, self.polls, partial(self._obstacle, parts[0][0])
            ):
                return None
        for space, some in parts:
            for target, value in zip(self.targets, self._carry_out(group, space, some), strict=False):
                self.lowering.assign(registers, target, some, value)
        return segment.next

    @cached_property
    def polls(self) -> bool:
        return self.op in self.flags.valued and is_polled(self.lowering, self.position)

    @cached_property
    def is_table(self) -> bool:
        """A volatile read of shared memory that races with any unordered write needs no turn."""
        return (
            self.op.space == "shared"
            and not self.polls
            and not any(
                each.order not in (ops.Order.WEAK, ops.Order.VOLATILE)
                or (each in self.flags.valued and is_polled(self.lowering, at))
                for at, each in self.lowering.program.find(ops.MemoryOp)
                if may_use(self.lowering, each, "shared")
            )
        )

    @cached_property
    def may_wait(self) -> bool:
        """Whether it lies in a loop that other CTAs could keep going for ever. Some swap always succeeds."""
        op, flow = self.op, self.lowering.flow
        retries = (
            isinstance(op, ops.Atomic)
            and op.update == "cas"
            and not is_cheap(self.lowering.program, op.values[0])
        )
        return not retries and flow.on_cycle(flow.block_of[self.position])

    def _runs_in(self, space: str) -> bool:
        return self.flags.in_shared if space == "shared" else space == "global" and bool(self.flags.buffers)

    def _part_warps(self, group: Group, segment: Segment) -> Segment:
        scheduler = self.lowering.scheduler
        for warp in group.lanes.units(self.op.lockstep or WARP)[1:]:
            other = scheduler.split(group, warp.mask)
            other.segment = segment.again
            scheduler.ready.append(other)
        return segment.again

    def _carry_out(self, group: Group, space: str, lanes: Lanes) -> list[Value]:
        op, registers, is_valued = self.op, group.registers, self.op in self.flags.valued
        address, operands = registers[self.address], [registers[slot] for slot in self.values]
        wanted = Space.SHARED if space == "shared" else Space.GLOBAL
        events = (event for slot in self.accesses for event in registers[slot])
        accesses = tuple(each for each in events if isinstance(each, Access) and each.kind.space == wanted)
        if space == "global" and not self._runs_in(space):
            return [self._apart(lanes, address, operands) for _ in self.targets if is_valued]
        if isinstance(address, Unknown) or not self._runs_in(space):
            self.shared.overwrite(*accesses)
            sources = address.sources if isinstance(address, Unknown) else frozenset()
            return self._noted(
                space, [Unknown(sources | {Source("a flag in memory", op)}) for _ in self.targets]
            )
        if self.is_table and isinstance(op, ops.Load):
            offsets = range(op.address.offset, op.address.offset + op.size_bytes, op.element_bytes)
            return [
                self.shared.load(op, lanes, address, at, op.element_bytes, peers=op.reaches_peers)
                for at in offsets
            ]
        if is_valued and not self.polls:
            self.machine.run.single_looks.add(op)
        if space == "global":
            address, operands = self.words.of_first_row(lanes, address, operands)
        results: dict[Lanes, list[Value]] = {}
        for word in self.words.of(op, space, lanes, address):
            self._take_note(group, word)
            self.lowering.scheduler.budget -= _STEPS_FOR_A_WORD
            if isinstance(op, ops.Load):
                results[word.lanes] = self.words.load(op, word, address, is_valued)
            elif isinstance(op, ops.Atomic):
                result = self.words.update(op, word, address, operands, accesses, is_valued)
                results[word.lanes] = [result] * op.elements
            else:
                self.words.store(op, word, operands, accesses)
        elements = range(len(self.targets) if is_valued else 0)
        values = [self.words.gathered({at: each[i] for at, each in results.items()}) for i in elements]
        # Data may ride beside a known status. A loop that turns on that data puts these lanes in doubt.
        has_status = any(not isinstance(value, Unknown) or value.bits for value in values)
        return values if has_status and not lanes.maybe else self._noted(space, values)

    def _take_note(self, group: Group, word: Word) -> None:
        for name in (
            () if word.lanes.maybe else names_of(word.channel.owner, word.channel.address, self.op.size_bytes)
        ):
            self.turns.touched(
                group.lanes,
                name,
                writes=not isinstance(self.op, ops.Load),
                stores=isinstance(self.op, ops.Store),
            )

    def _apart(self, lanes: Lanes, address: Value, operands: list[Value]) -> Value:
        value = self.counters.read(self.op, lanes, address, operands, self.polls)
        if isinstance(value, Unknown) and not value.formula and not isinstance(address, Unknown):
            self.machine.run.has_unknown_flags = True
            self.machine.run.may_wait |= self.may_wait
        return value

    def _noted(self, space: str, values: list[Value]) -> list[Value]:
        """A global flag of unknown value may order what follows, or keep it waiting."""
        op, run = self.op, self.machine.run
        if (
            space == "global"
            and op in self.flags.valued
            and isinstance(unknown := next(iter(values), 0), Unknown)
        ):
            if self.polls and self.may_wait:
                self.machine.gap(op, self.machine.explain(unknown, "whether this wait ends"))
            if op.order.acquires or self.words.has_fences:
                run.unfollowed_flag = run.unfollowed_flag or op
        return values

    def _obstacle(self, space: str) -> Obstacle:
        kernel, name = self.lowering.kernel, f"a flag in {space} memory"
        is_ours = (
            space == "shared"
            or kernel.may_be_written(self.op.address)
            or kernel.has_contents(self.op.address)
        )
        if self.polls and is_ours:
            return Obstacle(name, self.machine.not_resident or "nothing ever changes the flag", rank=1)
        reason = (
            "a loop keeps reading a flag that nothing changes"
            if is_ours
            else "a CTA waits on a global flag that no CTA sets"
        )
        return Obstacle(name, reason, rank=-1)
