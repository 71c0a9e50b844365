"""cp.async.bulk and cp.reduce.async.bulk, plain and through a tensor map (PTX ISA 9.7.9.25.4, 9.7.9.27).

They run in the async proxy, in no order among themselves. A copy into shared memory counts its bytes on the
mbarrier of each CTA that it reaches; one out of it finishes with its thread's group. A tensor copy writes and
counts its whole box, even where that lies outside the tensor.

It can miss: the padding between 4- and 6-bit elements is taken as written.
"""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import numpy as np

from unrace.checker.rules.asynchronous.global_tiles import GlobalTiles
from unrace.checker.rules.asynchronous.tensor_maps import Map, TensorMaps
from unrace.checker.rules.asynchronous.tiles import Tiles
from unrace.checker.rules.barriers.phases import Contribution, Delivery, Phases, require_barrier_beside
from unrace.checker.rules.memory.global_memory import lower_grid_wait_check
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import LANES, Group, Segment
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Sameness, Value, sameness_of
from unrace.footprints.patterns import Pattern
from unrace.hardware.tensor_maps import MAP_BYTES, Box, moved_box
from unrace.ir import ops
from unrace.ir.integers import to_signed
from unrace.ir.operands import Address
from unrace.model.targets import RANK_SHIFT
from unrace.model.threads import WARP, ones
from unrace.ordering.events import Access, Done, Kind, Publishes, Space, Strength

_MAX_MASKED_BYTES = 1 << 18  # more than any CTA has
_FLOAT_TYPES = ("f16", "bf16", "f32", "f64")


def lower_bulk_copy(lowering: Lowering, op: ops.BulkCopy) -> None:
    lower_grid_wait_check(lowering)
    _Copy(lowering, op)


class _Copy:
    """A store reads shared memory and writes global memory. Anything else writes shared memory.

    `near` is that shared-memory operand, and `far` the other end: a tensor map, or an address. `mask` picks a
    load's CTAs or a store's bytes. `size` counts bytes, or the halo of an im2col::w copy.
    """

    def __init__(self, lowering: Lowering, op: ops.BulkCopy) -> None:
        self.machine = machine = lowering.machine
        self.op = op
        self.shared, self.phases = machine.unit(SharedMemory), machine.unit(Phases)
        self.maps, self.tiles = machine.unit(TensorMaps), machine.unit(Tiles)
        self.is_store, self.is_tensor = op.barrier is None, op.mode is not None
        self.stays_shared = op.from_space is op.to_space
        self.near, self.far = (op.source, op.destination) if self.is_store else (op.destination, op.source)
        self.barrier, self.multicasts = op.barrier or Address(None), op.multicast is not None
        self.follows_global, self.global_tiles = op in machine.focus.followed, machine.unit(GlobalTiles)
        self.is_im2col = "im2col" in (op.mode or "")
        self.notes_tiles = self.tiles.is_wanted and self.is_tensor and not (self.is_store or self.is_im2col)
        operands = (
            self.near,
            self.barrier,
            op.byte_mask if self.is_store else op.multicast,
            op.im2col_offsets[0] if op.mode in ("im2col::w", "im2col::w::128") else op.size,
            self.far if self.is_tensor or self.follows_global or self.stays_shared else 0,
            *(self.far.coordinates if self.follows_global or self.notes_tiles else ()),
        )
        reads = (LANES, lowering.guard(), *map(lowering.read, operands))
        self.operands = itemgetter(*reads)
        self.active = lowering.active(Effect.SYNC)
        self.plans = machine.memo(self._plan)
        lowering.stop(self.finish, reads)

    def finish(self, group: Group, segment: Segment) -> Segment | None:
        operands = self.operands(group.registers)
        lanes = self.active[operands[:2]]
        if lanes is None:
            return segment.next
        if lanes.count == 1:
            return self.phases.deliver(group, segment, self._issue(lanes, *operands[2:]))
        # Each thread starts a copy of its own, but a warp's identical stores are as good as one.
        alike = self.is_store and all(sameness_of(operand) >= Sameness.WARP for operand in operands[2:])
        issuers = lanes.units(WARP if alike and not self.op.reduction else 1)
        each = [self._issue(issuer, *operands[2:]) for issuer in issuers]
        accesses = tuple(access for delivery in each for access in delivery.accesses)
        together = Delivery(accesses, [made for delivery in each for made in delivery.contributions])
        return self.phases.deliver(group, segment, together)

    def _issue(
        self, thread: Lanes, near: Value, barrier: Value, mask: Value, size: Value, far: Value, *corner: Value
    ) -> Delivery:
        delivery: Delivery
        tensor_map = self.maps.read(self.op, thread, self.far, far) if self.is_tensor else None
        if tensor_map:
            delivery = self.plans[thread, tensor_map.box, tensor_map.home, near, barrier, mask, size, 0]
            if self.notes_tiles:
                self.tiles.fill(delivery, thread, (tensor_map.tensor, *corner))
        else:
            delivery = self.plans[
                thread, None, None, near, barrier, mask, size, far if self.stays_shared else 0
            ]
        if self.follows_global:
            return self._with_global(
                delivery, thread, tensor_map, (far, size, mask) if not tensor_map else corner
            )
        return delivery

    def _plan(self, thread: Lanes, box: Box | None, home: int | None, *values: Value) -> Delivery:
        op, shared = self.op, self.shared
        near, barrier, mask, size, far = self.machine.spread(thread, op, "a bulk copy's operand", *values)[0][
            1
        ]
        if not box and (not size & 0xFFFFFFFF or (op.byte_mask is not None and not mask & 0xFFFF)):
            return Delivery()
        near, barrier = to_signed(near + self.near.offset, 32), barrier + self.barrier.offset
        pattern, base, counted = self._footprint(thread, box, near, size & 0xFFFFFFFF, mask)
        align = 128 if box and len(pattern.starts) == 1 else 1 if pattern.size == 1 else 16

        def touch(address: int, kind: Kind, owner: int | None = None) -> list[Access]:
            return shared.pieces(op, thread, pattern, address, kind, align=align, owner=owner)

        reads = [] if home is None else [self.maps.access(op, thread, home, MAP_BYTES, writes=False)]
        if self.is_store:
            return Delivery((*reads, *touch(base, Kind(Space.SHARED, False, Done.BULK_READ, True))))
        if self.stays_shared:
            reads += touch(far + self.far.offset, Kind(Space.SHARED, False, Done.SIGNAL, True))
        accesses, contributions = list(reads), []
        for owner, hearer in self._receivers(thread, near, barrier, mask):
            writes = touch(
                base, Kind(Space.SHARED, True, Done.SIGNAL, True, strength=self._strength(None)), owner
            )
            channel = self.phases.channel(op, thread, barrier, peers=True, owner=hearer)
            fields = op, thread, channel, Publishes.CARRIED
            contributions.append(Contribution(*fields, lands=counted, carried=(*reads, *writes)))
            accesses += writes
        return Delivery(tuple(accesses), contributions)

    def _footprint(
        self, thread: Lanes, box: Box | None, address: int, size: int, mask: int
    ) -> tuple[Pattern, int, int]:
        """Its pattern and base in shared memory, and the bytes that it counts on a barrier."""
        if box:
            box = moved_box(box, self.op.mode or "", size & 0xFFFF)
        elif size % 16:
            problem = f"a bulk copy moves a multiple of 16 bytes, not {size}"
            self.machine.misuse("misaligned-access", problem, self.op, thread)
        starts, length = box.shared_pieces(address) if box else (np.array([address]), size)
        if self.op.byte_mask is not None and size <= _MAX_MASKED_BYTES:
            starts, length = (
                (np.arange(address, address + size, 16)[:, None] + [*ones(mask & 0xFFFF)]).ravel(),
                1,
            )
        pattern, base = self.machine.kernel.patterns.place(np.full(len(starts), thread.first), starts, length)
        return pattern, base, box.transaction_bytes if box else size

    def _receivers(self, thread: Lanes, address: int, barrier: int, mask: int) -> Iterator[tuple[int, int]]:
        """Each CTA that gets the data, and the CTA whose barrier hears of it."""
        peers, paired = self.machine.ctas[thread.cta].peers, self.op.paired
        if not self.multicasts:
            remote = self.op.reaches_peers
            owner, _ = self.shared.locate(thread, address, peers=remote)
            hearer, _ = self.shared.locate(thread, barrier, peers=remote or paired)
            require_barrier_beside(self.machine, self.op, thread, owner, hearer, paired=paired)
            yield owner, hearer
            return
        for rank in ones(mask & 0xFFFF):
            if rank >= len(peers):
                problem = f"the multicast mask names rank {rank}, and the cluster has {len(peers)} CTAs"
                self.machine.fail("out-of-bounds", problem, self.op, thread)
            hearer = rank & ~1 | barrier >> RANK_SHIFT & 1 if paired else rank
            yield peers[rank].index, peers[min(hearer, len(peers) - 1)].index

    def _strength(self, tensor_map: Map | None) -> Strength:
        is_float = tensor_map.box.is_float if tensor_map else self.op.type in _FLOAT_TYPES
        if not self.op.reduction:
            return Strength.WEAK
        return Strength.FLOAT_SUM if self.op.reduction == "add" and is_float else Strength.STRONG

    def _with_global(
        self, delivery: Delivery, thread: Lanes, tensor_map: Map | None, place: tuple[Value, ...]
    ) -> Delivery:
        """`place` is the tile's corner, or the address, size and mask of a plain copy."""
        done = Done.BULK_WRITE if self.is_store else Done.SIGNAL
        kind = Kind(Space.GLOBAL, self.is_store, done, True, strength=self._strength(tensor_map))
        if tensor_map:
            added = tuple(self.global_tiles.tile(self.op, kind, thread, tensor_map, place))
        elif self.op.byte_mask is not None:
            added = tuple(self.global_tiles.masked(self.op, kind, thread, *place))
        else:
            added = tuple(
                self.global_tiles.stretch(self.op, kind, thread, place[0], self.far.offset, place[1])
            )
        if not added:
            return delivery
        contributions = [
            replace(made, carried=made.carried + added, signals={}) for made in delivery.contributions
        ]
        return Delivery(delivery.accesses + added, contributions)
