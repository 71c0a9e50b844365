"""Device, pinned and managed memory."""

import numpy as np

from unrace.executor.memory import Bytes
from unrace.streams.uses import View
from unrace.virtual.cuda.calls import Int, Refusal, Status, answers, require
from unrace.virtual.cuda.state import CONTEXT, Part, State
from unrace.virtual.memory import STAND_IN_ADDRESS, Allocation, Block, host_bytes

_SPACING = 1 << 12
_PITCH_BYTES = 512
_HOST, _DEVICE, MANAGED = 1, 2, 3  # cudaMemoryType


class HostBlock(Block):
    """Memory that the program touches as well.

    In another process, it is fetched for a launch and put back.
    """

    def __init__(
        self, state: State, address: int, size_bytes: int, kind: int, contents: Bytes | None = None
    ) -> None:
        self._is_shared = state.program.is_local and contents is None
        if self._is_shared:
            contents = host_bytes(address, size_bytes)
        super().__init__(size_bytes, address, contents)
        self._state, self.kind, self.is_blank = state, kind, False
        self._fetched: Bytes | None = None

    def contents(self) -> Bytes:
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

    @answers("cudaMalloc cudaMallocAsync cudaMallocFromPoolAsync cuMemAllocAsync cuMemAllocFromPoolAsync")
    def allocate(self, result: int, size: int) -> None:
        """No address is used twice, so one that has been freed leads nowhere."""
        require(self._used_bytes + size <= self._card.memory_bytes, Status.OUT_OF_MEMORY)
        self._program.store("Q", result, size and self._next_address)
        if size:
            self._memory.add(Block(size, self._next_address))
            self._next_address += (size // _SPACING + 2) * _SPACING
            self._used_bytes += size

    @answers("cuMemAlloc")
    def allocate_some(self, result: int, size: int) -> None:
        require(size)
        self.allocate(result, size)

    @answers("cudaMallocPitch cuMemAllocPitch")
    def allocate_rows(self, result: int, pitch: int, width: int, rows: int) -> None:
        self._program.store("Q", pitch, padded := -(-width // _PITCH_BYTES) * _PITCH_BYTES)
        self.allocate(result, padded * rows)

    @answers("cudaMallocHost cudaHostAlloc cuMemAllocHost cuMemHostAlloc", kind=_HOST)
    @answers("cudaMallocManaged cuMemAllocManaged", kind=MANAGED)
    def allocate_shared(self, result: int, size: int, *, kind: int) -> None:
        self._program.store("Q", result, address := size and self._program.map(size))
        if size:
            self._memory.add(HostBlock(self._state, address, size, kind))

    @answers("cudaHostRegister cuMemHostRegister")
    def register(self, address: int, size: int) -> None:
        require(size)
        self._memory.add(HostBlock(self._state, address, size, _HOST))

    @answers("cudaHostUnregister cuMemHostUnregister")
    def unregister(self, address: int) -> None:
        self._memory.remove(self._starting_at(address))

    @answers("cudaFree cudaFreeHost cuMemFree cuMemFreeHost")
    def free(self, address: int) -> None:
        if address:
            self._gpu.queues.timeline.synchronize()
            self._release(self._starting_at(address))

    @answers("cudaFreeAsync cuMemFreeAsync")
    def free_in_order(self, address: int, stream: int) -> None:
        """It counts as a write, since the memory may be handed out again at once."""
        if (on := self._state.stream(stream)) not in self._gpu.queues.captures and address:
            block = self._starting_at(address)
            self._state.touch(on, self._state.call, [(block, View(0, (block.size_bytes,)), True)])
            self._release(block)

    @answers("cudaDeviceGetDefaultMemPool cudaDeviceGetMemPool cuDeviceGetDefaultMemPool")
    @answers("cuDeviceGetMemPool")
    @answers("cudaMemPoolCreate cuMemPoolCreate")
    def pool(self, result: int) -> None:
        self._state.handle("a pool", result)

    @answers("cudaMemAdvise cudaMemPrefetchAsync cuMemAdvise cuMemPrefetchAsync cudaStreamAttachMemAsync")
    @answers("cudaMemPoolSetAttribute cuMemPoolSetAttribute cudaMemPoolTrimTo cuMemPoolTrimTo")
    @answers("cudaMemPoolDestroy cuMemPoolDestroy cuStreamAttachMemAsync cuPointerSetAttribute")
    def change_nothing(self) -> None:
        """These only tune."""

    @answers("cudaHostGetDevicePointer cuMemHostGetDevicePointer")
    def device_pointer(self, result: int, address: int) -> None:
        require(isinstance(self._memory.at(address), HostBlock))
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
        kind = getattr(allocation, "kind", _DEVICE) if (allocation := self._memory.at(address)) else 0
        self._program.store(
            "2i2Q", result, kind, 0 if kind else -2, address * bool(kind), address * (kind != _DEVICE)
        )

    @answers("cuPointerGetAttribute")
    def pointer_attribute(self, result: int, attribute: Int, address: int) -> None:
        if (allocation := self._memory.at(address)) is None:
            raise Refusal
        kind = getattr(allocation, "kind", _DEVICE)
        known = {  # by CUpointer_attribute
            1: ("Q", CONTEXT),
            2: ("i", min(kind, _DEVICE)),
            **dict.fromkeys((3, 4), ("Q", address)),
            8: ("i", kind == MANAGED),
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
            if self._memory.at(address):
                self.pointer_attribute(result, attribute, address)
            else:
                self._program.store("i", result, 0)

    def _starting_at(self, address: int) -> Block:
        if not isinstance(block := self._memory.at(address), Block) or block.address != address:
            raise Refusal
        return block

    def _release(self, block: Allocation) -> None:
        self._memory.remove(block)
        if isinstance(block, HostBlock):
            self._program.unmap(block.address, block.size_bytes)
        else:
            self._used_bytes -= block.size_bytes
