"""Device, pinned and managed memory."""

from collections.abc import Callable
from mmap import PAGESIZE

import numpy as np

from unrace.executor.memory import Bytes
from unrace.virtual.cuda.calls import Int, Refusal, Status, answers, require, stacked
from unrace.virtual.cuda.state import CONTEXT, Part, State
from unrace.virtual.memory import STAND_IN_ADDRESS, Block, Place, host_bytes

_SPACING = 1 << 12
_PITCH_BYTES = 512
_MAPPED = 2  # Under unified addressing, all pinned memory is.


class HostBlock(Block):
    """Memory that the program touches as well.

    In another process, it is fetched for a launch and put back.
    """

    def __init__(
        self, state: State, address: int, size_bytes: int, place: Place, contents: Bytes | None = None
    ) -> None:
        self._is_shared = state.program.is_local and contents is None
        if self._is_shared:
            contents = host_bytes(address, size_bytes)
        super().__init__(size_bytes, address, contents)
        self._state, self.place, self.is_blank = state, place, False
        self.flags, self.is_registered = 0, False
        self._fetched: Bytes | None = None

    def follow(self) -> None:
        """The GPU is about to use it."""
        self._state.watch.follow(self, owns_pages=not self.is_registered)

    def contents(self) -> Bytes:
        self.follow()
        if self._fetched is None and not self._is_shared:
            self._fetched = np.frombuffer(self._state.program.read(self.address, self.size_bytes), np.uint8)
            self._contents[:] = self._fetched
            self._state.fetched.append(self.put_back)
        return self._contents

    def put_back(self) -> None:
        """Only the part that changed, since the program's other threads may have written the rest."""
        if len(changed := np.flatnonzero(self._fetched != self._contents)):
            first, last = int(changed[0]), int(changed[-1])
            self._state.program.write(self.address + first, self._contents[first : last + 1].tobytes())
        self._fetched = None

    def was_written(self, uncomputed: str | None, *, is_whole: bool = False) -> None:
        if uncomputed:  # No call will tell when the program looks at it.
            self._state.gpu.read(f"pinned or managed memory that holds {uncomputed}")


class Allocations(Part):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._memory, self._next_address, self._used_bytes = state.gpu.memory, STAND_IN_ADDRESS, 0
        self.on_release: Callable[[Block], None] = lambda _: None

    def new_address(self, size: int, alignment: int = _SPACING) -> int:
        """No address is used twice, so one that has been freed leads nowhere."""
        address = -(-self._next_address // alignment) * alignment
        self._next_address = address + size + _SPACING
        return address

    def new_block(self, size: int) -> Block:
        require(self._used_bytes + size <= self._card.memory_bytes, Status.OUT_OF_MEMORY)
        self.revive(block := Block(size, self.new_address(size)))
        return block

    def revive(self, block: Block) -> None:
        if self._memory.at(block.address) is not block:
            self._memory.add(block)
            self._used_bytes += block.size_bytes

    def release(self, block: Block) -> None:
        if self._memory.at(block.address) is not block:
            return
        self._memory.remove(block)
        self.on_release(block)
        if not isinstance(block, HostBlock):
            self._used_bytes -= block.size_bytes
            return
        self._state.watch.forget(block)
        if not block.is_registered:
            self._program.unmap(block.address, block.size_bytes)

    def starting_at(self, address: int) -> Block:
        if not isinstance(block := self._state.allocation_at(address), Block) or block.address != address:
            raise Refusal
        return block

    @answers("cudaMalloc")
    def allocate(self, result: int, size: int) -> None:
        self._state.rules.before_unsafe_call(self._state.thread)
        self._program.store("Q", result, size and self.new_block(size).address)

    @answers("cuMemAlloc")
    def allocate_some(self, result: int, size: int) -> None:
        require(size)
        self.allocate(result, size)

    @answers("cudaMallocPitch cuMemAllocPitch")
    def allocate_rows(self, result: int, pitch: int, width: int, rows: int) -> None:
        self._program.store("Q", pitch, padded := -(-width // _PITCH_BYTES) * _PITCH_BYTES)
        self.allocate(result, padded * rows)

    @answers("cudaMalloc3D")
    def allocate_slices(self, result: int, *words: int) -> None:
        width, rows, depth = stacked(words, 1)[:3]
        self.allocate_rows(result, result + 8, width, rows * depth)
        self._program.store("2Q", result + 16, width, rows)

    @answers("cudaMallocHost cuMemAllocHost", place=Place.PINNED)
    @answers("cudaMallocManaged cuMemAllocManaged", place=Place.MANAGED)
    def allocate_shared(self, result: int, size: int, flags: int = 0, *, place: Place) -> None:
        self._state.rules.before_unsafe_call(self._state.thread)
        self._program.store("Q", result, address := size and self._program.map(size))
        if size:
            self._memory.add(block := HostBlock(self._state, address, size, place))
            block.flags = flags

    @answers("cudaHostAlloc cuMemHostAlloc")
    def allocate_pinned(self, result: int, size: int, flags: Int) -> None:
        self.allocate_shared(result, size, flags, place=Place.PINNED)

    @answers("cudaHostGetFlags cuMemHostGetFlags")
    def pinned_flags(self, result: int, address: int) -> None:
        require((block := self._memory.at(address)) and block.place == Place.PINNED)
        self._program.store("I", result, getattr(block, "flags", 0) | _MAPPED)

    @answers("cudaHostRegister cuMemHostRegister")
    def register(self, address: int, size: int) -> None:
        require(size)
        ends = (self._memory.at(each) for each in (address, address + size - 1))
        require(not any(isinstance(each, HostBlock) for each in ends), Status.HOST_MEMORY_ALREADY_REGISTERED)
        self._memory.add(block := HostBlock(self._state, address, size, Place.PINNED))
        block.is_registered = True

    @answers("cudaHostUnregister cuMemHostUnregister")
    def unregister(self, address: int) -> None:
        require(getattr(self._memory.at(address), "is_registered", False), Status.HOST_MEMORY_NOT_REGISTERED)
        self._gpu.queues.timeline.synchronize()
        self.release(self.starting_at(address))

    @answers("cudaFree cuMemFree", is_pinned=False)
    @answers("cudaFreeHost cuMemFreeHost", is_pinned=True)
    def free(self, address: int, *, is_pinned: bool) -> None:
        if address:
            self._state.rules.before_unsafe_call(self._state.thread)
            block = self.starting_at(address)
            require((block.place == Place.PINNED) == is_pinned)
            require(not getattr(block, "is_registered", False))
            self._gpu.queues.timeline.synchronize()
            self.release(block)

    @answers("__unraceHostUses")
    def host_uses(self, address: int, size: int, writes: Int) -> int:
        """The forwarder's own call, as the program is about to use memory that may be protected."""
        if isinstance(block := self._memory.at(address) or self._memory.at(address & -PAGESIZE), HostBlock):
            self._state.watch.accessed(
                block, address, size, bool(writes), self._state.site(self._state.caller)
            )
        return isinstance(block, HostBlock)

    @answers("cudaMemAdvise cudaMemPrefetchAsync cuMemAdvise cuMemPrefetchAsync cudaStreamAttachMemAsync")
    @answers("cudaMemPrefetchBatchAsync cuMemPrefetchBatchAsync cuStreamAttachMemAsync cuPointerSetAttribute")
    def change_nothing(self) -> None:
        """These only tune."""

    @answers("cudaHostGetDevicePointer cuMemHostGetDevicePointer")
    def device_pointer(self, result: int, address: int) -> None:
        require((found := self._memory.at(address)) and found.place in (Place.PINNED, Place.MANAGED))
        self._program.store("Q", result, address)

    @answers("cudaMemGetInfo cuMemGetInfo")
    def describe(self, free: int, total: int) -> None:
        self._program.store("Q", free, self._card.memory_bytes - self._used_bytes)
        self._program.store("Q", total, self._card.memory_bytes)

    @answers("cuMemGetAddressRange")
    def extent(self, start: int, size: int, address: int) -> None:
        if (allocation := self._memory.at(address)) is None:
            raise Refusal(Status.NOT_FOUND)
        self._program.store("Q", start, allocation.address)
        self._program.store("Q", size, allocation.size_bytes)

    @answers("cudaPointerGetAttributes")
    def pointer_attributes(self, result: int, address: int) -> None:
        kind = allocation.place if (allocation := self._memory.at(address)) else 0
        self._program.store(
            "2i2Q", result, kind, 0 if kind else -2, address * bool(kind), address * (kind != Place.DEVICE)
        )

    @answers("cuPointerGetAttribute")
    def pointer_attribute(self, result: int, attribute: Int, address: int) -> None:
        if (allocation := self._memory.at(address)) is None or allocation.place == Place.PAGEABLE:
            raise Refusal
        kind = allocation.place
        known = {  # by CUpointer_attribute
            1: ("Q", CONTEXT),
            2: ("i", min(kind, Place.DEVICE)),
            **dict.fromkeys((3, 4), ("Q", address)),
            8: ("i", kind == Place.MANAGED),
            9: ("i", 0),
            11: ("Q", allocation.address),
            12: ("Q", allocation.size_bytes),
        }
        if attribute not in known:
            raise NotImplementedError(f"pointer attribute {attribute} is not known")
        self._program.store(known[attribute][0], result, known[attribute][1])

    @answers("cuPointerGetAttributes")
    def several_pointer_attributes(self, count: Int, attributes: int, results: int, address: int) -> None:
        pairs = zip(
            self._program.load(f"{count}i", attributes), self._program.load(f"{count}Q", results), strict=True
        )
        for attribute, result in pairs:
            if (found := self._memory.at(address)) and found.place != Place.PAGEABLE:
                self.pointer_attribute(result, attribute, address)
            else:
                self._program.store("i", result, 0)
