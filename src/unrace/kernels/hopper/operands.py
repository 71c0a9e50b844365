"""A GEMM's operands as TMA reads them."""

import math
from typing import Literal, NamedTuple

import torch

from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.parameters import TMA_ALIGNMENT, Field, Int64, Pointer, Tiles, UnusedTiles

ROW_BYTES = 128  # of K in a block, and of a slab of results
SLAB_ROWS = 64  # of an MN_MAJOR block

Layout = Literal["K_MAJOR", "MN_MAJOR", "SHUFFLED"]


class Matrix(NamedTuple):
    """Indexed [row, k], whatever its order in memory. `pitch` is the stride that is not 1."""

    start: Pointer
    element_bytes: int
    rows: int
    k: int
    pitch: int
    layout: Layout

    @property
    def block_k(self) -> int:
        return ROW_BYTES // self.element_bytes

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.k, self.block_k)

    @property
    def misalignment(self) -> float:
        """The share of TMA's rows of 128 bytes that straddle two lines of L2."""
        if self.layout == "SHUFFLED":
            return 0
        return 1 - math.gcd(self.pitch * self.element_bytes, ROW_BYTES) / ROW_BYTES

    def tiles(self, rows: int, k_bytes: int = ROW_BYTES) -> Tiles:
        """In boxes of this many rows and bytes of K."""
        size, strides = self.element_bytes, (self.pitch, self.pitch)
        if self.layout == "SHUFFLED":  # in tiles of 16 rows by 16 bytes
            shape, box = (256, self.rows // 16, self.k // 16), (256, rows // 16, k_bytes // 16)
            return Tiles(self.start, 1, shape, (16 * self.k, 256), box, swizzle_bytes=0)
        shape, box = (self.k, self.rows, 1), (k_bytes // size, rows, 1)
        if self.layout == "MN_MAJOR":
            shape, box = (self.rows, self.k, 1), (rows, k_bytes // size, 1)
        fetch_bytes = 128 if self.pitch * size % 256 else 256
        return Tiles(self.start, size, shape, strides, box, box[0] * size, fetch_bytes)

    def pieces(self, tile_rows: int, height: int, k_bytes: int = ROW_BYTES) -> "Pieces":
        """For tiles that are fetched in pieces of `height` rows, of which the last may be shorter."""
        whole, edge_rows = self.tiles(height, k_bytes), self.rows % tile_rows % height
        box_rows = aligned_pitch(edge_rows, 2) if self.layout == "MN_MAJOR" else edge_rows
        if box_rows == height or self.layout == "SHUFFLED":
            edge_rows = box_rows = 0
        last, edge = (
            self.tiles(rows, k_bytes)._replace(swizzle_bytes=whole.swizzle_bytes) if rows else UnusedTiles()
            for rows in (tile_rows % height, box_rows)
        )
        return Pieces(
            UnusedTiles() if edge_rows == self.rows else whole, last, edge, (self.rows, edge_rows, box_rows)
        )

    def lines(self) -> list[Field]:
        """The `Lines` of common/pieces.cuh."""
        count, length, pitch = self.rows, self.k, self.pitch
        if self.layout == "MN_MAJOR":
            count, length = length, count
        elif self.layout == "SHUFFLED":
            count, length, pitch = count // 16, 16 * length, 16 * length
        sizes = Int64(pitch * self.element_bytes), Int64(length * self.element_bytes)
        return [self.start, *sizes, Int64(count)]


class Pieces(NamedTuple):
    """The tensor maps and the `Extent` of common/pieces.cuh."""

    whole: Tiles | UnusedTiles
    last: Tiles | UnusedTiles
    edge: Tiles | UnusedTiles
    extent: tuple[int, int, int]


def scales(tensor: int, rows: int, strides: tuple[int, ...]) -> list[Field]:
    """The `Scales` of ptx.cuh. `strides` are those of a row and of a K block."""
    return [Pointer(tensor), *map(Int64, strides), rows]


def in_place(tensor: torch.Tensor, number: int) -> Matrix | None:
    """A tensor [rows, k] as an operand; None if TMA cannot read it, or wgmma take it, as it is."""
    (rows, k), strides, size = tensor.shape, tensor.stride(), tensor.element_size()
    if tensor.data_ptr() % TMA_ALIGNMENT:
        return None
    if pitch := _pitch(rows, k, strides, size):
        return Matrix(Pointer(number), size, rows, k, pitch, "K_MAJOR")
    if size == 2 and (pitch := _pitch(k, rows, strides[::-1], size)):
        return Matrix(Pointer(number), size, rows, k, pitch, "MN_MAJOR")
    return None


def _pitch(lines: int, length: int, strides: tuple[int, ...], element_bytes: int) -> int | None:
    pitch = strides[0] if lines > 1 else aligned_pitch(length, element_bytes)
    is_dense = length == 1 or strides[1] == 1
    return pitch if is_dense and pitch >= length and pitch * element_bytes % TMA_ALIGNMENT == 0 else None


def aligned_pitch(columns: int, element_bytes: int) -> int:
    return columns + -columns % (TMA_ALIGNMENT // element_bytes)


def line_pitch(columns: int, element_bytes: int) -> int:
    """For a matrix of our own: each of its rows starts a line of L2, unless they are shorter than one."""
    if columns * element_bytes < ROW_BYTES:
        return aligned_pitch(columns, element_bytes)
    return columns + -columns % (ROW_BYTES // element_bytes)


def is_aligned(*tensors: torch.Tensor) -> bool:
    """Whether every row starts on a 16-byte boundary and is dense, as TMA and vector loads need."""
    return all(
        tensor.stride(-1) == 1
        and tensor.data_ptr() % TMA_ALIGNMENT == 0
        and all(stride * tensor.element_size() % TMA_ALIGNMENT == 0 for stride in tensor.stride()[:-1])
        for tensor in tensors
    )
