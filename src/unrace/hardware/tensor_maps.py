"""Tensor maps, and the bytes that a tensor copy moves (PTX ISA 5.5 and 9.7.9.28).

The real encoding is opaque, so a map is held in memory in an encoding of our own. A kernel can still copy it
as plain bytes and edit it a field at a time.
"""

import re
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unrace.hardware.matrix_descriptors import swizzle
from unrace.model.launch import TensorMap

MAP_BYTES = 128
MAX_RANK = 5
# Offset and size of each field, by its name in tensormap.replace if it has one. What sizes a copy shares no
# 16 bytes with what places it, so an unknown address or shape leaves the size known.
FIELDS = {
    "rank": (0, 1),
    "elemtype": (1, 1),
    "interleave_layout": (2, 1),
    "swizzle_mode": (3, 1),
    "swizzle_atomicity": (4, 1),
    "fill_mode": (5, 1),
    "is_im2col": (6, 1),
    "box_dim": (16, 2),
    "lower_corner": (26, 2),
    "element_stride": (32, 2),
    "upper_corner": (42, 2),
    "global_address": (48, 8),
    "global_dim": (64, 4),
    "global_stride": (96, 8),
}
ELEMENT_TYPES = "u8 u16 u32 s32 u64 s64 f16 f32 f32.ftz f64 bf16 tf32 tf32.ftz b4 b4.padded b6.padded".split()  # noqa: SIM905
_ELEMENT_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 32, 64, 16, 32, 32, 4, 4, 6)
_FLOATS = range(6, 13)
_PADDED = (14, 15)
_SWIZZLE_BYTES = (0, 32, 64, 128, 96)
_ATOM_BYTES = (16, 32, 32, 64)  # the third also flips the halves of a chunk
MAX_EXTENT, MAX_PIXELS = 256, 1024


class Box(NamedTuple):
    """What one copy moves. `extents` counts elements, innermost first."""

    element_type: int
    extents: tuple[int, ...]
    swizzle_mode: int
    swizzle_atomicity: int = 0

    @property
    def element_bits(self) -> int:
        return _ELEMENT_BITS[self.element_type]

    @property
    def is_float(self) -> bool:
        return self.element_type in _FLOATS

    @property
    def transaction_bytes(self) -> int:
        return prod(self.extents) * self.element_bits // 8

    def has_whole_spans(self, slice_bytes: int) -> bool:
        """Where other rows of an interleaved tensor lie in shared memory has not been measured."""
        return not self.extents[0] * slice_bytes % (_SWIZZLE_BYTES[self.swizzle_mode] or 1)

    def of_slices(self, slice_bytes: int) -> "Box":
        """For extents that count the slices of an interleaved tensor, which lie end to end."""
        return self._replace(extents=(prod(self.extents) * slice_bytes * 8 // self.element_bits,))

    def shared_pieces(self, address: int) -> tuple[NDArray[np.int64], int]:
        """Their addresses, and their size."""
        row_bytes = self.extents[0] * (8 if self.element_type in _PADDED else self.element_bits) // 8
        span, rows = _SWIZZLE_BYTES[self.swizzle_mode], prod(self.extents[1:])
        if not span or (row_bytes >= span and rows * row_bytes % 128 == 0):
            return np.array([address]), rows * row_bytes
        # A swizzled row takes a whole span, however short it is.
        offsets = np.arange(rows)[:, None] * max(span, row_bytes) + np.arange(0, row_bytes, 16)
        return swizzle(address + offsets.ravel(), span, _ATOM_BYTES[self.swizzle_atomicity]), 16

    def global_pieces(
        self, address: int, shape: Sequence[int], strides: Sequence[int], corner: Sequence[int]
    ) -> tuple[NDArray[np.int64], int]:
        """The rows that lie inside the tensor: their addresses, and their size."""
        first, last = max(corner[0], 0), min(corner[0] + self.extents[0], shape[0])
        starts = np.array([address + first * self.element_bits // 8] if first < last else [], np.int64)
        for extent, size, stride, at in zip(self.extents[1:], shape[1:], strides, corner[1:], strict=False):
            starts = (np.arange(max(at, 0), min(at + extent, size))[:, None] * stride + starts).ravel()
        return starts, max(1, (last - first) * self.element_bits // 8)


def tile_extents(box: Sequence[int], steps: Sequence[int], is_interleaved: bool) -> tuple[int, ...]:
    """How many elements a tiled copy takes along each dimension.

    An interleaved tensor runs W, H, D, C, N. On an H200 its W counts slices and has a step, and a copy takes
    one slice of C whatever the box says.
    """
    extents = [-(-size // max(1, step)) for size, step in zip(box, steps, strict=True)]
    if not is_interleaved:
        return (box[0], *extents[1:])
    return (*extents[:-2], 1, extents[-1])


def problem_with(box: Box, *, is_im2col: bool) -> str:
    """Why the bytes of a copy through this box cannot be told, or nothing."""
    limits = (MAX_EXTENT, MAX_PIXELS) if is_im2col else (MAX_EXTENT,) * len(box.extents)
    if len(box.extents) != len(limits):
        return "an im2col copy needs a map whose box is its channels and its pixels"
    known = box.element_type < len(_ELEMENT_BITS) and box.swizzle_mode < len(_SWIZZLE_BYTES)
    fits = all(1 <= extent <= limit for extent, limit in zip(box.extents, limits, strict=True))
    if not (known and fits and box.swizzle_atomicity < len(_ATOM_BYTES)):
        return "the tensor map's box or element type is not a valid one"
    return (
        "the manual gives no addresses for the 96-byte swizzle"
        if _SWIZZLE_BYTES[box.swizzle_mode] == 96
        else ""
    )


def moved_box(box: Box, mode: str, halo: int) -> Box:
    """What one copy moves in this mode (5.5.3.4 and 5.5.5.3)."""
    match mode:
        case "tile::gather4" | "tile::scatter4":
            return box._replace(extents=(box.extents[0], 4))
        case "im2col::w":
            return box._replace(extents=(box.extents[0], box.extents[1] + halo))
        case "im2col::w::128":  # a halo follows every 32 pixels
            return box._replace(extents=(box.extents[0], 128 + 4 * halo))
    return box


def masked_runs(byte_mask: int) -> list[tuple[int, int]]:
    """The start and length of each run of bytes that a .cp_mask lets through in every 16."""
    return [(run.start(), len(run[0])) for run in re.finditer("1+", f"{byte_mask & 0xFFFF:016b}"[::-1])]


def field_place(name: str, dimension: int = 0) -> tuple[int, int]:
    offset, size = FIELDS[name]
    return offset + dimension * size, size


def encode(tensor_map: TensorMap, address: int) -> Iterator[tuple[int, int, int]]:
    """Offset, size and value of each field."""
    rank = tensor_map.rank
    fields: dict[str, Sequence[int]] = {
        "rank": [rank - 1],
        "elemtype": [_element_type(tensor_map)],
        "swizzle_mode": [_SWIZZLE_BYTES.index(tensor_map.swizzle_bytes)],
        "swizzle_atomicity": [tensor_map.swizzle_atomicity],
        "fill_mode": [tensor_map.nan_fill],
        "interleave_layout": [tensor_map.interleave_bytes // 16],
        "is_im2col": [bool(tensor_map.lower_corner)],
        "lower_corner": [each & 0xFFFF for each in tensor_map.lower_corner],
        "upper_corner": [each & 0xFFFF for each in tensor_map.upper_corner],
        "box_dim": tensor_map.box,
        "element_stride": tensor_map.element_strides or [1] * rank,
        "global_address": [address],
        "global_dim": tensor_map.shape,
        "global_stride": tensor_map.strides_bytes,
    }
    for name, values in fields.items():
        for dimension, value in enumerate(values):
            yield *field_place(name, dimension), value


def _element_type(tensor_map: TensorMap) -> int:
    if tensor_map.element_bits < 8:
        return 15 if tensor_map.element_bits == 6 else 14 if tensor_map.padded else 13
    if tensor_map.element_type in ELEMENT_TYPES:
        return ELEMENT_TYPES.index(tensor_map.element_type)
    candidates = [index for index, bits in enumerate(_ELEMENT_BITS) if bits == tensor_map.element_bits]
    return next((index for index in candidates if (index in _FLOATS) == tensor_map.is_float), candidates[0])
