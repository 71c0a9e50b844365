"""The mbarrier instructions, and st.async."""

from collections.abc import Iterator
from functools import cached_property

from unrace.checker.rules.barriers.phases import Contribution, Delivery, Phases, lower_delivery
from unrace.checker.rules.memory.addressing import is_polled, reaches_peers, shape_of
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.rules.registers import lower_undecided
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Memo, Value
from unrace.hardware.mbarrier import MAX_COUNT, Mbarrier
from unrace.ir.ops import Op
from unrace.ir.pointers import address_of
from unrace.model.threads import warps_of
from unrace.ordering.events import Channel, Done, Event, Kind, Observe, Publishes, Role, Space, Strength

_SETUP = Kind(Space.SHARED, True, role=Role.BARRIER_SETUP)
_WAITS = ("try_wait", "test_wait")
Waits = list[tuple[Lanes, Channel, int, tuple[tuple[Event, ...], ...]]]


def lower_mbarrier(lowering: Lowering, instruction: Op) -> None:
    name = instruction.parts[1]
    if name in ("init", "inval"):
        _lower_setup(lowering, instruction)
    elif name in _WAITS:
        _Wait(lowering, instruction)
    elif name in ("arrive", "arrive_drop", "expect_tx", "complete_tx"):
        _lower_arrival(lowering, instruction)
    elif name != "pending_count":
        lower_undecided(lowering, f"there is no rule for the instruction {instruction.opcode}")


def channels(
    lowering: Lowering, instruction: Op, lanes: Lanes, address: Value, *values: Value, which: int = 0
) -> Iterator[tuple[Lanes, Channel, list[int]]]:
    """The threads, grouped by the barrier that they name and their other operands."""
    phases, offset = lowering.machine.unit(Phases), address_of(instruction, which).offset
    for some, (place, *rest) in lowering.machine.spread(
        lanes, instruction, "an mbarrier's operand", address, *values
    ):
        channel = phases.channel(instruction, some, place + offset, peers=reaches_peers(instruction))
        yield some, channel, [value & 0xFFFFFFFF for value in rest]


def _lower_setup(lowering: Lowering, instruction: Op) -> None:
    machine, initialises = lowering.machine, instruction.parts[1] == "init"
    phases = machine.unit(Phases)
    plans = machine.memo(lambda lanes, *values: list(channels(lowering, instruction, lanes, *values)))

    def run(lanes: Lanes, address: Value, number: Value) -> Iterator[Event]:
        for some, channel, (count,) in plans[lanes, address, number]:
            if not 1 <= count <= MAX_COUNT:
                problem = f"an mbarrier counts 1 to {MAX_COUNT} arrivals, not {count}"
                machine.fail("mbarrier-misuse", problem, instruction, some)
            phases.barriers.pop(channel, None)
            if initialises:
                phases.barriers[channel] = Mbarrier(count, count)
                lowering.scheduler.wake(phases.waiting[channel])
            yield phases.touch(instruction, some, channel, _SETUP)

    count = lowering.read(instruction.operands[1] if initialises else 1)
    lowering.emit(
        run, lowering.read(address_of(instruction)), count, effect=Effect.SYNC, stateful=True, overwrites=True
    )


def _lower_arrival(lowering: Lowering, instruction: Op) -> None:
    machine, parts, name = lowering.machine, instruction.parts, instruction.parts[1]
    phases, arrives = machine.unit(Phases), name.startswith("arrive")
    operands = instruction.operands[instruction.operands.index(address_of(instruction)) :]
    publishes = Publishes.EVERYTHING if arrives and "relaxed" not in parts else Publishes.FENCED

    def contribution(lanes: Lanes, channel: Channel, number: int) -> Contribution:
        if number > MAX_COUNT:
            machine.fail(
                "mbarrier-misuse", f"{number} is more than an mbarrier can count", instruction, lanes
            )
        made = Contribution(instruction, lanes, channel, publishes, drops=name == "arrive_drop")
        made.expects, made.lands = number * ("expect_tx" in parts), number * (name == "complete_tx")
        made.arrivals = 0 if not arrives else 1 if "expect_tx" in parts else number
        return made

    def build(lanes: Lanes, *values: Value) -> Delivery:
        found = channels(lowering, instruction, lanes, *values)
        first, *others = (contribution(some, channel, number) for some, channel, (number,) in found)
        for other in others:
            if warps_of(other.lanes.mask) == warps_of(first.lanes.mask):
                other.twin = phases.use(instruction, first.lanes, first.channel)
        return Delivery((), [first, *others])

    plans, key, reads = lowering.plan(build, lowering.read(operands[0]), lowering.read((*operands, 1)[1]))
    state = lowering.result_slot(instruction.operands[0]) if instruction.results else None

    def finish(group: Group, segment: Segment) -> Segment | None:
        delivery = plans[key(group.registers)]
        for made in delivery.contributions if delivery and state else ():
            if barrier := phases.barriers.get(made.channel):
                if "noComplete" in parts and made.arrivals * made.lanes.count >= barrier.pending:
                    machine.fail(
                        "mbarrier-misuse", "a noComplete arrival completes the phase", instruction, made.lanes
                    )
                assert state
                # The state that a wait takes back stands for the phase; its parity is all that matters.
                lowering.assign(group.registers, state, made.lanes, barrier.phase & 1)
        return phases.deliver(group, segment, delivery)

    lowering.stop(finish, reads)


class _Wait:
    """In a spin loop it blocks. Anywhere else it is a peek, which is always allowed to say no."""

    def __init__(self, lowering: Lowering, instruction: Op) -> None:
        self.lowering, self.instruction, self.position = lowering, instruction, lowering.position
        self.machine, self.phases = lowering.machine, lowering.machine.unit(Phases)
        self.result = lowering.result_slot(instruction.operands[0]) or lowering.temporary()
        self.still_counts_at = Memo(self._still_counts)
        self.plans, self.key, reads = lowering.plan(
            self._plan, *map(lowering.read, instruction.operands[1:3])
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
                self.phases.block(stopped, segment.again, self.instruction, channel)
            else:
                self.lowering.assign(registers, self.result, lanes, 0)
        if self.spins:
            return None if stopped is group else segment.next
        machine.gap(self.instruction, "what the threads do depends on whether a phase has ended yet")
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
                self.machine.gap(
                    self.instruction, "this wait is skipped if another phase, tried earlier, has ended"
                )
            if rest := tried.pop(peek) & ~lanes.mask:
                tried[peek] = rest

    def _still_counts(self, position: int) -> bool:
        """A pipeline's last peek goes unused, and the next tile's first takes its register."""
        body, flow = self.lowering.program.body, self.lowering.flow
        holders = {name for at in (self.position, *self._users) for name in body[at].results}
        return self._is_decided(position) or any(flow.is_live(name, position) for name in holders)

    @cached_property
    def spins(self) -> bool:
        body, home = self.lowering.program.body, self.lowering.flow.block_of[self.position]
        is_stored = any(body[at].parts[0] == "st" for at in self._users)
        return (home in self._decided or is_stored) and is_polled(self.lowering, self.position)

    @cached_property
    def skippable_waits(self) -> list[int]:
        """A peek that says no stands for one that says yes only if these wait for the same phase."""
        return [at for at in self.lowering.effects if self._is_wait(at) and self._is_decided(at)]

    @cached_property
    def decides_work(self) -> bool:
        """Whether the answer decides anything but further waiting."""
        return any(self._is_decided(at) for at in self.lowering.effects if not self._is_wait(at))

    def _is_wait(self, position: int) -> bool:
        return bool(set(_WAITS).intersection(self.lowering.program.body[position].parts))

    def _is_decided(self, position: int) -> bool:
        return position in self._users or self.lowering.flow.block_of[position] in self._decided

    @cached_property
    def _decided(self) -> set[int]:
        """The blocks that run or not by the answer."""
        flow, body = self.lowering.flow, self.lowering.program.body
        branches = (at for at in self._users if body[at].parts[0] in ("bra", "ret", "exit"))
        return {block for at in branches for block in flow.region(flow.block_of[at])}

    @cached_property
    def _users(self) -> set[int]:
        """The instructions in the slice that depend on the answer."""
        users: set[int] = set()
        registers = list(self.instruction.results)
        while registers:
            for at in set(self.lowering.readers.get(registers.pop(), ())) - users:
                users.add(at)
                registers += self.lowering.program.body[at].results
        return users

    def _plan(self, lanes: Lanes, *values: Value) -> Waits:
        machine, instruction = self.machine, self.instruction
        plan: Waits = []
        for some, channel, (parity,) in channels(self.lowering, instruction, lanes, *values):
            if channel.owner != lanes.cta:
                machine.fail(
                    "mbarrier-misuse", "a thread can wait only on its own CTA's mbarrier", instruction, some
                )
            fields = channel, "relaxed" not in instruction.parts, self.phases.use(instruction, some, channel)
            events = tuple(
                (machine.event(Observe, instruction, some, *fields, later),) for later in (False, True)
            )
            plan.append((some, channel, parity, events))
        return plan


def lower_remote_store(lowering: Lowering, instruction: Op) -> None:
    """st.async and red.async: each thread's bytes count on a barrier in the CTA that they go to."""
    shared, size = lowering.machine.unit(SharedMemory), shape_of(instruction.parts).size
    strength = Strength.STRONG if instruction.parts[0] == "red" else Strength.WEAK
    kind, address = Kind(Space.SHARED, True, Done.SIGNAL, strength=strength), address_of(instruction)

    def build(lanes: Lanes, place: Value, barrier: Value) -> Delivery:
        contributions = []
        for some, channel, _ in channels(lowering, instruction, lanes, barrier, which=1):
            stores = tuple(shared.accesses(instruction, some, place, address.offset, size, kind, peers=True))
            contributions.append(
                Contribution(instruction, some, channel, Publishes.CARRIED, lands=size, carried=stores)
            )
        return Delivery(tuple(store for made in contributions for store in made.carried), contributions)

    lower_delivery(lowering, build, lowering.read(address), lowering.read(address_of(instruction, 1)))
