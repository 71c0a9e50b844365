"""Sets of threads of one CTA, as integers with a bit for each thread."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

WARP = 32
WARPGROUP = 128
WARP_MASK = (1 << WARP) - 1

ThreadMask = int  # bit t stands for thread t of a CTA
Indices = NDArray[np.int64]


@lru_cache(maxsize=4096)
def members(mask: ThreadMask) -> Indices:
    raw = np.frombuffer(mask.to_bytes((mask.bit_length() + 7) // 8, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(raw, bitorder="little"))


def from_flags(flags: NDArray[np.generic]) -> ThreadMask:
    """The set of positions at which `flags` is not zero."""
    return int.from_bytes(np.packbits(flags != 0, bitorder="little").tobytes(), "little")


def from_members(threads: Indices) -> ThreadMask:
    return from_flags(np.bincount(threads))


def lowest(mask: ThreadMask) -> int:
    return (mask & -mask).bit_length() - 1


def ones(mask: ThreadMask) -> Iterator[int]:
    while mask:
        yield lowest(mask)
        mask &= mask - 1


@lru_cache(maxsize=4096)
def warps_of(mask: ThreadMask) -> tuple[int, ...]:
    count = -(-mask.bit_length() // WARP)
    return tuple(warp for warp in range(count) if mask >> warp * WARP & WARP_MASK)


@lru_cache(maxsize=4096)
def rounded_out(mask: ThreadMask, width: int) -> ThreadMask:
    """Every thread of each warp, or warpgroup, that has a thread in `mask`."""
    unit = (1 << width) - 1
    return sum(unit << start for start in range(0, mask.bit_length(), width) if mask >> start & unit)
