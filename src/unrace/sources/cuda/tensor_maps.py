"""Between a launch's `TensorMap` and the codes of `cuTensorMapEncodeTiled` and `cuTensorMapEncodeIm2col`."""

import itertools
import math
import operator
from collections import OrderedDict
from dataclasses import dataclass

from unrace.model.errors import InputError
from unrace.model.launch import Buffer, TensorMap

MAP_BYTES = 128
_REMEMBERED_MAPS = 1 << 16
# By CUtensorMapDataType: the bits of an element, whether it is a float, whether it is padded to a byte.
_DATA_TYPES = (
    *((bits, False, False) for bits in (8, 16, 32, 32, 64, 64)),
    *((bits, True, False) for bits in (16, 32, 64, 16, 32, 32, 32)),
    (4, True, False),
    (4, True, True),
    (6, True, True),
)
_ELEMENT_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32", "tf32", "tf32")
_SWIZZLE_BYTES = (0, 32, 64, 128, 128, 128, 128)  # by CUtensorMapSwizzle
DATA_TYPE_COUNT, SWIZZLE_COUNT = len(_DATA_TYPES), len(_SWIZZLE_BYTES)
_GUESSED_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class TiledMap:
    """What decides the bytes that a copy touches, in the driver's codes. Only an im2col map has corners."""

    data_type: int
    address: int
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle: int
    nan_fill: bool = False
    interleave: int = 0
    lower_corner: tuple[int, ...] = ()
    upper_corner: tuple[int, ...] = ()


class TensorMaps:
    """A descriptor's bytes are opaque, so each is remembered with the call that made it."""

    def __init__(self) -> None:
        self._known: OrderedDict[bytes, TiledMap] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._known)

    def find(self, data: bytes) -> TiledMap | None:
        return self._known.get(_map_key(data)) if len(data) == MAP_BYTES else None

    def remember(self, data: bytes, tiled: TiledMap) -> None:
        key = _map_key(data)
        self._known[key] = tiled
        self._known.move_to_end(key)
        if len(self._known) > _REMEMBERED_MAPS:
            self._known.popitem(last=False)


def _map_key(data: bytes) -> bytes:
    """CUTLASS and Triton clear one bit after encoding, to get round a driver fault with small tensors."""
    return data[:10] + bytes([data[10] & ~0x20]) + data[11:]


def from_driver(tiled: TiledMap, buffer: Buffer) -> TensorMap:
    bits, is_float, padded = _DATA_TYPES[tiled.data_type]
    swizzle = _SWIZZLE_BYTES[tiled.swizzle]
    return TensorMap(
        bits,
        tiled.box,
        swizzle,
        tiled.shape,
        tiled.strides_bytes,
        tiled.element_strides,
        is_float,
        padded,
        buffer,
        "".join(_ELEMENT_TYPES[tiled.data_type :][:1]),
        tiled.nan_fill,
        max(0, tiled.swizzle - 3),
        tiled.lower_corner,
        tiled.upper_corner,
        16 * tiled.interleave,
    )


def to_driver(tensor_map: TensorMap, address: int) -> TiledMap:
    bits = tensor_map.element_bits
    fitting = [
        code
        for code, (size, _, padded) in enumerate(_DATA_TYPES)
        if (size, padded) == (bits, tensor_map.padded)
    ]
    if not fitting or tensor_map.swizzle_bytes not in _SWIZZLE_BYTES:
        raise InputError(
            f"the driver has no tensor map of {bits}-bit elements, swizzled by {tensor_map.swizzle_bytes}"
        )
    code = max(fitting, key=lambda code: _DATA_TYPES[code][1] == tensor_map.is_float)
    if tensor_map.element_type in _ELEMENT_TYPES:
        code = _ELEMENT_TYPES.index(tensor_map.element_type)
    shape, strides = _layout(tensor_map)
    steps = tensor_map.element_strides or (1,) * len(shape)
    return TiledMap(
        code,
        address,
        shape,
        strides,
        tensor_map.box,
        steps,
        _SWIZZLE_BYTES.index(tensor_map.swizzle_bytes) + tensor_map.swizzle_atomicity,
        tensor_map.nan_fill,
        tensor_map.interleave_bytes // 16,
        tensor_map.lower_corner,
        tensor_map.upper_corner,
    )


def extent_bytes(tensor_map: TensorMap) -> int:
    """How far past its address the map reaches."""
    shape, strides = _layout(tensor_map)
    row_bytes = math.ceil(shape[0] * tensor_map.element_bits / 8)
    return row_bytes + sum((size - 1) * stride for size, stride in zip(shape[1:], strides, strict=True))


def _layout(tensor_map: TensorMap) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A map without a shape gets a large dense one; a copy beyond it reads zeros and writes nothing."""
    side = 1 << (_GUESSED_ELEMENTS.bit_length() - 1) // tensor_map.rank
    least = (*tensor_map.box, *(1 for _ in tensor_map.lower_corner))
    shape = tensor_map.shape or tuple(max(side, size) for size in least)
    dense = tuple(
        count * tensor_map.element_bits // 8 for count in itertools.accumulate(shape[:-1], operator.mul)
    )
    return shape, tensor_map.strides_bytes or dense
