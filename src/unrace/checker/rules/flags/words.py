"""The words that flags live in: what a strong operation reads there, what it leaves, and what it orders.

Rule: an atomic is one indivisible read and write (PTX ISA 9.7.13.5). The lanes of one instruction go one
after another. A compare-and-swap that fails writes nothing, and so releases nothing.

Every read gets the latest write. `ordering.stale_flags` finds the loads that could get an older one.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unrace.checker.bounds.tickets import take_tickets
from unrace.checker.cells import Cells
from unrace.checker.plans import Policy
from unrace.checker.rules.flags.turns import Turns
from unrace.checker.rules.functions import integer_function
from unrace.checker.rules.memory.addressing import reach_of
from unrace.checker.rules.memory.global_memory import NOBODY, GlobalMemory
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Scheduler
from unrace.checker.values import MASK64, UNDEFINED, Known, Sameness, Source, Value, Varying, where
from unrace.ir import ops
from unrace.ir.integers import extend, mask_of
from unrace.ordering.events import Access, Channel, Event, FlagRead, FlagWrite

Update = Callable[..., Any]
_STEPS_FOR_A_LANE = 20
_MAX_PLAIN_THREADS = 128  # A wider store is taken for a tile of data.


class Word(NamedTuple):
    """One address in use, and the threads that use it."""

    lanes: Lanes
    cells: Cells
    channel: Channel


def atomic_update(op: ops.MemoryOp) -> Update | None:
    """The new value from the old one and the operands. None for a load, and for sums of floats or vectors."""
    if not isinstance(op, ops.Atomic):
        return None
    mask = mask_of(8 * op.element_bytes)
    special: dict[str, Update] = {
        "exch": lambda old, new: new & mask,
        "cas": lambda old, expected, new: where(old == expected & mask, new & mask, old),
        "inc": lambda old, limit: where(old >= limit & mask, 0, old + 1),
        "dec": lambda old, limit: where((old == 0) | (old > limit & mask), limit & mask, old - 1),
    }
    if op.is_float or op.elements > 1:
        return None
    return special.get(op.update) or integer_function(ops.Operation(op.update, (op.type,), arity=2))


class Words:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.pool, self.turns = machine, machine.pool, machine.unit(Turns)
        self.shared, self.globals = machine.unit(SharedMemory), machine.unit(GlobalMemory)
        self.has_fences = ops.MemoryFence in machine.kernel.program.by_type

    def reset(self) -> None:
        pass

    def of_first_row(
        self, lanes: Lanes, address: Known, values: Sequence[Value]
    ) -> tuple[Known, list[Value]]:
        """Sets of clusters that run as one have their own global flags, which hold the same values."""
        return self.machine.group.shifted(address, lanes), [self._agreed(each, lanes) for each in values]

    def _agreed(self, value: Value, lanes: Lanes) -> Value:
        is_by_row = isinstance(value, Varying) and value.by_cluster
        agreed: Value = self.machine.agree[value, lanes] if is_by_row else value
        return agreed

    def of(self, op: ops.MemoryOp, space: str, lanes: Lanes, address: Known) -> Iterator[Word]:
        for some, (place,) in self.machine.spread(lanes, op, "", address):
            if space == "shared":
                owner, place = self.shared.locate(some, place + op.address.offset, peers=op.reaches_peers)
                yield Word(some, self.shared.cells[owner], Channel("flag", owner, place))
            else:
                yield Word(
                    some, self.globals.cells, Channel("flag", NOBODY, place + op.address.offset & MASK64)
                )

    def load(self, op: ops.Load, word: Word, address: Known, observes: bool) -> list[Value]:
        values = [self._read(op, word, address, index) for index in range(op.elements)]
        self._emit(word, self._reading(op, word, word.lanes, observes))
        if op.type[0] != "s":
            return values
        return [
            self.pool.select_bits(lambda bits: extend(bits, 8 * op.element_bytes, True), each)
            for each in values
        ]

    def store(self, op: ops.Store, word: Word, values: list[Value], accesses: tuple[Access, ...]) -> None:
        """Of several lanes' stores to one word, a reader may have seen any one alone."""
        last = self._in_order(word.lanes)[-1]
        self._set(op, word._replace(lanes=last), values)
        self._emit(word, self._writing(op, word, last, accesses))

    def store_plainly(self, op: ops.Store, accesses: tuple[Event, ...], *values: Value) -> None:
        for access in accesses:
            if not isinstance(access, Access) or access.owner != NOBODY or access.maybe:
                continue
            pieces = zip(access.pattern.starts.tolist(), access.pattern.threads.tolist(), strict=True)
            for start, thread in pieces if len(access.pattern.starts) <= _MAX_PLAIN_THREADS else ():
                lanes = self.machine.lanes.get(access.cta, 1 << thread)
                word = Word(lanes, self.globals.cells, Channel("flag", NOBODY, access.base + start))
                self._set(op, word, [self._agreed(each, lanes) for each in values])

    def _set(self, op: ops.Store, word: Word, values: Sequence[Value]) -> None:
        for index, value in enumerate(values):
            own = self.shared.of_thread(value, word.lanes.first)
            self._write(
                op, word, index, self.pool.select_bits(lambda bits: bits & mask_of(8 * op.element_bytes), own)
            )

    def update(
        self,
        op: ops.Atomic,
        word: Word,
        address: Known,
        operands: list[Value],
        accesses: tuple[Access, ...],
        observes: bool,
    ) -> Value:
        """Gives what each thread read."""
        change, lanes = atomic_update(op), word.lanes
        old = self._read(op, word, address, 0)
        if change is None or lanes.maybe or not isinstance(old, int):
            tickets = take_tickets(self.machine, op, lanes, old, *operands)
            if tickets or change is None or lanes.maybe:
                unknown = Source("an atomic's result", op).unknown(Sameness.NONE)
                result, new = tickets or (unknown, unknown)
                for index in range(op.elements):
                    self._write(op, word, index, new)
                self._emit(word, self._writing(op, word, lanes, accesses))
                return result
        # With nothing to order, it does not matter which lane sees which.
        by_lane = observes and (self.has_fences or op.order is not ops.Order.RELAXED or lanes.count == 1)
        results: dict[Lanes, Value] = {}
        events = (
            []
            if by_lane
            else [self._writing(op, word, lanes, accesses), self._reading(op, word, lanes, observes)]
        )
        for thread in self._in_order(lanes):
            own = [self.shared.of_thread(value, thread.first) for value in operands]
            results[thread], old = old, self._changed(op, change, old, own)
            if by_lane:
                failed = (
                    op.update == "cas"
                    and isinstance(own[0], int)
                    and results[thread] != own[0] & mask_of(8 * op.element_bytes)
                )
                events.append(self._reading(op, word, thread, observes))
                events += [] if failed else [self._writing(op, word, thread, accesses)]
        self.machine.unit(Scheduler).budget -= _STEPS_FOR_A_LANE * lanes.count
        self._write(op, word, 0, old)
        self._emit(word, *events)
        return self.gathered(results)

    def _changed(self, op: ops.Atomic, change: Update, old: Value, operands: list[Value]) -> Value:
        if op.update in ("add", "or") and operands == [0]:
            return old  # It only reads.
        if op.update == "exch":
            return self.pool.select_bits(change, 0, *operands)
        return self.pool.apply(change, old, *operands)

    def gathered(self, results: dict[Lanes, Value]) -> Value:
        """One value from each set of threads' own."""
        if len(results) == 1:
            return next(iter(results.values()))
        if all(isinstance(value, int) for value in results.values()):
            row = np.zeros((1, self.machine.kernel.threads), np.uint64)
            for lanes, value in results.items():
                row[0, lanes.threads] = value if isinstance(value, int) else 0
            return self.pool.of(row)
        merged: Value = UNDEFINED
        for lanes, value in results.items():
            merged = self.pool.choose(lanes.predicate, value, merged)
        return merged

    def _in_order(self, lanes: Lanes) -> list[Lanes]:
        return lanes.units(1)[:: -1 if self.machine.plan.policy is Policy.LAST_TO_FIRST else 1]

    def _read(self, op: ops.MemoryOp, word: Word, address: Known, index: int) -> Value:
        size, step = op.element_bytes, index * op.element_bytes
        if word.channel.owner == NOBODY:
            return self.globals.flag(op, word.lanes, word.channel.address + step, size)
        return self.shared.load(
            op, word.lanes, address, op.address.offset + step, size, peers=op.reaches_peers
        )

    def _write(self, op: ops.MemoryOp, word: Word, index: int, value: Value) -> None:
        if word.lanes.maybe and isinstance(op, ops.Store):
            value = Source("a flag that unknown data may have set", op).unknown(Sameness.CTA)
        version, place = word.cells.version, word.channel.address + index * op.element_bytes
        is_first = word.channel.owner == NOBODY and word.cells.read(place, op.element_bytes) is None
        was = self.globals.flag(op, word.lanes, place, op.element_bytes, assumes=False) if is_first else None
        word.cells.write(place, op.element_bytes, value)
        if word.cells.version != version and was != value:
            for name in names_of(word.channel.owner, place, op.element_bytes):
                self.turns.changed(name)

    def _reading(self, op: ops.MemoryOp, word: Word, lanes: Lanes, observes: bool) -> Event:
        return self.machine.event(
            FlagRead,
            op,
            lanes,
            word.channel,
            reach_of(op.scope),
            op.order.acquires,
            observes,
            isinstance(op, ops.Atomic),
        )

    def _writing(self, op: ops.MemoryOp, word: Word, lanes: Lanes, accesses: tuple[Access, ...]) -> Event:
        fields = word.channel, reach_of(op.scope), op.order.releases, isinstance(op, ops.Store), accesses
        return self.machine.event(FlagWrite, op, lanes, *fields)

    def _emit(self, word: Word, *events: Event) -> None:
        if not word.lanes.maybe:
            self.machine.emit(events)


def names_of(owner: int, address: int, size: int) -> list[tuple[int, int]]:
    """Changes are counted for each four bytes, so that operations of different sizes meet."""
    return [(owner, at) for at in range(address & ~3, address + size, 4)]
