"""A CUDA kernel's parameters, laid out as C++ does: as bytes for the driver, or as a `Launch`'s arguments."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from unrace.capture.tensors import Buffers
from unrace.launch import Argument, Buffer, Struct, TensorMap

TMA_ALIGNMENT = 16
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64


class Int64(NamedTuple):
    value: int


def divisor(value: int) -> Int64:
    """The `Divisor` of ptx.cuh."""
    return Int64(-(-(2**62) // value))


class Tiles(NamedTuple):
    """A tensor map over memory that begins where `tensor` does. All counts are elements, innermost first."""

    tensor: torch.Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int = 128

    @property
    def strides_bytes(self) -> tuple[int, ...]:
        return tuple(stride * self.tensor.element_size() for stride in self.strides)


# An int takes 32 bits, and None is a null pointer.
Field: TypeAlias = int | Int64 | torch.Tensor | Tiles | None
Parameter: TypeAlias = int | Sequence[Field]


def is_aligned(*tensors: torch.Tensor) -> bool:
    """Whether every row starts on a 16-byte boundary and is dense, as TMA and vector loads need."""
    return all(
        tensor.stride(-1) == 1
        and tensor.data_ptr() % TMA_ALIGNMENT == 0
        and all(stride * tensor.element_size() % TMA_ALIGNMENT == 0 for stride in tensor.stride()[:-1])
        for tensor in tensors
    )


def empty_aligned(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    pitch = columns + -columns % (TMA_ALIGNMENT // dtype.itemsize)
    return torch.empty((rows, pitch), dtype=dtype, device=device)[:, :columns]


def aligned(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix itself if TMA can read it, or else a copy that it can."""
    rows, columns = matrix.shape
    if is_aligned(matrix) and matrix.stride(0) >= columns:
        return matrix
    return empty_aligned(rows, columns, matrix.dtype, matrix.device).copy_(matrix)


def to_bytes(parameter: Parameter, encode: Callable[[Tiles], bytes]) -> bytes:
    if isinstance(parameter, int):
        return struct.pack("<i", parameter)
    data, references = _lay_out(parameter)
    for offset, field in references.items():
        value = encode(field) if isinstance(field, Tiles) else struct.pack("<Q", field.data_ptr())
        data[offset : offset + len(value)] = value
    return bytes(data)


def to_argument(name: str, parameter: Parameter, buffers: Buffers) -> Argument:
    if isinstance(parameter, int):
        return parameter
    data, references = _lay_out(parameter)
    fields = {offset: _describe(field, f"{name}+{offset}", buffers) for offset, field in references.items()}
    return Struct(bytes(data), fields)


def _describe(field: torch.Tensor | Tiles, name: str, buffers: Buffers) -> Buffer | TensorMap:
    if not isinstance(field, Tiles):
        return buffers.of(field, name)
    bits, buffer = 8 * field.tensor.element_size(), buffers.of(field.tensor, name)
    return TensorMap(bits, field.box, field.swizzle_bytes, field.shape, field.strides_bytes, buffer=buffer)


def _lay_out(fields: Sequence[Field]) -> tuple[bytearray, dict[int, torch.Tensor | Tiles]]:
    """A struct's bytes, with zeros where its pointers and tensor maps go; and those, by offset."""
    data, references, strictest = bytearray(), {}, 1
    for field in fields:
        if isinstance(field, int):
            value = struct.pack("<i", field)
        elif isinstance(field, Int64):
            value = struct.pack("<q", field.value)
        else:
            value = bytes(_MAP_BYTES if isinstance(field, Tiles) else 8)
        alignment = min(len(value), _MAP_ALIGNMENT)
        data += bytes(-len(data) % alignment)
        if isinstance(field, torch.Tensor | Tiles):
            references[len(data)] = field
        data += value
        strictest = max(strictest, alignment)
    return data + bytes(-len(data) % strictest), references
