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
CELL_BYTES = 4
SHIFTED_COLUMNS = 8  # tcgen05.shift moves rows of 32 bytes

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
    """`lanes` holds the first lane of each piece of `height`."""

    lanes: tuple[int, ...]
    column: int
    columns: int
    height: int = PIECE_LANES

    def without(self, lanes: int) -> "Block":
        """`lanes` has a bit for each lane to leave out."""
        kept = (lane for first in self.lanes for lane in range(first, first + self.height))
        return self._replace(lanes=tuple(n for n in kept if not lanes >> n & 1), height=1) if lanes else self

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


def uses_half_the_lanes(shape: MmaShape, *, paired: bool, sparse: bool, weight_stationary: bool) -> bool:
    """Layouts C and F of 9.7.16.10.5. The others with fewer than 128 rows fold their columns."""
    return shape.rows < LANES and not weight_stationary and (sparse or not paired)


def metadata_columns(descriptor: int, kind: str) -> range:
    """Where a sparse A's metadata lies, from its address. A row has 32 bits of it, or 64 for narrow types.

    The manual only draws this; the columns are those of CUTLASS's `tmem_e_frg`.
    """
    return range(descriptor & 1, (descriptor & 1) + 1) if kind in _ELEMENT_BYTES else range(2)


def metadata_by_row(words: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """From the cells of 128 rows, by CTA, column and lane, to their bytes by CTA and row.

    With one column, rows r and r + 8 share two lanes: the first has the low halves of both, as in `mma.sp`.
    """
    by_lane = np.ascontiguousarray(words.swapaxes(1, 2))
    if words.shape[1] > 1:
        return by_lane.view(np.uint8)
    halves = by_lane.view(np.uint16).reshape(-1, 2, 8, 2).swapaxes(1, 3)
    return np.ascontiguousarray(halves).view(np.uint8).reshape(len(words), LANES, -1)


def scales_in_a_row(descriptor: int, kind: str, scaling: tuple[str, ...]) -> int:
    """For one instruction."""
    if not kind.startswith("mxf4"):
        return 1
    return (3 if descriptor >> 31 & 1 else 2) * (2 if {"block16", "scale_vec::4X"} & {*scaling} else 1)


def scale_columns(
    descriptor: int, kind: str, scaling: tuple[str, ...], rows: int, *, of_a: bool
) -> list[range]:
    """Where the scales of A or B lie, from their address (9.7.16.10.7).

    Each 32 rows take a column. A row's scales start at the byte that the descriptor names, and at K = 96
    they can run on into a second word.
    """
    first_byte, count = descriptor >> (29 if of_a else 4) & 3, scales_in_a_row(descriptor, kind, scaling)
    width, pitch = -(-rows // 32), -(-rows // LANES) * 4
    words = -(-(first_byte + count) // 4) if count % 3 == 0 else 1
    return [range(word * pitch, word * pitch + width) for word in range(words)]


def copy_block(address: int, shape: str) -> Block:
    """What tcgen05.cp writes. A 4x256b refreshes one lane in each quarter, as in CUTLASS's traits for it."""
    (rows, row_bytes), (lane, column) = COPY_SHAPES[shape], split_address(address)
    if rows < PIECE_LANES:
        return Block(tuple(range(lane % 32, LANES, 32)), column, row_bytes // CELL_BYTES, height=1)
    return Block(_ALL_LANES, column, row_bytes // CELL_BYTES)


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

    def crosses_an_end(self, first: int, columns: int) -> bool:
        """Whether these columns run from one allocation into another, which need not be its neighbour."""
        return any(first < start < first + columns for start in self.owners)

    def free(self, first: int, columns: int) -> None:
        if first in self.owners and self.holds(first + columns, 1) and first + columns not in self.owners:
            self.owners[first + columns] = self.owners[first]  # the rest of it is still to be freed
        self.owners.pop(first, None)
        self.taken &= ~((1 << columns) - 1 << first)

    def leaked(self) -> list[Any]:
        return list(self.owners.values())


def is_allocation_size(columns: int) -> bool:
    return 32 <= columns <= COLUMNS and not columns & columns - 1
