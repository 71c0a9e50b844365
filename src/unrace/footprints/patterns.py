"""The exact bytes that an instruction touches, thread by thread."""

from functools import cached_property

import numpy as np

from unrace.model.threads import Indices, from_flags

ByteMask = int  # bit b stands for the byte at offset b


class Pattern:
    """Pieces of `size` bytes, each touched by one thread. The lowest starts at 0, so accesses that
    differ only in their base address share a pattern and everything computed from it."""

    def __init__(self, threads: Indices, starts: Indices, size: int) -> None:
        self.threads = threads
        self.starts = starts
        self.size = size
        # For an MMA's A: the thread, or the lane of tensor memory, that gets each piece's results.
        self.rows: Indices | None = None
        self.span = int(starts.max()) + size if len(starts) else 0

    @cached_property
    def bits(self) -> ByteMask:
        """A bit for each byte touched."""
        size = self.size
        if len(self.starts) <= 4 or self.stray_bits & (size - 1) or size & (size - 1):
            piece, bits = (1 << size) - 1, 0
            for start in set(self.starts.tolist()):
                bits |= piece << start
            return bits
        if size >= 8:
            packed = np.zeros((self.span // size, size // 8), np.uint8)
            packed[self.starts // size] = 0xFF
            return int.from_bytes(packed.tobytes(), "little")
        flags = np.zeros(self.span, np.uint8)
        flags.view(f"u{size}")[self.starts // size] = 256**size - 1
        return from_flags(flags)

    @cached_property
    def stray_bits(self) -> int:
        """Every bit that is set in some start, which bounds their alignment."""
        return int(np.bitwise_or.reduce(self.starts))

    @cached_property
    def repeats_bytes(self) -> bool:
        return len(self.starts) > 1 and self.bits.bit_count() < len(self.starts) * self.size

    @cached_property
    def _sorted(self) -> tuple[Indices, Indices]:
        order = np.argsort(self.starts, kind="stable")
        return order, self.starts[order]

    def common_bytes(self, other: "Pattern", distance: int) -> ByteMask:
        """The bytes that both touch when `other` starts `distance` further on, counted from the later one."""
        if distance >= 0:
            return self.bits >> distance & other.bits
        return other.bits >> -distance & self.bits

    def overlapping_pieces(self, other: "Pattern", distance: int) -> tuple[Indices, Indices]:
        """Every pair of a piece of ours and a piece of `other` with a byte in common, as two index arrays."""
        order, ours = self._sorted
        theirs = other.starts + distance
        first = np.searchsorted(ours, theirs - self.size, "right")
        counts = np.searchsorted(ours, theirs + other.size, "left") - first
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        return order[np.repeat(first, counts) + within], np.repeat(np.arange(len(theirs)), counts)


class Patterns:
    """Makes equal patterns one object."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, bytes, int], Pattern] = {}

    def place(self, threads: Indices, addresses: Indices, size: int) -> tuple[Pattern, int]:
        """The pattern of these pieces, and its base address."""
        base = int(addresses.min())
        starts = addresses - base
        key = (threads.tobytes(), starts.tobytes(), size)
        if key not in self._known:
            self._known[key] = Pattern(threads, starts, size)
        return self._known[key], base
