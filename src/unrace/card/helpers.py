"""Launchers for the kernels in helpers.ptx."""

import struct
from collections.abc import Sequence
from pathlib import Path

from unrace.card.driver import Driver
from unrace.sources.cuda.shapes import Shape

_MAX_RANGES = 4096
_SCRATCH_BYTES = 256 << 20  # larger than any L2 cache, and a power of two


class Helpers:
    """Belongs to the context that is current when it is made."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.device = driver.device()
        module = driver.load(Path(__file__).with_suffix(".ptx").read_bytes())
        self._digest = driver.function(module, "digest")
        self._scrub = driver.function(module, "scrub", self.device.max_smem_bytes)
        self._compete = driver.function(module, "compete")
        driver.prefer_shared_memory(self._compete)
        self._totals = driver.allocate(8 * _MAX_RANGES)
        self._scratch = self._late_copy = 0

    def digests(self, ranges: Sequence[tuple[int, int]], stream: int = 0) -> tuple[int, ...]:
        """A 64-bit hash of each (address, size) of device memory, once `stream` has drained."""
        if not ranges:
            return ()
        self.driver.clear(self._totals, 8 * len(ranges), stream)
        for slot, (address, size_bytes) in enumerate(ranges):
            ctas = min(size_bytes // 16384 + 1, 8 * self.device.sm_count)
            shape = Shape((ctas, 1, 1), (256, 1, 1))
            self.driver.launch(self._digest, shape, (address, size_bytes, self._totals + 8 * slot), stream)
        return struct.unpack(f"<{len(ranges)}Q", self.driver.read(self._totals, 8 * len(ranges), stream))

    def scrub_shared_memory(self) -> None:
        size_bytes = self.device.max_smem_bytes
        shape = Shape((self.device.sm_count, 1, 1), (256, 1, 1), size_bytes)
        self.driver.launch(self._scrub, shape, (size_bytes,))

    def evict_cache(self) -> None:
        self.driver.clear(self._scratch_memory(), _SCRATCH_BYTES)

    def compete(self, nanoseconds: int, stream: int) -> None:
        shape = Shape((self.device.sm_count, 1, 1), (128, 1, 1))
        self.driver.launch(
            self._compete, shape, (self._scratch_memory(), _SCRATCH_BYTES, nanoseconds), stream
        )

    def write_late(self, address: int, size_bytes: int, source: int) -> None:
        """Clears a buffer, and queues a kernel that lets the next one start well before it fills it."""
        if not self._late_copy:
            module = self.driver.load(Path(__file__).with_name("late_copy.ptx").read_bytes())
            self._late_copy = self.driver.function(module, "late_copy")
            self.driver.prefer_shared_memory(self._late_copy)
        self.driver.clear(address, size_bytes)
        shape = Shape((self.device.sm_count, 1, 1), (128, 1, 1))
        self.driver.launch(self._late_copy, shape, (address, source, size_bytes))

    def _scratch_memory(self) -> int:
        self._scratch = self._scratch or self.driver.allocate(_SCRATCH_BYTES)
        return self._scratch
