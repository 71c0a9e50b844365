"""Which bytes of a tensor go to which bytes of shared memory in a tensor copy (PTX ISA 5.5).

A copy is cut into pieces of equal size that lie wholly inside or outside the tensor, in the order of its
elements.
"""

from functools import lru_cache
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from unrace.hardware.im2col import Walk, places, walk_of
from unrace.hardware.matrix_descriptors import CHUNK_BYTES, swizzle
from unrace.hardware.tensor_maps import ELEMENT_TYPES, MAX_EXTENT, MAX_RANK, field_place, tile_extents

Array = Any

# By the codes of tensormap.replace.
_SPANS, _ATOMS = (0, 32, 64, 128), {0: 16, 1: 32, 3: 64}


class Tiling(NamedTuple):
    """Dimensions run innermost first. With `four_rows`, a corner is a column and then four rows.

    With a `walk`, the im2col offsets follow a corner. An interleaved tensor's elements are its slices.
    """

    type_name: str
    element_bits: int
    is_padded: bool
    flushes: bool
    fills_nan: bool
    span: int
    atom: int
    extents: tuple[int, ...]
    steps: tuple[int, ...]
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    four_rows: bool
    walk: Walk | None

    @property
    def is_interleaved(self) -> bool:
        return self.element_bits > 64

    @property
    def row_bytes(self) -> int:
        return self.extents[0] * self.element_bits // 8

    def in_whole_chunks(self) -> "Tiling":
        step = max(1, 8 * CHUNK_BYTES // self.element_bits)
        return self._replace(shape=(-(-self.shape[0] // step) * step, *self.shape[1:]))

    def piece_bytes(self, corners: Array) -> int:
        size = gcd(CHUNK_BYTES, 2 * self.element_bits) if self.is_padded else CHUNK_BYTES
        edge = self.shape[0] * self.element_bits // 8
        return (
            gcd(size, edge) if edge % size and corners[:, 0].max() + self.extents[0] > self.shape[0] else size
        )

    def global_pieces(self, corners: Array, size: int) -> tuple[Array, Array]:
        """For each corner, the address of each piece, and whether it is inside the tensor."""
        starts, inside = self._pixels(self.walk, corners) if self.walk else self._rows(corners)
        along = np.arange(0, self.row_bytes, size)
        if self.is_interleaved:
            along += (along - along % (self.element_bits // 8)) * (self.steps[0] - 1)
        along = corners[:, :1] * self.element_bits // 8 + along
        fits = (along >= 0) & (along < self.shape[0] * self.element_bits // 8)
        addresses = (starts[:, :, None] + along[:, None, :]).reshape(len(corners), -1).view(np.uint64)
        if inside.all() and fits.all():
            return addresses, np.True_
        return addresses, (inside[:, :, None] & fits[:, None, :]).reshape(addresses.shape)

    def shared_pieces(self, start: int, size: int) -> Array:
        return _shared_pieces(self._replace(address=0, shape=(), strides=()), start, size)

    def _rows(self, corners: Array) -> tuple[Array, Array]:
        starts, inside = np.full((len(corners), 1), self.address), np.ones((len(corners), 1), bool)
        for axis in range(len(self.shape) - 1, 0, -1):
            offsets = np.arange(self.extents[axis]) * self.steps[axis]
            at = corners[:, 1:] if self.four_rows else corners[:, axis, None] + offsets
            starts = (starts[:, :, None] + at[:, None, :] * self.strides[axis - 1]).reshape(len(corners), -1)
            inside = (inside[:, :, None] & ((at >= 0) & (at < self.shape[axis]))[:, None, :]).reshape(
                starts.shape
            )
        return starts, inside

    def _pixels(self, walk: Walk, corners: Array) -> tuple[Array, Array]:
        first, offsets = corners[:, 1 : len(self.shape)], corners[:, None, len(self.shape) :]
        pixels = walk.pixels(self.shape[1:], first, self.extents[1])
        pixels[..., : offsets.shape[2]] += offsets
        starts, inside = places(pixels, self.shape[1:], self.strides)
        return starts + self.address, inside


@lru_cache(maxsize=256)
def _shared_pieces(tiling: Tiling, start: int, size: int) -> Array:
    along, pitch = np.arange(0, tiling.row_bytes, size), tiling.row_bytes
    if tiling.is_padded:  # 16 elements, and then padding up to 16 bytes
        group = 2 * tiling.element_bits
        along, pitch = along // group * CHUNK_BYTES + along % group, tiling.extents[0]
    rows = np.arange(prod(tiling.extents[1:]))[:, None] * max(pitch, tiling.span)
    return swizzle((start + rows + along).ravel(), tiling.span, tiling.atom).astype(np.uint32)


@lru_cache(maxsize=256)
def tiling_of(encoded: bytes, *, four_rows: bool) -> Tiling:
    """Raises NotImplementedError for an encoding or layout not known here, and ValueError for a bad box."""

    def field(name: str, dimension: int = 0) -> int:
        offset, size = field_place(name, dimension)
        return int.from_bytes(encoded[offset : offset + size], "little")

    axes, walk = range(min(field("rank") + 1, MAX_RANK)), walk_of(field)
    box, steps, shape = (
        tuple(field(name, axis) for axis in axes) for name in ("box_dim", "element_stride", "global_dim")
    )
    sizes_fit = all(1 <= n <= MAX_EXTENT for n in steps + (box[:1] if walk else box))
    if field("rank") >= MAX_RANK or field("elemtype") >= len(ELEMENT_TYPES) or not sizes_fit:
        raise NotImplementedError("these 128 bytes are no tensor map that unrace saw being made")
    if field("swizzle_mode") >= len(_SPANS) or field("swizzle_atomicity") not in _ATOMS:
        raise NotImplementedError("a tensor map with this swizzle cannot be executed")
    name, _, variant = ELEMENT_TYPES[field("elemtype")].partition(".")
    bits, slice_bytes = int(name.lstrip("bfstu")), CHUNK_BYTES * field("interleave_layout")
    if slice_bytes and (walk or bits < 8):
        raise NotImplementedError("an interleaved tensor map of this kind cannot be executed")
    tiling = Tiling(
        name,
        8 * slice_bytes or bits,
        variant == "padded",
        variant == "ftz",
        bool(field("fill_mode")),
        _SPANS[field("swizzle_mode")],
        _ATOMS[field("swizzle_atomicity")],
        box[:2] if walk else (box[0], 4) if four_rows else tile_extents(box, steps, bool(slice_bytes)),
        steps,
        field("global_address"),
        shape,
        tuple(field("global_stride", axis) for axis in axes[:-1]),
        four_rows,
        walk,
    )
    if slice_bytes and tiling.row_bytes % (tiling.span or 1):
        raise NotImplementedError("interleaved rows that do not fill their swizzle cannot be executed")
    if tiling.row_bytes % CHUNK_BYTES or (four_rows and len(shape) != 2):
        raise ValueError("the tensor map's box does not suit this copy")
    return tiling
