"""A kernel call, with its struct parameters laid out as in C++. It names its tensors only by position."""

import struct
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

from unrace.kernels.hopper.build import Variant
from unrace.model.launch import Dim3

MAX_SHARED_BYTES = 227 * 1024
BARRIER_BYTES = 8
TMA_ALIGNMENT = 16


class Int64(NamedTuple):
    value: int


def divisor(value: int) -> Int64:
    """The `Divisor` of ptx.cuh."""
    return Int64(-(-(2**62) // value))


class Pointer(NamedTuple):
    """A place in the call's tensor number `tensor`."""

    tensor: int
    offset_bytes: int = 0


class Tiles(NamedTuple):
    """A tensor map. All counts are elements, innermost first."""

    start: Pointer
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int = 128
    fetch_bytes: int = 256  # what L2 reads from DRAM at a time

    @property
    def strides_bytes(self) -> tuple[int, ...]:
        return tuple(stride * self.element_bytes for stride in self.strides)


class UnusedTiles:
    """Room for a tensor map that the kernel never reads."""


# An int takes 32 bits, and None is a null pointer.
Field: TypeAlias = int | Int64 | Pointer | Tiles | UnusedTiles | None
Parameter: TypeAlias = Sequence[Field]


class KernelCall(NamedTuple):
    """`parameters` are in the order of the kernel's own."""

    variant: Variant
    grid: Dim3
    threads: int
    shared_bytes: int
    parameters: Mapping[str, Parameter]
    cluster: Dim3 = (1, 1, 1)
    is_dependent: bool = False


# Each kind's `struct` code and alignment. Only integers have a value before the tensors are known.
_FORMATS: dict[type, tuple[str, int]] = {
    int: ("i", 4),
    bool: ("i", 4),
    Int64: ("q", 8),
    Tiles: ("128x", 64),
    UnusedTiles: ("128x", 64),
}
_POINTER = ("8x", 8)


def pack(fields: Parameter) -> tuple[bytes, dict[int, Pointer | Tiles]]:
    """The struct's bytes, and by their offsets the fields that are yet to be filled in."""
    layout, offsets = _layout(tuple(map(type, fields)))
    numbers = (
        each if isinstance(each, int) else each.value for each in fields if isinstance(each, int | Int64)
    )
    blanks = {at: each for at, each in zip(offsets, fields, strict=True) if isinstance(each, Pointer | Tiles)}
    return layout.pack(*numbers), blanks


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
