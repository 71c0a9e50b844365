"""A CUDA kernel's struct parameters, laid out as in C++: for the driver, or for a `Launch`."""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import torch

from unrace.model.launch import Buffer, Struct, TensorMap
from unrace.sources.tensors import Buffers

TMA_ALIGNMENT = 16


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
Parameter: TypeAlias = Sequence[Field]

# Each kind's `struct` code and alignment.
_FORMATS: dict[type, tuple[str, int]] = {int: ("i", 4), Int64: ("q", 8), Tiles: ("128s", 64)}
_POINTER = ("Q", 8)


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


def to_bytes(fields: Parameter, encode: Callable[[Tiles], bytes]) -> bytes:
    return _pack(fields, encode, torch.Tensor.data_ptr)


def to_argument(name: str, fields: Parameter, buffers: Buffers) -> Struct:
    offsets = _layout(tuple(map(type, fields)))[1]
    references = {
        offset: _describe(field, f"{name}+{offset}", buffers)
        for offset, field in zip(offsets, fields, strict=True)
        if isinstance(field, Tiles | torch.Tensor)
    }
    return Struct(_pack(fields, lambda _: b"", lambda _: 0), references)


def _describe(field: torch.Tensor | Tiles, name: str, buffers: Buffers) -> Buffer | TensorMap:
    if not isinstance(field, Tiles):
        return buffers.of(field, name)
    bits, buffer = 8 * field.tensor.element_size(), buffers.of(field.tensor, name)
    return TensorMap(bits, field.box, field.swizzle_bytes, field.shape, field.strides_bytes, buffer=buffer)


def _pack(
    fields: Parameter, encode: Callable[[Tiles], bytes], address: Callable[[torch.Tensor], int]
) -> bytes:
    kinds = tuple(map(type, fields))
    convert: dict[type, Callable[[Any], int | bytes]] = {
        int: int,
        Int64: itemgetter(0),
        NoneType: bool,
        Tiles: encode,
    }
    values = [convert.get(kind, address)(field) for kind, field in zip(kinds, fields, strict=True)]
    return _layout(kinds)[0].pack(*values)


@cache
def _layout(kinds: tuple[type, ...]) -> tuple[struct.Struct, list[int]]:
    """A struct with fields of these kinds, and where each begins."""
    text, offsets, size, strictest = "<", [], 0, 1
    for kind in kinds:
        code, alignment = _FORMATS.get(kind, _POINTER)
        padding = -size % alignment
        text += f"{padding}x{code}"
        offsets.append(size + padding)
        size, strictest = struct.calcsize(text), max(strictest, alignment)
    return struct.Struct(f"{text}{-size % strictest}x"), offsets
