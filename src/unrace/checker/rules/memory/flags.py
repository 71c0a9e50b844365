"""Memory through which threads signal: atomics, and release and acquire accesses."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from unrace.checker.bounds.tickets import take_tickets
from unrace.checker.cells import Cells
from unrace.checker.outcomes import Undecided
from unrace.checker.rules.functions import integer_function
from unrace.checker.rules.memory.addressing import by_space, is_polled
from unrace.checker.rules.memory.global_memory import NOBODY, GlobalMemory
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import LANES, Group, Segment
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import MASK64, UNDEFINED, Sameness, Source, Unknown, Value, Varying, where
from unrace.ir import ops
from unrace.ir.integers import mask_of
from unrace.ir.ops import Op, Scope
from unrace.ordering.events import Channel, Event, Observe, Publishes, Signal

_MAX_FLAGS_AT_ONCE = 32
_PATIENCE = 256
Update = Callable[..., Any]


class Flags:
    """`read_in` holds the state spaces from which the slice reads a flag."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.shared, self.globals = machine.unit(SharedMemory), machine.unit(GlobalMemory)
        self.scheduler = machine.unit(Scheduler)
        self.scheduler.last_resorts.append(self._poll_again)
        fences = machine.kernel.program.find(ops.MemoryFence)
        self._has_wide_fence = any(fence.scope >= Scope.GPU for _, fence in fences)
        self.read_in: set[str] = set()
        self.valued: set[Op] = set()

    def reset(self) -> None:
        self.pollers: list[Group] = []
        self._last_poll: dict[tuple[Op, Lanes], tuple[Any, int]] = {}
        self._patient: list[Group] = []
        self._counters: dict[int, Value] = {}

    def places(
        self, op: ops.MemoryOp, space: str, lanes: Lanes, address: Value
    ) -> Iterator[tuple[Lanes, Cells, int, Channel]]:
        """For each address in use: its threads, memory, offset and channel."""
        offset = op.address.offset
        for some, (place,) in self.machine.spread(lanes, op, "the address of a flag", address):
            if space == "shared":
                owner, place = self.shared.locate(some, place + offset, peers=op.reaches_peers)
                yield some, self.shared.cells[owner], place, Channel("flag", owner, place)
            else:
                place = place + offset & MASK64
                owner = lanes.cta if op.scope is Scope.CTA else NOBODY
                yield some, self.globals.cells, place, Channel("flag", owner, place)

    def signals(self, op: ops.MemoryOp, space: str, lanes: Lanes, address: Value) -> list[Event]:
        """The release that a strong write is, or that a fence before it makes it."""
        releases, fenced = op.order.releases, self._has_wide_fence
        wanted = space in self.read_in or (space == "global" and (releases or fenced))
        if not wanted or isinstance(address, Unknown) or lanes.maybe:
            return []
        places = list(self.places(op, space, lanes, address))
        publishes, replaces = (
            Publishes.EVERYTHING if releases else Publishes.FENCED,
            isinstance(op, ops.Store),
        )
        return [
            self.machine.event(
                Signal,
                op,
                some,
                channel,
                publishes,
                replaces=replaces,
                reach=int(channel.owner != lanes.cta),
            )
            for some, _, _, channel in (places if len(places) <= _MAX_FLAGS_AT_ONCE else ())
        ]

    def update(self, op: ops.MemoryOp, space: str, lanes: Lanes, address: Value, *operands: Value) -> Value:
        """Loads a flag, or applies an atomic a thread at a time. Gives what each thread read."""
        pool, size = self.machine.pool, op.element_bytes
        change = atomic_update(op)
        if isinstance(address, Unknown):
            return Unknown(address.sources, Sameness.NONE)
        result: Value = UNDEFINED
        for some, cells, place, _ in self.places(op, space, lanes, address):
            version = cells.version
            old = cells.read(place, size)
            is_doubtful = lanes.maybe or isinstance(old, Unknown)
            if (
                is_doubtful
                and old is not None
                and (taken := take_tickets(self.machine, op, some, old, *operands))
            ):
                result = pool.choose(some.predicate, taken[0], result)
                cells.write(place, size, taken[1])
                continue
            for each in some.units(1) if change else [some]:
                old = self._read(op, space, each, address, cells, place, size)
                result = pool.choose(each.predicate, old, result)
                if change:
                    new = pool.apply(change, old, *(self.shared.of_thread(v, each.first) for v in operands))
                    cells.write(place, size, UNDEFINED if lanes.maybe else new)
            if cells.version != version:
                self.changed()
        return result

    def changed(self) -> None:
        self.scheduler.changes += 1
        self.scheduler.wake(self.pollers)

    def count_across_grid(self, op: ops.MemoryOp, lanes: Lanes, address: Value, *operands: Value) -> Value:
        """A global counter, as if every cluster took its turn in order. Other atomics give unknown values."""
        machine, pool = self.machine, self.machine.pool
        update = op.update if isinstance(op, ops.Atomic) else ""
        step = 1 if update == "inc" else self.shared.of_thread(operands[0], lanes.first)
        place = self.shared.of_thread(address, lanes.first)
        counts = update in ("add", "inc") and atomic_update(op)
        if (
            not counts
            or lanes.count > 1
            or lanes.maybe
            or not isinstance(step, int)
            or isinstance(place, Unknown)
        ):
            return Source("an atomic's result", op).unknown(
                Sameness.CTA if lanes.count == 1 else Sameness.NONE
            )
        offset, size = op.address.offset, op.element_bytes
        clusters = machine.group.clusters
        turns, sharers = (
            clusters,
            np.full(len(clusters), machine.resident_clusters or machine.kernel.clusters),
        )
        if isinstance(place, Varying):
            _, which, counted = np.unique(place.array[:, 0], return_inverse=True, return_counts=True)
            order = np.argsort(which, kind="stable")
            turns, sharers = np.empty_like(order), counted[which]
            turns[order] = np.arange(len(order)) - (np.cumsum(counted) - counted)[which[order]]
        example = machine.group.example(place)
        assert isinstance(example, int)
        start = self._counters.get(example + offset)
        if start is None:
            start = self.globals.contents(op, lanes, place, offset, size)
            start = 0 if isinstance(start, Unknown) else start
        machine.assume(
            "a global counter starts at zero unless its contents are given, and serves the CTAs in turn"
        )

        def advanced(value: Any, times: Any) -> Any:
            return value + times * step & mask_of(8 * size)

        self._counters[example + offset] = pool.apply(advanced, start, pool.of(sharers[:, None]))
        return pool.apply(advanced, start, pool.of(turns[:, None]))

    def has_stalled(self, op: ops.MemoryOp, lanes: Lanes, seen: Any) -> int:
        """How many times in a row these threads have read the same, with nothing written between."""
        state = seen, self.scheduler.changes
        last, repeats = self._last_poll.get((op, lanes), (None, 0))
        repeats = repeats + 1 if last == state else 0
        self._last_poll[op, lanes] = state, repeats
        return repeats

    def wait(self, group: Group, resume: Segment, op: ops.MemoryOp, space: str, *, patiently: bool) -> None:
        """A `patiently` waiting group may not be spinning at all, so it goes on when nothing else can."""
        obstacle = Obstacle(
            f"a flag in {space} memory", "nothing ever changes it", rank=1 if space == "shared" else -1
        )
        self.scheduler.block(group, resume, op, lambda: obstacle)
        self.pollers.append(group)
        if patiently:
            self._patient.append(group)

    def _poll_again(self) -> bool:
        groups = [group for group in self._patient if group in self.pollers]
        self._patient = []
        self.pollers = [group for group in self.pollers if group not in groups]
        found = bool(groups)
        self.scheduler.wake(groups)
        return found

    def _read(
        self,
        op: ops.MemoryOp,
        space: str,
        lanes: Lanes,
        address: Value,
        cells: Cells,
        place: int,
        size: int,
    ) -> Value:
        offset = op.address.offset
        if space == "shared":
            return self.shared.load(op, lanes, address, offset, size, peers=op.reaches_peers)
        value = self.globals.contents(op, lanes, place, 0, size)
        if isinstance(value, Unknown) and cells.read(place, size) is None:
            self.machine.assume("a flag in global memory starts at zero unless its contents are given")
            return 0
        return value


def atomic_update(op: ops.MemoryOp) -> Update | None:
    """The new value from the old one and the operands. None for a load, and for floats."""
    name = op.update if isinstance(op, ops.Atomic) else "exch"
    if isinstance(op, ops.Load) or "f" in op.type or op.elements > 1:
        return None
    mask = mask_of(8 * op.element_bytes)
    special: dict[str, Update] = {
        "exch": lambda old, new: new & mask,
        "cas": lambda old, expected, new: where(old == expected & mask, new & mask, old),
        "inc": lambda old, limit: where(old >= limit & mask, 0, old + 1),
        "dec": lambda old, limit: where((old == 0) | (old > limit & mask), limit & mask, old - 1),
    }
    return special.get(name) or integer_function(ops.Operation(name, (op.type,)))


def operands_of_update(op: ops.MemoryOp) -> ops.Operands:
    return op.values if isinstance(op, ops.Atomic | ops.Store) else ()


def lower_flag_read(lowering: Lowering, op: ops.Load | ops.Atomic, spaces: set[str]) -> None:
    """A strong load or an atomic whose result the run depends on. `spaces` are those that are simulated."""
    machine, position = lowering.machine, lowering.position
    flags = machine.unit(Flags)
    flags.read_in |= spaces
    flags.valued.add(op)
    acquires = op.order.acquires
    active, target = lowering.active(Effect.LOCAL), lowering.slot(str(op.destinations[0]))
    operands = [lowering.read(operand) for operand in (op.address, *operands_of_update(op))]
    reads = (LANES, lowering.guard(), *operands, target)
    spins = machine.memo(lambda _: is_polled(lowering, position))
    machine.assume("atomics and flags are checked in one of the orders in which they can happen")

    def finish(group: Group, segment: Segment) -> Segment | None:
        lanes, guard, address, *values, _ = (group.registers[slot] for slot in reads)
        running = active[lanes, guard]
        polled = ""
        for space, some in by_space(machine, op, running, address) if running else ():
            if space in spaces and not isinstance(address, Unknown):
                value, polled = flags.update(op, space, some, address, *values), space
                if not some.maybe and not isinstance(value, Unknown):
                    channels = flags.places(op, space, some, address)
                    machine.emit(machine.event(Observe, op, who, at, acquires) for who, _, _, at in channels)
            elif values and space == "global":
                value = flags.count_across_grid(op, some, address, *values)
            else:
                value = Source("a flag in memory", op).unknown(Sameness.NONE)
            lowering.assign(group.registers, target, some, value)
        if not polled or running.maybe:
            return segment.next
        repeats = flags.has_stalled(op, running, (address, group.registers[target]))
        group.earlier = None  # it is not endless: another thread may yet set the flag
        if repeats > _PATIENCE:
            raise Undecided(op, "a loop keeps reading a flag that nothing changes")
        if repeats < 2:
            return segment.next
        flags.wait(group, segment.next, op, polled, patiently=not spins[0] or repeats < 16)
        return None

    lowering.stop(finish, reads, Effect.LOCAL)
