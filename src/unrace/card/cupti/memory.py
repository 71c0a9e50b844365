"""The card's memory as one launch finds it."""

import bisect
import sys
from functools import cached_property

from unrace.card.driver import Driver


class CardMemory:
    def __init__(self, driver: Driver) -> None:
        self._driver, self.read = driver, driver.read

    def allocation(self, address: int) -> tuple[int, int] | None:
        position = bisect.bisect_right(self._torch_blocks, (address, sys.maxsize))
        found = self._torch_blocks[position - 1] if position else None
        return found if found and address < sum(found) else self._driver.allocation(address)

    @cached_property
    def _torch_blocks(self) -> list[tuple[int, int]]:
        """torch carves many tensors out of one of the driver's allocations."""
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda is None or not cuda.is_initialized() or cuda.get_allocator_backend() != "native":
            return []
        blocks = (block for segment in cuda.memory_snapshot() for block in segment["blocks"])
        return sorted(
            (each["address"], each["requested_size"])
            for each in blocks
            if each["state"] == "active_allocated"
        )
