"""Blackwell's tensor memory: allocation, and the cells that each operation touches (PTX ISA 9.7.16).

A cell's number is its column times 128 plus its lane, so that a range of columns is one interval.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LANES = 128
COLUMNS = 512
PIECE_LANES = 16

# For tcgen05.ld and st: lanes, and columns for each repetition.
TRANSFER_SHAPES = {
    "32x32b": (32, 1),
    "16x64b": (16, 2),
    "16x128b": (16, 4),
    "16x256b": (16, 8),
    "16x32bx2": (16, 1),
}
# For tcgen05.cp: rows of shared memory, and bytes in each.
COPY_SHAPES = {
    "128x256b": (128, 32),
    "4x256b": (4, 32),
    "128x128b": (128, 16),
    "64x128b": (64, 16),
    "32x128b": (32, 16),
}
_ELEMENT_BYTES = {"f16": 2, "tf32": 4}
_ALL_LANES = tuple(range(0, LANES, PIECE_LANES))


class Block(NamedTuple):
    """`lanes` holds the first lane of each piece of 16."""

    lanes: tuple[int, ...]
    column: int
    columns: int

    def cells(self) -> NDArray[np.int64]:
        columns = np.arange(self.column, self.column + self.columns)[:, None]
        return (columns * LANES + np.array(self.lanes)).ravel()


class MmaShape(NamedTuple):
    """One CTA's share of a product: it holds `rows` of A and D, and `b_rows` of B."""

    rows: int
    columns: int
    b_rows: int
    a_bytes: int
    b_bytes: int
    element_bytes: int
    a_mn_major: bool
    b_mn_major: bool


def split_address(address: int) -> tuple[int, int]:
    """Lane and column."""
    return address >> 16 & 0xFFFF, address & 0xFFFF


def mma_shape(descriptor: int, kind: str, ctas: int) -> MmaShape:
    """Reads an instruction descriptor."""
    block_scaled = kind.startswith("mx")
    m = (descriptor >> 27 & 3) << 7 if block_scaled else (descriptor >> 24 & 0x1F) << 4
    n = (descriptor >> 17 & 0x3F) << 3
    a_bytes = 48 if kind.startswith("mxf4") and descriptor >> 31 & 1 else 32
    b_bytes = a_bytes * (2 if descriptor & 4 else 1)
    transposed = bool(descriptor >> 15 & 1), bool(descriptor >> 16 & 1)
    return MmaShape(m // ctas, n, n // ctas, a_bytes, b_bytes, _ELEMENT_BYTES.get(kind, 1), *transposed)


def matrix_block(address: int, rows: int, columns: int, *, folded: bool) -> Block:
    """Where a matrix lies. With fewer than 128 rows it takes half of each warp's lanes, or, if `folded`,
    all lanes and fewer columns."""
    lane, column = split_address(address)
    if rows < LANES and not folded:
        return Block(tuple(range(lane, LANES, 32)), column, columns)
    return Block(_ALL_LANES, column, max(1, columns * min(rows, LANES) // LANES))


def whole_columns(address: int, columns: int) -> Block:
    return Block(_ALL_LANES, split_address(address)[1], columns)


@dataclass(eq=False)
class Allocator:
    """`taken` has a bit for each column. `owners` maps an allocation's first column to who made it."""

    taken: int = 0
    relinquished: bool = False
    owners: dict[int, Any] = field(default_factory=dict)

    def allocate(self, columns: int, owner: Any) -> int | None:
        for first in range(0, COLUMNS - columns + 1, 32):
            if not self.taken >> first & (1 << columns) - 1:
                self.taken |= (1 << columns) - 1 << first
                self.owners[first] = owner
                return first
        return None

    def holds(self, first: int, columns: int) -> bool:
        return not ~self.taken >> first & (1 << columns) - 1

    def free(self, first: int, columns: int) -> None:
        self.taken &= ~((1 << columns) - 1 << first)

    def leaked(self) -> list[Any]:
        return [owner for first, owner in self.owners.items() if self.taken >> first & 1]


def is_allocation_size(columns: int) -> bool:
    return 32 <= columns <= COLUMNS and not columns & columns - 1
