"""Between a launch's `TensorMap` and the codes of `cuTensorMapEncodeTiled`."""

import itertools
import math
import operator

from unrace.card.driver import TiledMap
from unrace.model.errors import InputError
from unrace.model.launch import Buffer, TensorMap

# By CUtensorMapDataType: the bits of an element, whether it is a float, whether it is padded to a byte.
_DATA_TYPES = (
    *((bits, False, False) for bits in (8, 16, 32, 32, 64, 64)),
    *((bits, True, False) for bits in (16, 32, 64, 16, 32, 32, 32)),
    (4, True, False),
    (4, True, True),
    (6, True, True),
)
_SWIZZLE_BYTES = (0, 32, 64, 128, 128, 128, 128)  # by CUtensorMapSwizzle
_GUESSED_ELEMENTS = 1 << 24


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
    shape, strides = _layout(tensor_map)
    steps = tensor_map.element_strides or (1,) * len(shape)
    return TiledMap(
        code, address, shape, strides, tensor_map.box, steps, _SWIZZLE_BYTES.index(tensor_map.swizzle_bytes)
    )


def extent_bytes(tensor_map: TensorMap) -> int:
    """How far past its address the map reaches."""
    shape, strides = _layout(tensor_map)
    row_bytes = math.ceil(shape[0] * tensor_map.element_bits / 8)
    return row_bytes + sum((size - 1) * stride for size, stride in zip(shape[1:], strides, strict=True))


def _layout(tensor_map: TensorMap) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A map without a shape gets a large dense one; a copy beyond it reads zeros and writes nothing."""
    side = 1 << (_GUESSED_ELEMENTS.bit_length() - 1) // len(tensor_map.box)
    shape = tensor_map.shape or tuple(max(side, size) for size in tensor_map.box)
    dense = tuple(
        count * tensor_map.element_bits // 8 for count in itertools.accumulate(shape[:-1], operator.mul)
    )
    return shape, tensor_map.strides_bytes or dense
