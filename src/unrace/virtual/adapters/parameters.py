"""From the bytes that host code passes for a parameter to an argument, with its pointers and tensor maps."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from unrace.ir.operands import Variable
from unrace.model.launch import Argument, Buffer, Struct, TensorMap
from unrace.sources.cuda.usage import Usage
from unrace.virtual.adapters.device import Pointers

_FLOAT_FORMATS = {"f32": "<f", "f64": "<d"}
_MAP_BYTES, _MAP_ALIGN = 128, 64
# The fields as the CuTe DSL's host code packs them: address, format, strides, sizes, steps and box.
_MAP = struct.Struct("<QI4II5IHx5B")
# By the element codes of `tensormap.replace`: bits, whether a float, whether padded to a byte.
_ELEMENTS = (
    *((bits, False, False) for bits in (8, 16, 32, 32, 64, 64)),
    *((bits, True, False) for bits in (16, 32, 32, 64, 16, 32, 32, 4)),
    (4, True, True),
    (6, True, True),
)
_ELEMENT_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "tf32", "tf32")
_IM2COL_OR_INTERLEAVED = 1 | 3 << 11


def arguments(usage: Usage, values: Sequence[bytes], pointers: Pointers) -> dict[int | str, Argument]:
    return {
        index: _argument(parameter, data, f"param_{index}", usage.loaded_bytes.get(parameter.name), pointers)
        for index, (parameter, data) in enumerate(zip(usage.parameters, values, strict=True))
    }


def _argument(
    parameter: Variable, data: bytes, name: str, loads: NDArray[np.bool_] | None, pointers: Pointers
) -> Argument:
    if parameter.is_array:
        return _struct(data, parameter.align, name, loads, pointers)
    if parameter.type in _FLOAT_FORMATS:
        return struct.unpack(_FLOAT_FORMATS[parameter.type], data)[0]
    value = int.from_bytes(data, "little")
    return (pointers.buffer_at(value, name) if len(data) == 8 else None) or value


def _struct(
    data: bytes, align: int, name: str, loads: NDArray[np.bool_] | None, pointers: Pointers
) -> Argument:
    """Only what is loaded counts: padding holds whatever was on the stack, which can look like a pointer."""
    plain = bytearray(data if loads is None else (np.frombuffer(data, np.uint8) * loads).tobytes())
    members: dict[int, Buffer | TensorMap] = {}
    offset = 0
    while offset + 8 <= len(data):
        size, address = 8, int.from_bytes(data[offset : offset + 8], "little")
        is_loaded = loads is None or loads[offset : offset + size].all()
        may_be_map = align >= _MAP_ALIGN and offset % _MAP_ALIGN == 0 and (loads is None or not loads[offset])
        if (is_loaded or may_be_map) and (
            buffer := pointers.buffer_at(address, f"{name}+{offset}" if offset else name)
        ):
            tensor_map = _tiled_map(data[offset : offset + _MAP_BYTES], buffer) if may_be_map else None
            members[offset], size = (tensor_map, _MAP_BYTES) if tensor_map else (buffer, size)
            plain[offset : offset + size] = bytes(size)  # Addresses differ from run to run.
        offset += size
    if len(data) == _MAP_BYTES and (loads is None or not loads.any()) and align >= _MAP_ALIGN:
        # A map of ragged rows starts far outside its tensor, and gets there by its coordinates.
        whole = members.get(0) or _tiled_map(data, Buffer())
        if isinstance(whole, TensorMap):
            return whole
    return Struct(bytes(plain), members)


def _tiled_map(data: bytes, buffer: Buffer) -> TensorMap | None:
    if len(data) < _MAP_BYTES:
        return None
    _, form, *rest = _MAP.unpack_from(data)
    strides, high_strides, sizes, steps, box = rest[:4], rest[4], rest[5:10], rest[10], rest[11:]
    rank = (form >> 4 & 7) + 1
    if form & _IM2COL_OR_INTERLEAVED or rank > len(sizes):
        return None
    bits, is_float, padded = _ELEMENTS[form >> 7 & 15]
    return TensorMap(
        element_bits=bits,
        box=tuple(size + 1 for size in box[:rank]),
        swizzle_bytes=(0, 32, 64, 128)[form >> 13 & 3],
        shape=tuple(size + 1 for size in sizes[:rank]),
        strides_bytes=tuple(
            (high_strides >> 4 * axis & 15) << 36 | strides[axis] << 4 for axis in range(rank - 1)
        ),
        element_strides=tuple((steps >> 3 * axis & 7) + 1 for axis in range(rank)),
        is_float=is_float,
        padded=padded,
        buffer=buffer,
        element_type="".join(_ELEMENT_TYPES[form >> 7 & 15 :][:1]),
    )
