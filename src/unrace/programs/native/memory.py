"""The absent GPU's memory. Small allocations keep what the host put there until a kernel may write them."""

import bisect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from unrace.programs.native.channel import Channel, Refusal, Status
from unrace.sources.cuda.arguments import STAND_IN_ADDRESS
from unrace.sources.tensors import MAX_CONTENTS_BYTES

_SPACING = 1 << 12


@dataclass(eq=False)
class Block:
    """`data` is None if the block is large, or lies in the program. A GPU would differ if it `is_stale`."""

    address: int
    size: int
    is_host: bool
    data: bytearray | None
    is_stale: bool = False
    is_set: bool = False


class Memory:
    """`on_read` is told how the program came by a made-up value. The public methods are the runtime's."""

    def __init__(self, program: Channel, capacity: int, on_read: Callable[[str], None]) -> None:
        self._program, self._capacity, self._on_read = program, capacity, on_read
        self._blocks: dict[int, Block] = {}
        self._starts: list[int] = []
        self._next_address = STAND_IN_ADDRESS
        self._used = 0

    def calls(self) -> Mapping[str, Callable[..., int | None]]:
        return {
            **dict.fromkeys(("cudaMalloc", "cudaMallocAsync"), self._allocate),
            **dict.fromkeys(("cudaMallocHost", "cudaHostAlloc", "cudaMallocManaged"), self._allocate_host),
            **dict.fromkeys(("cudaFree", "cudaFreeAsync", "cudaFreeHost"), self._free),
            **dict.fromkeys(("cudaMemcpy", "cudaMemcpyAsync"), self.copy),
            **dict.fromkeys(("cudaMemcpy2D", "cudaMemcpy2DAsync"), self._copy_rows),
            **dict.fromkeys(("cudaMemset", "cudaMemsetAsync"), self._fill),
            **{
                f"cuMemsetD{8 * width}{suffix}": partial(self._fill, width=width)
                for width in (1, 2, 4)
                for suffix in ("_v2", "Async")
            },
            "cudaHostGetDevicePointer": lambda result, host: self._program.store("Q", result, host),
            "cudaMemGetInfo": self._describe,
        }

    def block_at(self, address: int) -> Block | None:
        position = bisect.bisect_right(self._starts, address)
        block = self._blocks[self._starts[position - 1]] if position else None
        return block if block and address < block.address + block.size else None

    def allocation(self, address: int) -> tuple[int, int] | None:
        block = self.block_at(address)
        return (block.address, block.size) if block else None

    def read(self, address: int, size: int, stream: int = 0) -> bytes | None:
        """A whole block's contents, if they are known."""
        block = self._blocks[address]
        if block.is_stale or size > MAX_CONTENTS_BYTES:
            return None
        if block.is_host:
            return self._program.read(address, size)
        return bytes(block.data) if block.data is not None and block.is_set else None

    def device_contents(self) -> dict[Block, bytes | None]:
        blocks = (block for block in self._blocks.values() if not block.is_host)
        return {block: self.read(block.address, block.size) for block in blocks}

    def reserve(self, size: int) -> Block:
        address = self._next_address
        self._next_address += (size // _SPACING + 2) * _SPACING
        return self._add(Block(address, size, False, bytearray(size) if size <= MAX_CONTENTS_BYTES else None))

    def spoil(self, blocks: Iterable[Block], writer: str) -> None:
        for block in blocks:
            block.is_stale = True
            if block.is_host:  # No call will tell when the program looks at it.
                self._on_read(f"pinned or managed memory that {writer} writes")

    def behind_stored_pointers(self, arguments: Iterable[Block]) -> set[Block]:
        """What a pointer in memory may lead to: all but those `arguments` whose address is stored nowhere."""
        pointed_at = set()
        for block in self._blocks.values():
            if data := self.read(block.address, block.size):
                words = np.frombuffer(data, "<u8", len(data) // 8)
                inside = (words >= self._starts[0]) & (words < self._starts[-1] + self._capacity)
                pointed_at |= {self.block_at(word) for word in np.unique(words[inside]).tolist()}
        return set(self._blocks.values()) - (set(arguments) - pointed_at)

    def copy(self, target: int, source: int, size: int) -> None:
        if not size:
            return
        into, origin = self._holding(target, size), self._holding(source, size)
        is_stale = bool(origin and (origin.is_stale or (origin.data is None and not origin.is_host)))
        is_kept = into is None or into.is_host or into.data is not None
        if is_kept and (origin is None or origin.is_host):
            if into and into.data is not None:
                _put(into, target, self._program.read(source, size))
            else:
                self._program.move(target, source, size)
        elif is_kept and origin and origin.data is not None:
            data = bytes(origin.data[source - origin.address :][:size])
            _put(into, target, data) if into and into.data is not None else self._program.write(target, data)
        if into:
            _note_write(into, size, is_stale)
        if is_stale and (into is None or into.is_host):
            self._on_read(f"{size} bytes copied from the device")

    def _copy_rows(self, target: int, pitch: int, source: int, its_pitch: int, width: int, rows: int) -> None:
        for row in range(rows):
            self.copy(target + row * pitch, source + row * its_pitch, width)

    def _fill(self, target: int, value: int, count: int, *, width: int = 1) -> None:
        if not (size := count * width):
            return
        if (block := self._holding(target, size)) is None:
            raise Refusal(Status.cudaErrorInvalidValue)
        element = value.to_bytes(8, "little")[:width]
        if block.is_host:
            self._program.write(target, element * count)
        elif block.data is not None:
            _put(block, target, element * count)
        _note_write(block, size, is_stale=False)

    def _holding(self, address: int, size: int) -> Block | None:
        """None for the program's ordinary memory."""
        block = self.block_at(address)
        if (
            address + size > block.address + block.size
            if block
            else STAND_IN_ADDRESS <= address < self._next_address
        ):
            raise Refusal(Status.cudaErrorInvalidValue)
        return block

    def _allocate(self, result: int, size: int) -> None:
        if self._used + size > self._capacity:
            raise Refusal(Status.cudaErrorMemoryAllocation)
        self._program.store("Q", result, size and self.reserve(size).address)

    def _allocate_host(self, result: int, size: int) -> None:
        address = size and self._add(Block(self._program.map(size), size, True, None)).address
        self._program.store("Q", result, address)

    def _add(self, block: Block) -> Block:
        self._blocks[block.address] = block
        self._used += 0 if block.is_host else block.size
        bisect.insort(self._starts, block.address)
        return block

    def _free(self, address: int) -> None:
        if not address:
            return
        if (block := self._blocks.pop(address, None)) is None:
            raise Refusal(Status.cudaErrorInvalidValue)
        self._starts.remove(address)
        if block.is_host:
            self._program.unmap(address, block.size)
        else:
            self._used -= block.size

    def _describe(self, free: int, total: int) -> None:
        self._program.store("Q", free, self._capacity - self._used)
        self._program.store("Q", total, self._capacity)


def _put(block: Block, address: int, data: bytes) -> None:
    assert block.data is not None
    start = address - block.address
    block.data[start : start + len(data)] = data


def _note_write(block: Block, size: int, is_stale: bool) -> None:
    block.is_stale = is_stale or (block.is_stale and size < block.size)
    block.is_set = True
