"""Global memory: the caller's arrays, each at a device address. Nothing outside them is ever touched."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unrace.ir.arithmetic.lanes import UNSIGNED, Lanes
from unrace.model.errors import InputError

Bytes = NDArray[np.uint8]
Finder = Callable[[int], tuple[int, Bytes] | None]

# The dtype that moves this many bytes as one element.
UNITS: dict[int, np.dtype[Any]] = UNSIGNED | {size: np.dtype(f"V{size}") for size in (16, 32, 64, 128)}
_ALIGNMENT = 1024


def allocate(size_bytes: int, initial: bytes | Bytes | None = None) -> Bytes:
    """Aligned as a GPU's allocations are, and zero beyond `initial`."""
    padded = np.zeros(size_bytes + _ALIGNMENT, np.uint8)
    array = padded[-padded.ctypes.data % _ALIGNMENT :][:size_bytes]
    if initial is not None:
        array[: len(initial)] = np.frombuffer(initial, np.uint8)[:size_bytes]
    return array


class Region:
    def __init__(self, name: str, address: int, array: Bytes) -> None:
        self.name, self.address, self.array = name, address, array
        self.end = address + array.size
        self._cells: dict[int, tuple[Lanes, Lanes]] = {}

    def cells(self, size: int) -> tuple[Lanes, Lanes]:
        """The aligned pieces of this size, and the address of the first."""
        if size not in self._cells:
            rest = self.array[-self.address % size :]
            cells = rest[: rest.size // size * size].view(UNITS[size])
            self._cells[size] = cells, np.uint64(self.address + -self.address % size)
        return self._cells[size]


class DeviceMemory:
    """`find` is asked for an address in no added array, and may give the start and bytes of its
    allocation.
    """

    def __init__(self, find: Finder | None = None) -> None:
        self.named: dict[str, Region] = {}
        self._find = find
        self.regions: list[Region] = []

    @property
    def arrays(self) -> dict[str, Bytes]:
        return {name: region.array for name, region in self.named.items()}

    def add(self, name: str, array: Bytes, address: int | None = None) -> int:
        """Kernels change the array in place. Gives its device address, by default its address in the host."""
        if array.dtype != np.uint8 or array.ndim != 1 or not array.flags.c_contiguous:
            raise InputError(f"the storage of {name} must be a flat, contiguous array of uint8")
        if name in self.named:
            self.remove(name)
        self.named[name] = self._insert(name, array.ctypes.data if address is None else address, array)
        return self.named[name].address

    def remove(self, name: str) -> None:
        self.regions.remove(self.named.pop(name))

    def region_at(self, address: int) -> Region | None:
        nearest = self.below(address)
        if nearest and address < nearest.end:
            return nearest
        covering = (region for region in self.regions if region.address <= address < region.end)
        if region := next(covering, None):
            return region
        found = self._find(address) if self._find else None
        if found is None or not 0 <= address - found[0] < found[1].size:
            return None
        return self._insert(f"the allocation at {found[0]:#x}", *found)

    def below(self, address: int) -> Region | None:
        index = bisect_right(self.regions, address, key=lambda region: region.address)
        return self.regions[index - 1] if index else None

    def describe(self, address: int) -> str:
        """Where a stray address lies."""
        nearest = min(
            self.regions, key=lambda each: max(each.address - address, address - each.end), default=None
        )
        if nearest is None or abs(address - nearest.address) > max(1 << 32, 2 * nearest.array.size):
            return f"address {address:#x}, which is in no buffer"
        return f"byte {address - nearest.address} of {nearest.name}, which has {nearest.array.size}"

    def _insert(self, name: str, address: int, array: Bytes) -> Region:
        region = Region(name, address, array)
        self.regions.append(region)
        self.regions.sort(key=lambda each: (each.address, each.end))
        return region
