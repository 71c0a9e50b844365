"""The contents of shared, tensor and local memory while data is followed."""

from collections.abc import Hashable

import numpy as np

from unrace.checker.judging.dataflow.domain import Array, Bytes
from unrace.hardware.tensor_memory import COLUMNS, LANES
from unrace.model.threads import Indices
from unrace.ordering.events import Access, Space

CELL_BYTES = 4
TENSOR_BYTES = LANES * COLUMNS * CELL_BYTES


class Memories:
    """Each is an array by row and byte. Every byte starts as `blank`."""

    def __init__(self, rows: int, blank: int, sizes: dict[str, int]) -> None:
        self.rows, self.blank, self.sizes = rows, blank, sizes | {"tensor": TENSOR_BYTES}
        self._arrays: dict[Hashable, Array] = {}

    def of(self, space: str, owner: int) -> Array:
        if (space, owner) not in self._arrays:
            self._arrays[space, owner] = np.full((self.rows, self.sizes[space] + 1), self.blank, np.uint8)
        return self._arrays[space, owner]

    def places(self, space: str, starts: Indices, size: int) -> Indices:
        """By piece and byte. What is out of bounds, and has been reported, goes to a spare byte."""
        return np.clip(starts[:, None] + np.arange(size), -1, self.sizes[space])

    def under(self, access: Access) -> tuple[Array, Indices]:
        """The memory of an access, and its places there."""
        space, unit = ("tensor", CELL_BYTES) if access.kind.space == Space.TENSOR else ("shared", 1)
        starts = (access.pattern.starts + access.base) * unit
        return self.of(space, access.owner), self.places(space, starts, access.pattern.size * unit)

    def read(self, access: Access) -> Bytes:
        """By row, piece and byte."""
        memory, places = self.under(access)
        return memory[:, places]

    def hold_only(self, one: int, other: int) -> bool:
        return all(((array == one) | (array == other)).all() for array in self._arrays.values())

    def is_clear(self, access: Access) -> bool:
        """Whether all the bytes in its range are zero."""
        space, unit = ("tensor", CELL_BYTES) if access.kind.space == Space.TENSOR else ("shared", 1)
        memory = self.of(space, access.owner)
        return not memory[:, access.base * unit : (access.base + access.pattern.span) * unit].any()
