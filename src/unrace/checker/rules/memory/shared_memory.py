"""Shared memory: where an access falls, and the few values in it that the run depends on.

Rule: an access lies within the shared memory of a CTA of the cluster (PTX ISA 5.1.7), at a multiple of its
size (6.4.1). It can miss an access that strays from one variable into the next.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from unrace.checker.cells import Cells
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine, in_threads
from unrace.checker.values import Known, Memo, Sameness, Source, Unknown, Value, Varying, sameness_of
from unrace.footprints.patterns import Pattern
from unrace.ir import ops
from unrace.ir.integers import mask_of
from unrace.ir.ops import Op
from unrace.model.targets import RANK_SHIFT, SHARED_START
from unrace.model.threads import Indices, from_members
from unrace.ordering.events import Access, Event, Kind, Space

_OFFSET_BITS = mask_of(RANK_SHIFT)
# A store by more threads than this is taken for a tile of data, unless the run turns out to need it.
_MAX_FOLLOWED_THREADS = 32


class SharedMemory:
    """`is_read` says that the slice loads from it. `followed_stores` write values that are tracked."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.kernel = machine, machine.kernel
        self.is_read = False
        self.followed_stores: set[Op] = set()
        self._placed = Memo(self._place)

    def reset(self) -> None:
        self.cells: dict[int, Cells] = defaultdict(lambda: Cells(self.machine.pool))
        self._writes: dict[Access, int] = {}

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
            machine.ask_for(address)
            machine.gap(op, machine.explain(address, "a shared-memory address"))
            return []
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
        machine, end = self.machine, self.kernel.arguments.shared_end
        named_owner, base = self.locate(lanes, address, peers=peers)
        if base < SHARED_START or base + pattern.span > end:
            first, have = base - SHARED_START, end - SHARED_START
            reach = f"bytes {first} to {first + pattern.span - 1}"
            machine.misuse(
                "out-of-bounds", f"this touches {reach} of {have} bytes of shared memory", op, lanes
            )
            return []
        if (base | pattern.stray_bits) & align - 1:
            message = f"this needs a shared address that is a multiple of {align}"
            machine.misuse("misaligned-access", message, op, lanes)
        owner = named_owner if owner is None else owner
        return [machine.event(Access, op, lanes, kind, owner, pattern, base, lanes.maybe)]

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
            if self._writes.get(access) != cells.extent:
                self._writes[access] = cells.extent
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
            is_wanted = access.origin in self.machine.tracked and not any(
                isinstance(v, Unknown) for v in values
            )
            starts = dict(zip(access.pattern.starts.tolist(), access.pattern.threads.tolist(), strict=True))
            if access.maybe or (len(starts) > _MAX_FOLLOWED_THREADS and not is_wanted):
                self.overwrite(access)
                continue
            cells = self.cells[access.owner]
            for index, value in enumerate(values):
                value = (
                    pool.apply(lambda bits: bits & mask_of(8 * element_bytes), value)
                    if not isinstance(value, Unknown)
                    else value
                )
                for start, thread in starts.items():
                    cells.write(
                        access.base + start + index * element_bytes,
                        element_bytes,
                        self.of_thread(value, thread),
                    )

    def of_thread(self, value: Value, thread: int) -> Value:
        if isinstance(value, Unknown):
            same = value.sameness == Sameness.CTA
            return value if same else Unknown(value.sources, Sameness.CTA)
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
            return Unknown(address.sources, address.sameness)
        address = machine.known(address, lanes, op, "")
        if isinstance(address, int):
            return self._load_one(op, *self.locate(lanes, address + offset, peers=peers), size)
        places, which = np.unique(in_threads(address, lanes), return_inverse=True)
        values = []
        for place in places.tolist():
            value = self._load_one(op, *self.locate(lanes, place + offset, peers=peers), size)
            if isinstance(value, Unknown):
                return Unknown(value.sources, min(Sameness.WARP, sameness_of(address)))
            values.append(np.asarray(value.array if isinstance(value, Varying) else [[value]], np.uint64))
        table = np.hstack(np.broadcast_arrays(*values))
        result = np.zeros((len(table), self.kernel.threads), np.uint64)
        result[:, lanes.threads] = table[:, which]
        return machine.pool.of(result)

    def _load_one(self, op: Op, owner: int, offset: int, size: int) -> Value:
        value = self.cells[owner].read(offset, size)
        if value is not None:
            return value
        needs = frozenset(
            access.origin
            for access in self._writes
            if access.owner == owner
            and access.base - size < offset < access.base + access.pattern.span
            and isinstance(access.origin, ops.Store | ops.Atomic | ops.RemoteStore | ops.Fill)
            and access.origin not in self.machine.tracked
            and access.pattern.bits << 8 >> offset - access.base + 8 & mask_of(size)
        )
        return Source("data in shared memory", op, needs=needs).unknown(Sameness.CTA)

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
