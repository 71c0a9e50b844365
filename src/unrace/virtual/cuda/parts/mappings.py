"""Virtual memory management: addresses are reserved, and memory is mapped at them.

Kernels see each run of adjoining mappings as one allocation, so an access past it is out of bounds.
"""

from dataclasses import dataclass, field

import numpy as np

from unrace.executor.memory import Bytes
from unrace.virtual.cuda.calls import Int, Refusal, Status, answers, require
from unrace.virtual.cuda.parts.allocations import Allocations
from unrace.virtual.cuda.state import Part, State
from unrace.virtual.memory import Block, pages

_GRANULARITY = 2 << 20
_ON_DEVICE, _NO_ACCESS, _READ_WRITE = 1, 0, 3  # CUmemLocationType and CUmemAccess_flags
_PROPERTIES_BYTES = 32


@dataclass(eq=False)
class _Physical:
    """While it is not mapped, it holds its own `contents`."""

    size_bytes: int
    properties: bytes
    contents: Bytes | None = None
    uncomputed: str | None = None
    is_mapped: bool = False
    access: int = _NO_ACCESS


@dataclass(eq=False)
class _Reservation:
    address: int
    contents: Bytes
    mapped: dict[int, _Physical] = field(default_factory=dict)  # by offset
    blocks: list[Block] = field(default_factory=list)


class Mappings(Part):
    def __init__(self, state: State, allocations: Allocations) -> None:
        super().__init__(state)
        self._allocations, self._reservations = allocations, dict[int, _Reservation]()

    @answers("cuMemGetAllocationGranularity")
    def granularity(self, result: int) -> None:
        self._program.store("Q", result, _GRANULARITY)

    @answers("cuMemAddressReserve")
    def reserve(self, result: int, size: int, alignment: int) -> None:
        """The address that the program would like is only a hint."""
        require(size and size % _GRANULARITY == 0 and alignment & (alignment - 1) == 0)
        address = self._allocations.new_address(size, max(alignment, _GRANULARITY))
        self._reservations[address] = _Reservation(address, np.frombuffer(pages(size), np.uint8))
        self._program.store("Q", result, address)

    @answers("cuMemAddressFree")
    def unreserve(self, address: int, size: int) -> None:
        found = self._reservations.get(address)
        require(found and len(found.contents) == size and not found.mapped)
        del self._reservations[address]

    @answers("cuMemCreate")
    def create(self, result: int, size: int, properties: int) -> None:
        require(size and size % _GRANULARITY == 0)
        require(size <= self._card.memory_bytes, Status.OUT_OF_MEMORY)
        if self._program.load("3i", properties)[2] != _ON_DEVICE:
            raise NotImplementedError("only device memory can be mapped")
        self._state.handle(_Physical(size, self._program.read(properties, _PROPERTIES_BYTES)), result)

    @answers("cuMemRelease")
    def release(self, handle: int) -> None:
        """A mapping keeps the memory."""
        self._state.find(handle, _Physical)
        del self._state.objects[handle]

    @answers("cuMemGetAllocationPropertiesFromHandle")
    def properties(self, result: int, handle: int) -> None:
        self._program.write(result, self._state.find(handle, _Physical).properties)

    @answers("cuMemRetainAllocationHandle")
    def retain(self, result: int, address: int) -> None:
        self._state.handle(self._mapped_at(address), result)

    @answers("cuMemMap")
    def map(self, address: int, size: int, offset: int, handle: int) -> None:
        physical, (reservation, start) = self._state.find(handle, _Physical), self._within(address, size)
        require(not offset and size <= physical.size_bytes and not (start | size) % _GRANULARITY)
        require(not _overlapping(reservation, start, size))
        if physical.is_mapped or size != physical.size_bytes:
            raise NotImplementedError("memory can only be mapped whole, and at one address at a time")
        if physical.contents is not None:
            reservation.contents[start : start + size] = physical.contents
        reservation.mapped[start], physical.is_mapped, physical.contents = physical, True, None

    @answers("cuMemUnmap")
    def unmap(self, address: int, size: int) -> None:
        self._gpu.queues.timeline.synchronize()
        reservation, whole = self._whole_mappings(address, size)
        self._remove_blocks(reservation)
        for start, physical in whole.items():
            del reservation.mapped[start]
            physical.is_mapped, physical.access = False, _NO_ACCESS
            if any(each is physical for each in self._state.objects.values()):
                physical.contents = reservation.contents[start : start + physical.size_bytes].copy()
        self._add_blocks(reservation)

    @answers("cuMemSetAccess")
    def set_access(self, address: int, size: int, descriptions: int, count: int) -> None:
        reservation, whole = self._whole_mappings(address, size)
        require(count)
        kind, device, access = self._program.load("3i", descriptions)
        if (kind, device, count) != (_ON_DEVICE, 0, 1) or access not in (_NO_ACCESS, _READ_WRITE):
            raise NotImplementedError("only the one device's right to read and write can be given or taken")
        self._remove_blocks(reservation)
        for physical in whole.values():
            physical.access = access
        self._add_blocks(reservation)

    @answers("cuMemGetAccess")
    def access(self, result: int, _location: Int, address: int) -> None:
        self._program.store("Q", result, self._mapped_at(address).access)

    def _within(self, address: int, size: int) -> tuple[_Reservation, int]:
        for each in self._reservations.values():
            if size and 0 <= address - each.address <= len(each.contents) - size:
                return each, address - each.address
        raise Refusal

    def _mapped_at(self, address: int) -> _Physical:
        require(found := _overlapping(*self._within(address, 1), 1))
        return next(iter(found.values()))

    def _whole_mappings(self, address: int, size: int) -> tuple[_Reservation, dict[int, _Physical]]:
        reservation, start = self._within(address, size)
        found = _overlapping(reservation, start, size)
        require(start in found and sum(each.size_bytes for each in found.values()) == size)
        return reservation, found

    def _remove_blocks(self, reservation: _Reservation) -> None:
        for block in reservation.blocks:
            self._gpu.memory.remove(block)
            for each in _overlapping(
                reservation, block.address - reservation.address, block.size_bytes
            ).values():
                each.uncomputed = block.uncomputed

    def _add_blocks(self, reservation: _Reservation) -> None:
        """The new ones inherit what is still in flight on the old."""
        runs: dict[int, int] = {}  # where each starts, by its end
        for start, physical in sorted(reservation.mapped.items()):
            if physical.access:
                runs[start + physical.size_bytes] = runs.pop(start, start)
        old = [(each.history, each.address) for each in reservation.blocks]
        old += [
            (other, each.address - shift)
            for each in reservation.blocks
            for other, shift in each.history.before
        ]
        pending = [each for each in dict(old).items() if self._gpu.queues.timeline.is_pending(each[0], None)]
        reservation.blocks = []
        for end, start in runs.items():
            block = Block(end - start, reservation.address + start, reservation.contents[start:end])
            block.history.before = [(history, block.address - address) for history, address in pending]
            parts = _overlapping(reservation, start, end - start).values()
            block.was_written(next(filter(None, (each.uncomputed for each in parts)), None))
            reservation.blocks.append(block)
            self._gpu.memory.add(block)


def _overlapping(reservation: _Reservation, start: int, size: int) -> dict[int, _Physical]:
    mapped = reservation.mapped.items()
    return {at: each for at, each in mapped if at < start + size and start < at + each.size_bytes}
