"""The absent GPU's allocations. Each is host memory, which kernels change in place."""

import bisect
import ctypes
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import TYPE_CHECKING, Protocol

from unrace.sources.tensors import MAX_CONTENTS_BYTES
from unrace.streams.timeline import History

if TYPE_CHECKING:
    from unrace.executor.memory import Bytes

# Device addresses start here. Linux maps nothing nearby, and no two sizes side by side spell it.
STAND_IN_ADDRESS = 0xB5A7C3 << 32
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def pages(size_bytes: int) -> mmap.mmap:
    """Zeros that take no memory until they are touched.

    Being shared, they do not count against `ulimit -d`.
    """
    return mmap.mmap(-1, size_bytes, flags=mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | _NO_RESERVE)


def host_bytes(address: int, size_bytes: int) -> "Bytes":
    """This process's own memory, in place."""
    import numpy as np

    return np.frombuffer(memoryview((ctypes.c_char * size_bytes).from_address(address)), np.uint8)


class Place(IntEnum):
    """As `cudaMemoryType` numbers them."""

    PAGEABLE, PINNED, DEVICE, MANAGED = range(4)


class Allocation(Protocol):
    @property
    def place(self) -> Place: ...

    @property
    def address(self) -> int: ...

    @property
    def size_bytes(self) -> int: ...

    @property
    def history(self) -> History: ...

    @property
    def uncomputed(self) -> str | None:
        """What it should hold and does not, such as "the output of matmul, which was not executed"."""

    def contents(self) -> "Bytes": ...

    def known_contents(self) -> bytes | None:
        """All of it, if it is small, has been written and was computed."""

    def was_written(self, uncomputed: str | None, *, is_whole: bool = False) -> None:
        """A kernel may have changed it; or would have, had it been executed."""


class Memory:
    """Finds the allocation that an address lies in.

    `others` yield allocations that come and go by themselves: the tensors whose address the program has
    taken.
    """

    def __init__(self) -> None:
        self.others: list[Callable[[], Iterable[Allocation]]] = []
        self._by_start: dict[int, Allocation] = {}
        self._starts: list[int] = []

    def __iter__(self) -> Iterator[Allocation]:
        yield from list(self._by_start.values())
        yield from (allocation for source in self.others for allocation in source())

    def add(self, allocation: Allocation) -> None:
        self._by_start[allocation.address] = allocation
        bisect.insort(self._starts, allocation.address)

    def remove(self, allocation: Allocation) -> None:
        del self._by_start[allocation.address]
        del self._starts[bisect.bisect_left(self._starts, allocation.address)]

    def at(self, address: int) -> Allocation | None:
        position = bisect.bisect_right(self._starts, address)
        nearest = [self._by_start[self._starts[position - 1]]] if position else []
        for candidates in (lambda: nearest, *self.others):
            for allocation in candidates():
                if 0 <= address - allocation.address < allocation.size_bytes:
                    return allocation
        return None


class Block:
    """Memory of its own, at `address` for kernels; by default, where it lies on the host."""

    place = Place.DEVICE

    def __init__(self, size_bytes: int, address: int | None = None, contents: "Bytes | None" = None) -> None:
        import numpy as np

        from unrace.executor import allocate

        if contents is None:
            contents = (
                np.frombuffer(pages(size_bytes), np.uint8)
                if size_bytes > MAX_CONTENTS_BYTES
                else allocate(size_bytes)
            )
        self._contents = contents
        self.size_bytes, self.address = size_bytes, address or contents.ctypes.data
        self.history = History()
        self.uncomputed: str | None = None
        self.is_blank = True

    def contents(self) -> "Bytes":
        return self._contents

    def known_contents(self) -> bytes | None:
        is_known = not self.uncomputed and not self.is_blank
        return self.contents().tobytes() if is_known and self.size_bytes <= MAX_CONTENTS_BYTES else None

    def was_written(self, uncomputed: str | None, *, is_whole: bool = False) -> None:
        self.uncomputed, self.is_blank = uncomputed if is_whole else uncomputed or self.uncomputed, False
