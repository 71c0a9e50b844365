"""Accesses to global memory: as footprints for a class of clusters, or as events for clusters side by side.

A class only logs them while it runs. An address is a base for each cluster, a row for the threads and an
offset, so a loop adds one number to a list. Guards are logged too, and never split the class.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from unrace.checker.arguments import BUFFER_SHIFT
from unrace.checker.bounds.evaluation import span_of
from unrace.checker.bounds.guards import Guards, read_address
from unrace.checker.bounds.spans import Span
from unrace.checker.placements import Placement, Spread, Unplaced
from unrace.checker.rules.memory.addressing import Addressed, by_space, may_use
from unrace.checker.rules.memory.global_memory import NOBODY, GlobalMemory, lower_grid_wait_check
from unrace.checker.rules.memory.scattering import Scatter
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine, in_threads
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Effect, Item, Lowering
from unrace.checker.values import Action, Known, Memo, Unknown, Value
from unrace.checker.varying import ZERO, Part, Tiled, distinct
from unrace.footprints.patterns import Pattern
from unrace.ir.operands import Address
from unrace.ir.ops import Op
from unrace.model.threads import Indices
from unrace.ordering.events import Access, Kind

_WIDEST_SPAN_BYTES = 1 << 26
# Past this many masks, the reads of a buffer that nothing writes are first tried with no mask at all.
_MASKS_WORTH_MERGING = 16
_Row = tuple[Part, int, int, int]  # rows, which of them, an offset and a mask


class _Entry(NamedTuple):
    """All of an access but its offset. A thread touches `size` bytes, or none where that or `guard` is 0."""

    op: Op
    kind: Kind
    lanes: Lanes
    guard: Known
    size: Known
    base: Part
    kinds: Part
    rows: Part
    alignment: int
    maybe: bool


class GlobalAccesses:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.kernel, self.pool = machine, machine.kernel, machine.pool
        self.memory = machine.unit(GlobalMemory)
        self._placed, self._shapes = Memo(self._place), Memo(self._shape)
        self._spreads: dict[tuple[bytes, bytes], Spread] = {}
        machine.at_end.append(self._place_all)

    def reset(self) -> None:
        self._log: dict[_Entry, list[int]] = defaultdict(list)
        self._epochs: dict[tuple[Op, int], list[int]] = {}

    def log(
        self,
        op: Op,
        kind: Kind,
        lanes: Lanes,
        guard: Value,
        address: Value,
        offset: int,
        size: Known,
        alignment: int,
    ) -> None:
        """`guard` is true where a thread takes part."""
        maybe = lanes.maybe
        if isinstance(guard, Unknown):
            self.machine.note_unknown(guard)
            guard, maybe = guard.at_most, True
        if self.machine.clusters_guard != 1:
            guard = self.machine.both[guard, self.machine.clusters_guard]
        if guard == 0 or size == 0:
            return
        self.memory.note(op, kind)
        if isinstance(address, Unknown):
            if not isinstance(size, int):
                size = int(size.array.max())
            if (span := self._span(op, kind, lanes, address, offset, size)) is None:
                return
            reach = span.step * (span.choices - 1)
            hull = self.pool.lift(span.offsets)
            is_loose = span.origin + hull.low < span.low or span.origin + hull.high + reach > span.high
            address, offset = (0, offset + span.low) if is_loose else (span.offsets, offset + span.origin)
            size, alignment, maybe = size + (span.high - span.low if is_loose else reach), 1, True
        parts = self.pool.lift(address, 64)
        entry = _Entry(op, kind, lanes, guard, size, parts.base, parts.kinds, parts.rows, alignment, maybe)
        self._log[entry].append(parts.offset + offset)
        epoch = self.machine.ctas[lanes.cta].epoch
        self._epochs.setdefault((op, lanes.cta), [epoch, epoch])[1] = epoch

    def stretch(
        self, op: Op, kind: Kind, thread: Lanes, address: Value, offset: int, size: Value, alignment: int
    ) -> list[Access]:
        """Contiguous bytes, which the first of these threads answers for."""
        of_thread, first = self.machine.unit(SharedMemory).of_thread, thread.only(1 << thread.first)
        address, size = of_thread(address, thread.first), of_thread(size, thread.first)
        if isinstance(size, Unknown):
            self.unplaced(op, kind, size)
        elif self.machine.focus.as_events:
            return list(self.events(op, kind, first, address, offset, size, alignment))
        else:
            self.log(op, kind, first, 1, address, offset, size, alignment)
        return []

    def events(
        self, op: Op, kind: Kind, lanes: Lanes, address: Value, offset: int, size: Known, alignment: int
    ) -> Iterator[Access]:
        for some, (length,) in self.machine.spread(lanes, op, "", size):
            if not length:
                continue
            if not isinstance(address, Unknown):
                pattern, base = self._placed[self.machine.group.shifted(address, some), some, length]
                yield self.event(op, kind, some, pattern, base + offset, alignment)
            elif span := self._span(op, kind, some, address, offset, length):
                self.machine.group.keep_first()
                scatter = Scatter(
                    span._replace(offsets=self.machine.group.example(span.offsets)), some, length
                )
                yield self.event(op, kind, some.doubted(), scatter, scatter.base + offset, 1)

    def event(self, op: Op, kind: Kind, lanes: Lanes, pattern: Pattern, base: int, alignment: int) -> Access:
        run = self.machine.run
        self.pool.elements += len(pattern.starts) // 2 + 32
        access = self.machine.event(Access, op, lanes, kind, NOBODY, pattern, base, lanes.maybe)
        self.memory.note(op, kind, access)
        if (
            not self.kernel.arguments.is_in_bounds(base, base + pattern.span)
            or not self.kernel.arguments.allocation_at(base)
            or (base | pattern.stray_bits) % alignment
        ):
            spread = self._spread(np.array([run.cluster_of[lanes.cta]]), np.zeros(1, np.int64))
            rank = self.machine.ctas[lanes.cta].rank
            run.placements.append(
                Placement(op, kind, rank, pattern, spread, np.array([base]), alignment, maybe=lanes.maybe)
            )
        return access

    def unplaced(
        self,
        op: Op,
        kind: Kind,
        cause: Unknown | str,
        *,
        stays_inside: bool = False,
        is_ticketed: bool = False,
    ) -> None:
        if isinstance(cause, Unknown):
            reason, missing = self.machine.explain(cause, "a global address"), cause.missing
        else:
            reason, missing = cause, ""
        self.memory.note(op, kind)
        new = Unplaced(op, kind, reason, missing, stays_inside, is_ticketed)
        self.machine.run.unplaced[op] = self.machine.run.unplaced.get(op, new).with_another(new)

    def place(
        self,
        op: Op,
        kind: Kind,
        lanes: Lanes,
        pattern: Pattern,
        spreads: list[tuple[Spread, int]],
        offsets: list[int],
        alignment: int,
        maybe: bool,
    ) -> None:
        """The clusters of each spread touch the pattern at its first base plus each offset."""
        machine, distinct_offsets = self.machine, np.array(sorted(set(offsets)))
        known = None if kind.is_apart else self._epochs.get((op, lanes.cta))
        epochs = range(known[0], known[1] + 1) if known else None
        rest = alignment, len(distinct_offsets) < len(offsets), maybe or bool(machine.run.guessed), epochs
        for near in _near_one_another(distinct_offsets):
            for piece, start in self._by_buffer(pattern):
                for spread, first in spreads:
                    places = distinct_offsets[near] + (first + start)
                    machine.run.placements.append(
                        Placement(op, kind, machine.ctas[lanes.cta].rank, piece, spread, places, *rest)
                    )

    def spreads(self, rows: Indices, bases: Indices) -> list[tuple[Spread, int]]:
        """The clusters in `rows`, divided by the buffer that their bases lie in, with the first base."""
        clusters = self.machine.group.clusters[rows]
        return [
            (self._spread(clusters[near], bases[near] - bases[near][0]), int(bases[near][0]))
            for near in _near_one_another(bases)
        ]

    def _span(
        self, op: Op, kind: Kind, lanes: Lanes, address: Unknown, offset: int, size: int
    ) -> Span | None:
        """Where an unknown address can be. If that is nearly anywhere, the access is noted as unplaced."""
        self.machine.note_unknown(address)
        span = span_of(address, "s64", self.pool, lanes.threads)
        if span.high - span.low > _WIDEST_SPAN_BYTES or not self.kernel.arguments.is_in_bounds(
            span.low, span.high
        ):
            self.machine.unit(Guards).ask_for(op)
        is_ticketed = bool(span.counter) and span.offsets == 0 and span.step >= size
        if span.high - span.low <= _WIDEST_SPAN_BYTES and not is_ticketed:
            return span
        fits = is_ticketed and self.kernel.arguments.is_in_bounds(
            span.low + offset, span.high + offset + size
        )
        self.unplaced(op, kind, address, stays_inside=fits, is_ticketed=is_ticketed)
        return None

    def _place_all(self) -> None:
        alive = np.flatnonzero(self.machine.group.alive)
        sorted_by = Memo(partial(self._sorted_by, alive))

        def spreads(base: Part, parts: tuple[Part, ...], index: int) -> list[tuple[Spread, int]]:
            rows = sorted_by[parts][index]
            return self.spreads(rows, np.zeros(len(rows), np.int64) if base is ZERO else base.array[rows])

        spreads_of = Memo(spreads)
        for entry, offsets in self._log.items():
            guard, size = self.pool.lift(entry.guard), self.pool.lift(entry.size)
            parts: tuple[Part, ...] = entry.kinds, guard.base, guard.kinds, size.base, size.kinds
            if len(sorted_by[parts]) > _MASKS_WORTH_MERGING and self._is_harmless(entry, offsets, size.high):
                entry, parts = entry._replace(maybe=True), (entry.kinds, ZERO)
                guard, size = self.pool.lift(1), self.pool.lift(size.high)
            for index, rows in enumerate(sorted_by[parts]):
                self.pool.elements += len(rows) // 8 + 200
                example = int(rows[0])
                row = entry.rows, _at(entry.kinds, example)
                shapes = self._shapes[entry.lanes, row, _row_of(guard, example), _row_of(size, example)]
                for pattern, start in shapes:
                    found = [(each, first + start) for each, first in spreads_of[entry.base, parts, index]]
                    self.place(
                        entry.op,
                        entry.kind,
                        entry.lanes,
                        pattern,
                        found,
                        offsets,
                        entry.alignment,
                        entry.maybe,
                    )

    def _sorted_by(self, alive: Indices, *parts: Part) -> list[Indices]:
        """The rows that agree in all these parts."""
        _, which = distinct(*(part.array[alive] for part in parts if part is not ZERO))
        if not which.any():
            return [alive]
        order = np.argsort(which, kind="stable")
        return np.split(alive[order], np.flatnonzero(np.diff(which[order])) + 1)

    def _shape(
        self, lanes: Lanes, row: tuple[Part, int], guard: _Row, size: _Row
    ) -> list[tuple[Pattern, int]]:
        """A pattern for each size of access, and where it starts."""
        threads = lanes.threads
        starts, runs, sizes = (
            part.array[kind][threads % part.array.shape[1]] + offset & mask
            for part, kind, offset, mask in ((*row, 0, -1), guard, size)
        )
        sizes = np.where(runs & 1, sizes, 0)
        return [
            self.kernel.patterns.place(threads[sizes == length], starts[sizes == length], length)
            for length in set(sizes.tolist()) - {0}
        ]

    def _is_harmless(self, entry: _Entry, offsets: list[int], size: int) -> bool:
        low = min(offsets) + entry.base.low + entry.rows.low
        high = max(offsets) + entry.base.high + entry.rows.high + size
        is_written = self.kernel.arguments.allocation_at(low) in self.kernel.written
        return not is_written and self.kernel.arguments.is_in_bounds(low, high)

    def _by_buffer(self, pattern: Pattern) -> Iterator[tuple[Pattern, int]]:
        if not pattern.span >> BUFFER_SHIFT - 1:
            yield pattern, 0
            return
        for near in _near_one_another(pattern.starts):
            yield self.kernel.patterns.place(pattern.threads[near], pattern.starts[near], pattern.size)

    def _spread(self, clusters: Indices, bases: Indices) -> Spread:
        key = clusters.tobytes(), bases.tobytes()
        if key not in self._spreads:
            self._spreads[key] = Spread(*(np.frombuffer(each, np.int64) for each in key))
        return self._spreads[key]

    def _place(self, address: Known, lanes: Lanes, size: int) -> tuple[Pattern, int]:
        return self.kernel.patterns.place(lanes.threads, in_threads(address, lanes).view(np.int64), size)


def _at(part: Part, row: int) -> int:
    return 0 if part is ZERO else int(part.array[row])


def _row_of(value: Tiled, row: int) -> _Row:
    """One cluster's value, for a guard or a size, which need at most 32 bits."""
    mask = (1 << min(value.bits, 32)) - 1
    return value.rows, _at(value.kinds, row), value.offset + _at(value.base, row) & mask, mask


def _near_one_another(addresses: Indices) -> list[slice | Indices]:
    """Divides them by the buffer that they lie in."""
    if len(addresses) == 1 or not int(addresses.max()) - int(addresses.min()) >> BUFFER_SHIFT - 1:
        return [slice(None)]
    buffers = addresses - addresses[0] + (1 << BUFFER_SHIFT - 1) >> BUFFER_SHIFT
    return [np.flatnonzero(buffers == each) for each in np.unique(buffers)]


def lower_global_access(
    lowering: Lowering,
    op: Op,
    address: Address,
    size_bytes: int,
    kind: Kind,
    sizes: Callable[[], int] | None = None,
) -> None:
    """Each thread touches `size_bytes` at its own address, or as many as the slot that `sizes` makes."""
    lower_grid_wait_check(lowering)
    if not lowering.kernel.buffers(address) and getattr(op, "space", "global") == "global":
        lowering.emit(partial(_wrong_space, lowering.machine, op), effect=Effect.GLOBAL)
    if op in lowering.machine.focus.followed:
        slot = sizes() if sizes else lowering.read(size_bytes)
        lower_global_pieces(
            lowering, op, read_address(lowering, address), address.offset, size_bytes, kind, slot
        )


def _wrong_space(machine: Machine, op: Op, lanes: Lanes) -> tuple[()]:
    machine.misuse("out-of-bounds", "this takes a pointer to on-chip memory for a global address", op, lanes)
    return ()


def lower_global_pieces(
    lowering: Lowering, op: Op, place: int, offset: int, size_bytes: int, kind: Kind, sizes: int
) -> None:
    """`place` and `sizes` are slots."""
    machine = lowering.machine
    accesses, alignment = (
        machine.unit(GlobalAccesses),
        1 if kind.lockstep or kind.collective else size_bytes & -size_bytes,
    )
    generic = (
        op
        if isinstance(op, Addressed) and any(may_use(lowering, op, s) for s in ("shared", "local"))
        else None
    )
    slots = place, sizes

    def in_global(lanes: Lanes, place: Value, size: Value) -> Iterator[tuple[Lanes, Known]]:
        if isinstance(size, Unknown):
            machine.note_unknown(size)
            lanes, size = lanes.doubted(), size_bytes
        parts = by_space(machine, generic, lanes, place) if generic else [("global", lanes)]
        return ((some, size) for space, some in parts if space == "global")

    def build(lanes: Lanes, place: Value, size: Value) -> Iterator[Access]:
        for some, known in in_global(lanes, place, size):
            yield from accesses.events(op, kind, some, place, offset, known, alignment)

    def log(lanes: Lanes, guard: Value, place: Value, size: Value) -> None:
        if machine.clusters_guard != 1 and not lowering.scheduler.splits:
            lanes = machine.lanes.get(lanes.cta, lanes.mask)  # That guard says exactly who runs.
        for some, known in in_global(lanes, place, size):
            accesses.log(op, kind, some, guard, place, offset, known, alignment)

    if machine.focus.as_events:
        lowering.event_slots[op].append(lowering.emit(build, *slots, effect=Effect.GLOBAL, stateful=True))
        return
    reads = (LANES, lowering.read("!" * op.negated + op.guard if op.guard else 1), *slots)
    lowering.add(Item(reads, lowering.temporary(None), Action(log), itemgetter(*reads)), Effect.GLOBAL)
