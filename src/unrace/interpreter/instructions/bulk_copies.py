"""cp.async.bulk and cp.reduce.async.bulk, plain and through a tensor map."""

from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from unrace.hardware.targets import RANK_SHIFT
from unrace.interpreter.arithmetic import to_signed
from unrace.interpreter.instructions.global_memory import GlobalMemory, lower_grid_wait_check
from unrace.interpreter.instructions.phases import Contribution, Delivery, Phases
from unrace.interpreter.instructions.registers import lower_undecided
from unrace.interpreter.instructions.shared_memory import SharedMemory
from unrace.interpreter.instructions.tensor_maps import Map, TensorMaps
from unrace.interpreter.instructions.tiles import Tiles
from unrace.interpreter.lanes import Lanes
from unrace.interpreter.lowering import Effect, Lowering
from unrace.interpreter.pointers import address_of
from unrace.interpreter.segments import LANES, Group, Segment
from unrace.interpreter.values import MASK64, Sameness, Unknown, Value, sameness_of
from unrace.ordering.events import Access, Done, Kind, Publishes, Space, Strength
from unrace.ordering.threads import WARP, Indices, ones
from unrace.ptx.syntax import Address, Instruction

_FLOAT_TYPES = ("f16", "bf16", "f32", "f64")


class _Extent(NamedTuple):
    """The shared-memory side of a copy, and the bytes that it counts on a barrier."""

    starts: Indices
    size: int
    counted: int


def lower_bulk_copy(lowering: Lowering, instruction: Instruction) -> None:
    if "im2col" in instruction.opcode:
        lower_undecided(lowering, "there is no rule for im2col tensor copies")
        return
    lower_grid_wait_check(lowering)
    _Copy(lowering, instruction)


class _Copy:
    """A store reads shared memory and writes global memory. Anything else writes shared memory."""

    def __init__(self, lowering: Lowering, instruction: Instruction) -> None:
        self.machine = machine = lowering.machine
        self.instruction, parts = instruction, instruction.parts
        self.shared, self.phases, self.maps = map(machine.unit, (SharedMemory, Phases, TensorMaps))  # type: ignore[arg-type]
        self.to, self.source = (part for part in parts if part.startswith(("shared", "global")))
        self.is_store, self.is_tensor = self.to == "global", "tensor" in parts
        self.near, self.far = (
            address_of(instruction, self.is_store),
            address_of(instruction, not self.is_store),
        )
        self.barrier = Address(None) if self.is_store else address_of(instruction, 2)
        self.multicasts = "multicast::cluster" in parts
        self.follows_global = machine.sees_global and "global" in parts
        self.follows_global &= self.is_store or lowering.kernel.may_be_written(self.far)
        self.tiles = machine.unit(Tiles) if self.is_tensor and not self.is_store else None
        self.tiles = self.tiles if self.tiles and self.tiles.is_wanted else None
        needs_far = self.is_tensor or self.follows_global or "global" not in parts
        mask = instruction.operands[instruction.operands.index(self.barrier, 2) + 1] if self.multicasts else 0
        operands = [self.near, self.barrier, mask, 0 if self.is_tensor else instruction.operands[2]]
        coordinates = self.far.coordinates if self.follows_global or self.tiles else ()
        slots = [*map(lowering.read, (*operands, self.far if needs_far else 0, *coordinates))]
        self.reads = (LANES, lowering.guard(), *slots)
        self.operands = itemgetter(*self.reads)
        self.active = lowering.active(Effect.SYNC)
        self.plans = machine.memo(self._plan)
        lowering.stop(self.finish, self.reads)

    def finish(self, group: Group, segment: Segment) -> Segment | None:
        registers = group.registers
        lanes, guard, near, barrier, mask, size, far, *corner = self.operands(registers)
        lanes = self.active[lanes, guard]
        if lanes is None:
            return segment.next
        deliveries = []
        for thread in [lanes] if lanes.count == 1 else self._issuers(lanes, near, far, size, *corner):
            tensor_map = self.maps.read(self.instruction, thread, self.far, far) if self.is_tensor else None
            about_far = (
                tensor_map and (tensor_map.box, tensor_map.home),
                far if self.source != "global" != self.to else 0,
            )
            delivery = self.plans[thread, near, barrier, mask, size, *about_far]
            if self.tiles and tensor_map:
                self.tiles.fill(delivery, thread, (tensor_map.tensor, *corner))
            if self.follows_global:
                delivery = self._with_global(delivery, thread, tensor_map, far, size, corner)
            deliveries.append(delivery)
        if len(deliveries) > 1:
            accesses = tuple(access for each in deliveries for access in each.accesses)
            delivery = Delivery(accesses, [made for each in deliveries for made in each.contributions])
        return self.phases.deliver(group, segment, delivery)

    def _issuers(self, lanes: Lanes, *operands: Value) -> list[Lanes]:
        """Each thread starts a copy of its own, but a warp's identical stores are as good as one."""
        alike = all(sameness_of(operand) >= Sameness.WARP for operand in operands)
        return lanes.units(WARP if alike and self.is_store and "reduce" not in self.instruction.parts else 1)

    def _plan(self, thread: Lanes, *values: Value) -> Delivery:
        machine, instruction, shared = self.machine, self.instruction, self.shared
        *known, about_map, far = values
        near, barrier, mask, size, far = machine.spread(
            thread, instruction, "a bulk copy's operand", *known, far
        )[0][1]
        near, size = near + self.near.offset, size & 0xFFFFFFFF
        extent = self._extent(thread, near, size, about_map)
        reads: list[Access] = []
        if about_map and about_map[1] is not None:  # type: ignore[index]
            reads.append(self.maps.access(instruction, thread, about_map[1], 128, writes=False))  # type: ignore[index]
        if not extent.size:
            return Delivery()
        pattern, base = machine.kernel.patterns.place(
            np.full(len(extent.starts), thread.first), extent.starts, extent.size
        )
        align = 128 if self.is_tensor and len(extent.starts) == 1 else 16
        if self.is_store:
            kind = Kind(Space.SHARED, False, Done.BULK_READ, True)
            return Delivery((*reads, *shared.pieces(instruction, thread, pattern, base, kind, align=align)))
        if self.source != "global":
            kind = Kind(Space.SHARED, False, Done.SIGNAL, True)
            reads += shared.pieces(instruction, thread, pattern, far + self.far.offset, kind, align=align)
        kind = Kind(Space.SHARED, True, Done.SIGNAL, True, strength=self._strength(False))
        accesses, contributions = list(reads), []
        for owner, signalled in self._receivers(thread, near, barrier + self.barrier.offset, mask):
            writes = shared.pieces(
                instruction, thread, pattern, base, kind, align=align, peers=True, owner=owner
            )
            channel = self.phases.channel(
                instruction, thread, barrier + self.barrier.offset, peers=True, owner=signalled
            )
            carried = (*reads, *writes)
            contributions.append(
                Contribution(
                    instruction, thread, channel, Publishes.CARRIED, lands=extent.counted, carried=carried
                )
            )
            accesses += writes
        return Delivery(tuple(accesses), contributions)

    def _extent(self, thread: Lanes, address: int, size: int, about_map: object) -> _Extent:
        address = to_signed(address, 32)
        if not isinstance(about_map, tuple):
            if size % 16:
                problem = f"a bulk copy moves a multiple of 16 bytes, not {size}"
                self.machine.misuse("misaligned-access", problem, self.instruction, thread)
            return _Extent(np.array([address]), size, size)
        box = about_map[0]
        if "gather4" in self.instruction.opcode or "scatter4" in self.instruction.opcode:
            box = box._replace(extents=(box.extents[0], 4))
        return _Extent(*box.shared_pieces(address), box.transaction_bytes)

    def _receivers(self, thread: Lanes, address: int, barrier: int, mask: int) -> Iterator[tuple[int, int]]:
        """Each CTA that gets the data, and the CTA whose barrier hears of it."""
        cta, reaches_peers = self.machine.ctas[thread.cta], self.to == "shared::cluster"
        if not self.multicasts:
            owner = self.shared.locate(thread, address, peers=reaches_peers)[0]
            yield (
                owner,
                self.shared.locate(
                    thread, barrier, peers=reaches_peers or "cta_group::2" in self.instruction.parts
                )[0],
            )
            return
        for rank in ones(mask & 0xFFFF):
            if rank >= len(cta.peers):
                problem = f"the multicast mask names rank {rank}, and the cluster has {len(cta.peers)} CTAs"
                self.machine.fail("out-of-bounds", problem, self.instruction, thread)
            hearer = (
                rank & ~1 | barrier >> RANK_SHIFT & 1 if "cta_group::2" in self.instruction.parts else rank
            )
            yield cta.peers[rank].index, cta.peers[min(hearer, len(cta.peers) - 1)].index

    def _strength(self, map_is_float: bool) -> Strength:
        parts = self.instruction.parts
        if "reduce" not in parts:
            return Strength.WEAK
        return (
            Strength.FLOAT_SUM
            if "add" in parts and (map_is_float or parts[-1] in _FLOAT_TYPES)
            else Strength.STRONG
        )

    def _with_global(
        self,
        delivery: Delivery,
        thread: Lanes,
        tensor_map: Map | None,
        far: Value,
        size: Value,
        corner: list[Value],
    ) -> Delivery:
        machine, instruction = self.machine, self.instruction
        values = (
            [tensor_map.tensor, *tensor_map.shape, *tensor_map.strides, *corner]
            if tensor_map
            else [far, size]
        )
        unknown = next((value for value in values if isinstance(value, Unknown)), None)
        if unknown or (tensor_map and not (tensor_map.shape and all(tensor_map.shape))):
            reason = (
                machine.explain(unknown, "a copy's global address")
                if unknown
                else "a tensor map's shape is not given"
            )
            machine.gap(instruction, reason)
            return delivery
        address, *numbers = machine.spread(thread, instruction, "", *values)[0][1]
        if tensor_map:
            starts, length = self._tile(tensor_map, address, numbers)
        else:
            starts, length = np.array([address + self.far.offset & MASK64 >> 1]), numbers[0] & 0xFFFFFFFF
        strength = self._strength(bool(tensor_map and tensor_map.box.is_float))
        kind = Kind(
            Space.GLOBAL,
            self.is_store,
            Done.BULK_WRITE if self.is_store else Done.SIGNAL,
            True,
            strength=strength,
        )
        added = (
            tuple(machine.unit(GlobalMemory).pieces(instruction, thread, starts, length, kind))
            if length
            else ()
        )
        contributions = [
            Contribution(
                instruction,
                thread,
                made.channel,
                made.publishes,
                lands=made.lands,
                carried=made.carried + added,
            )
            for made in delivery.contributions
        ]
        return Delivery(delivery.accesses + added, contributions)

    def _tile(self, tensor_map: Map, address: int, numbers: list[int]) -> tuple[Indices, int]:
        rank, box = len(tensor_map.shape), tensor_map.box
        shape, strides = numbers[:rank], numbers[rank : 2 * rank - 1]
        corner = [to_signed(number, 32) for number in numbers[2 * rank - 1 :]]
        if len(corner) <= rank:
            return box.global_pieces(address, shape, strides, corner)
        rows = [
            box._replace(extents=(box.extents[0], 1)).global_pieces(address, shape, strides, [corner[0], row])
            for row in corner[1:]
        ]
        return np.concatenate([starts for starts, _ in rows]), rows[0][1]
