"""Shared memory: where an access falls, and the few values in it that the run depends on.

Rule: an access lies within the shared memory of a CTA of the cluster (PTX ISA 5.1.7), within the variable
that its address was made from, and at a multiple of its size (6.4.1). `arrays` says which strays it can miss.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np

from unrace.checker.bounds.evaluation import span_of
from unrace.checker.bounds.formulas import ANY_THREADS, from_any_thread
from unrace.checker.bounds.guards import repeats_on_data
from unrace.checker.bounds.ranks import split_rank
from unrace.checker.bounds.spans import Span
from unrace.checker.cells import Cells
from unrace.checker.rules.memory.arrays import Array, Arrays, first_stray
from unrace.checker.rules.memory.scattering import Scatter, reach_of, stays_within
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine, in_threads
from unrace.checker.values import (
    Known,
    Memo,
    Sameness,
    Source,
    Unknown,
    Value,
    sameness_of,
    unknown_from,
    with_formula,
)
from unrace.footprints.patterns import Pattern
from unrace.ir import ops
from unrace.ir.integers import mask_of
from unrace.ir.operands import Address
from unrace.ir.ops import Op
from unrace.model.targets import RANK_SHIFT, SHARED_START
from unrace.model.threads import Indices, from_members
from unrace.ordering.events import Access, Event, Kind, Role, Space

_OFFSET_BITS = mask_of(RANK_SHIFT)
# A store by more threads than this is taken for a tile of data, unless the run turns out to need it.
_MAX_FOLLOWED_THREADS = 32
_MAX_TABLE_ENTRIES = 1024
_FOLLOWABLE = (ops.Store, ops.Atomic, ops.RemoteStore, ops.Fill, ops.MatrixTransfer)


class SharedMemory:
    """`is_read` says that the slice loads from it. `followed_stores` write values that are tracked."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.kernel = machine, machine.kernel
        self.is_read = False
        self.followed_stores: set[Op] = set()
        self.table_copies: set[Op] = set()  # the cp.async whose source has known contents
        self._placed = Memo(self._place)
        self._gathered = machine.pool.memo("gathered from shared memory", lambda: self._gather)
        self._repeats = cache(partial(repeats_on_data, self.kernel))
        self._scatters = Memo(Scatter)
        self._scattered_atomics: set[Access] = set()
        whole = Array("shared memory", SHARED_START, self.kernel.arguments.shared_end)
        self._arrays = Arrays(self.kernel, "shared", whole)

    def reset(self) -> None:
        self.cells: dict[int, Cells] = defaultdict(self._first_contents)
        self._writes: dict[Access, int] = {}

    def _first_contents(self) -> Cells:
        cells = Cells(self.machine.pool)
        for name, variable in self.kernel.program.variables.items():
            if variable.space == "shared" and variable.initial:
                cells.write_bytes(self.kernel.arguments.offsets[name], variable.initial)
        return cells

    def accesses(
        self,
        op: Op,
        lanes: Lanes,
        address: Value,
        offset: int,
        size: int,
        kind: Kind,
        *,
        peers: bool = False,
    ) -> list[Access]:
        """Each thread touches `size` bytes at its own address."""
        machine = self.machine
        if isinstance(address, Unknown):
            return self._scattered(op, lanes, address, offset, size, kind, peers)
        found = []
        for some, pattern, base in self._placed[machine.known(address, lanes, op, ""), lanes, size]:
            found += self.pieces(op, some, pattern, base + offset, kind, align=size, peers=peers)
        return found

    def pieces(
        self,
        op: Op,
        lanes: Lanes,
        pattern: Pattern,
        address: int,
        kind: Kind,
        *,
        align: int,
        peers: bool = False,
        owner: int | None = None,
    ) -> list[Access]:
        """The access, or nothing if it is out of bounds. `owner` overrides the rank in the address."""
        machine, arrays = self.machine, self._arrays.meant_by(_address_of(op, kind))
        named_owner, base = self.locate(lanes, address, peers=peers)
        if base < arrays[0].start or base + pattern.span > arrays[0].end:
            self._check_pieces(op, lanes, arrays, pattern, base)
            if base < SHARED_START or base + pattern.span > self._arrays.whole.end:
                return []
        if (base | pattern.stray_bits) & align - 1 and not kind.lockstep:
            message = f"this needs a shared address that is a multiple of {align}"
            machine.misuse("misaligned-access", message, op, lanes)
        owner = named_owner if owner is None else owner
        return [machine.event(Access, op, lanes, kind, owner, pattern, base, lanes.maybe)]

    def _check_pieces(self, op: Op, lanes: Lanes, arrays: list[Array], pattern: Pattern, base: int) -> None:
        if stray := first_stray(arrays, pattern.starts + base, pattern.size):
            array, address = stray
            where = array.stray(
                address, pattern.size, op.element_bytes if isinstance(op, ops.MemoryOp) else 1
            )
            threads = from_members(pattern.threads[pattern.starts + base == address]) & lanes.mask
            self.machine.misuse(
                "out-of-bounds", f"this touches {where}", op, lanes.only(threads or lanes.mask)
            )

    def _scattered(
        self, op: Op, lanes: Lanes, address: Unknown, offset: int, size: int, kind: Kind, peers: bool
    ) -> list[Access]:
        machine, arrays = self.machine, self._arrays.meant_by(_address_of(op, kind))
        owners, address = self._picked_peers(lanes, address) if peers and kind.writes else ([], address)
        owner, span = self._reach(op, lanes, address, offset, peers)
        if not stays_within(machine, op, address, span, size, arrays, "a shared-memory address"):
            return []
        pattern = self._scatters[span._replace(free=span.free and not owners), lanes, size]
        accesses = [
            machine.event(Access, op, lanes, kind, each, pattern, pattern.base, True)
            for each in owners or [owner]
        ]
        if isinstance(op, ops.Atomic):
            self._scattered_atomics.update(accesses)
        return accesses

    def _picked_peers(self, lanes: Lanes, address: Unknown) -> tuple[list[int], Unknown]:
        """The CTAs that unknown data picks from, if it does, and the address in each."""
        rank, inside = split_rank(address) or (0, address)
        peers = self.machine.ctas[lanes.cta].peers
        if not isinstance(rank, Unknown) or not isinstance(inside, Unknown):
            return [], address
        ranks = span_of(rank, "u32", self.machine.pool, lanes.threads)
        if ranks.high >= len(peers):
            return [], address
        return [peer.index for peer in peers[ranks.low : ranks.high + 1]], inside

    def _reach(self, op: Op, lanes: Lanes, address: Unknown, offset: int, peers: bool) -> tuple[int, Span]:
        span = reach_of(self.machine, op, lanes, address, offset)
        owner, low = self.locate(lanes, span.low, peers=peers)
        return owner, span.shifted(low - span.low)

    def stretch(self, lanes: Lanes, size: int) -> Pattern:
        """Contiguous bytes, touched by the first of these threads."""
        return self.kernel.patterns.place(lanes.threads[:1], np.zeros(1, np.int64), size)[0]

    def locate(self, lanes: Lanes, address: int, *, peers: bool) -> tuple[int, int]:
        """The CTA whose memory an address names, and the offset there. A bad rank stays in the offset."""
        cta, address = self.machine.ctas[lanes.cta], (address + (1 << 31) & 0xFFFFFFFF) - (1 << 31)
        rank = address >> RANK_SHIFT
        if not 0 <= rank < len(cta.peers):
            return cta.index, address
        return cta.peers[rank].index if peers else cta.index, address & _OFFSET_BITS

    def overwrite(self, *events: Event) -> None:
        """These accesses write values that are not tracked."""
        for access in events:
            if type(access) is not Access or not access.kind.writes or access.kind.space != Space.SHARED:
                continue
            cells = self.cells[access.owner]
            extent = self._writes.pop(access, None)
            self._writes[access] = cells.extent  # The latest comes last.
            if extent != cells.extent:
                base, end = access.base, access.base + access.pattern.span
                for start, (size, _) in list(cells.stored.items()):
                    if base - size < start < end and access.pattern.bits << 8 >> start - base + 8 & mask_of(
                        size
                    ):
                        cells.erase(start, size)

    def store(self, accesses: Sequence[Event], values: Sequence[Value], element_bytes: int) -> None:
        pool = self.machine.pool
        for access in accesses:
            if type(access) is not Access or access.kind.space != Space.SHARED:
                continue
            is_wanted = access.origin in self.machine.tracked
            starts = dict(zip(access.pattern.starts.tolist(), access.pattern.threads.tolist(), strict=True))
            is_bounded = all(not isinstance(value, Unknown) or value.formula for value in values)
            may_join = is_wanted and is_bounded and not isinstance(access.pattern, Scatter)
            is_lost = access.maybe and not (may_join and not self._repeats(access.origin))
            if is_lost or (len(starts) > _MAX_FOLLOWED_THREADS and not (is_wanted and is_bounded)):
                self.overwrite(access)
                continue
            cells = self.cells[access.owner]
            for index, value in enumerate(values):
                if not isinstance(value, Unknown):
                    value = pool.apply(lambda bits: bits & mask_of(8 * element_bytes), value)
                in_all = self.of_thread(value, 0) if isinstance(value, Unknown) and not value.bits else None
                for start, thread in starts.items():
                    place, new = (
                        access.base + start + index * element_bytes,
                        in_all or self.of_thread(value, thread),
                    )
                    if access.maybe:
                        new = self._either(
                            access, self._load_one(access.origin, access.owner, place, element_bytes), new
                        )
                    cells.write(place, element_bytes, new)

    def _either(self, store: Access, old: Value, new: Value) -> Value:
        """What a cell holds after a store that unknown data may prevent. It is bounded if both are."""
        doubt = Source("data in shared memory", store.origin).unknown(Sameness.CTA)
        return with_formula(unknown_from([doubt, old, new]), ANY_THREADS, (old, new))

    def of_thread(self, value: Value, thread: int) -> Value:
        if isinstance(value, Unknown):
            if value.sameness == Sameness.CTA:
                return value
            found = from_any_thread([value], Sameness.CTA)
            if not value.bits:
                return found
            return self.machine.pool.with_bits(found, lambda bits: self.of_thread(bits, thread), value)
        if isinstance(value, int) or not value.by_thread:
            return value
        return (
            self.machine.pool.of(value.at(thread)[:, None])
            if value.by_cluster
            else int(value.array[0, thread])
        )

    def load(self, op: Op, lanes: Lanes, address: Value, offset: int, size: int, *, peers: bool) -> Value:
        machine = self.machine
        if isinstance(address, Unknown):
            return self._load_any(op, lanes, address, offset, size, peers)
        address = machine.known(address, lanes, op, "")
        if isinstance(address, int):
            return self._load_one(op, *self.locate(lanes, address + offset, peers=peers), size)
        places = np.unique(in_threads(address, lanes))
        values = []
        for place in places.tolist():
            value = self._load_one(op, *self.locate(lanes, place + offset, peers=peers), size)
            if isinstance(value, Unknown) and not value.formula:
                return Unknown(value.sources, min(Sameness.WARP, sameness_of(address)))
            values.append(value)
        if any(isinstance(value, Unknown) for value in values):
            return from_any_thread(values, min(Sameness.WARP, sameness_of(address)))
        gathered: Known = self._gathered[lanes, address, *values]
        return gathered

    def _gather(self, lanes: Lanes, address: Known, *values: Known) -> Known:
        """`values` are those at the distinct addresses, in their order."""
        which = np.unique(in_threads(address, lanes), return_inverse=True)[1]
        columns = (np.asarray(getattr(value, "array", [[value]]), np.uint64) for value in values)
        table = np.hstack(np.broadcast_arrays(*columns))
        result = np.zeros((len(table), self.kernel.threads), np.uint64)
        result[:, lanes.threads] = table[:, which]
        return self.machine.pool.of(result)

    def _load_any(self, op: Op, lanes: Lanes, address: Unknown, offset: int, size: int, peers: bool) -> Value:
        """An entry of a table, which is bounded if all of them are."""
        owner, span = self._reach(op, lanes, address, offset, peers)
        places = range(span.low, span.high + 1, size if span.offsets != 0 else span.step or 1)
        values: list[Value] = [address]
        for place in places if len(places) <= _MAX_TABLE_ENTRIES else ():
            values.append(value := self._load_one(op, owner, place, size))
            if isinstance(value, Unknown) and not value.formula:
                break
        found = Unknown(unknown_from(values).sources, address.sameness)
        return with_formula(found, ANY_THREADS, tuple(dict.fromkeys(values[1:]))) if values[1:] else found

    def _load_one(self, op: Op, owner: int, offset: int, size: int) -> Value:
        value = self.cells[owner].read(offset, size)
        is_changed = any(
            access.owner == owner and access.base - size < offset < access.base + access.pattern.span
            for access in self._scattered_atomics
        )
        if value is not None and not is_changed:
            return value
        writers = (
            each
            for each in self._last_writers(owner, offset, size)
            if isinstance(each, _FOLLOWABLE) or each in self.table_copies
        )
        needs = frozenset[Op](writers) - self.machine.tracked
        return Source("data in shared memory", op, needs=needs).unknown(Sameness.CTA)

    def _last_writers(self, owner: int, offset: int, size: int) -> Iterator[Op]:
        """Of the writes that were not followed. An update keeps something of the write before it."""
        unwritten = mask_of(size)
        for access in reversed(self._writes):
            if access.owner != owner or not access.base - size < offset < access.base + access.pattern.span:
                continue
            if written := access.pattern.bits << 8 >> offset - access.base + 8 & unwritten:
                yield access.origin
                if (
                    isinstance(access.origin, ops.Store)
                    and not access.maybe
                    and not (unwritten := unwritten ^ written)
                ):
                    return

    def _place(self, address: Known, lanes: Lanes, size: int) -> list[tuple[Lanes, Pattern, int]]:
        addresses = in_threads(address, lanes).astype(np.int32).astype(np.int64)
        ranks: Indices = addresses + SHARED_START >> RANK_SHIFT
        if ranks.min() == ranks.max():
            return [(lanes, *self.kernel.patterns.place(lanes.threads, addresses, size))]
        parts = [(lanes.threads[ranks == rank], addresses[ranks == rank]) for rank in np.unique(ranks)]
        return [
            (lanes.only(from_members(some)), *self.kernel.patterns.place(some, at, size))
            for some, at in parts
        ]


def _address_of(op: Op, kind: Kind) -> Address | None:
    """The operand that an access of this kind goes through. None for a descriptor."""
    moves_data = kind.role == Role.DATA and (kind.writes or kind.async_proxy)
    if isinstance(op, ops.MbarrierOp | ops.BulkCopy) and not moves_data:
        return op.barrier
    if isinstance(op, ops.AsyncCopy | ops.BulkCopy | ops.TensorMapPublish):
        return op.destination if kind.writes else op.source
    return None if isinstance(op, ops.TensorCopy) else getattr(op, "address", None)
