"""From the bytes of a launch's parameters to its arguments: buffers, their contents and tensor maps."""

import struct
from dataclasses import replace
from typing import Protocol

import numpy as np

from unrace.ir.operands import Variable
from unrace.model.launch import Argument, Buffer, Struct, TensorMap
from unrace.sources.cuda import tensor_maps
from unrace.sources.cuda.tensor_maps import MAP_BYTES, TensorMaps, TiledMap
from unrace.sources.tensors import MAX_CONTENTS_BYTES

_LARGEST_INDEX = 1 << 26  # every float but the tiniest is larger, read as an integer
_ZEROS_KEPT_BYTES = 4096
_FLOAT_FORMATS = {"f32": "<f", "f64": "<d"}


def is_address(word: int) -> bool:
    """Whether it lies where Linux puts host and device memory."""
    return 1 << 32 <= word < 1 << 57


class DeviceMemory(Protocol):
    def allocation(self, address: int, /) -> tuple[int, int] | None: ...

    def read(self, address: int, size: int, stream: int, /) -> bytes | None: ...


class Allocations:
    """The allocations that one launch points into, in the order first met."""

    def __init__(self, driver: DeviceMemory) -> None:
        self._driver = driver
        self.ranges: list[tuple[int, int]] = []

    def locate(self, address: int) -> tuple[int, int] | None:
        """The position in `ranges`, and the offset there."""
        if not is_address(address):
            return None
        found = self._driver.allocation(address)
        if found is None:
            return None
        if found not in self.ranges:
            self.ranges.append(found)
        return self.ranges.index(found), address - found[0]


class Arguments:
    """Reads one launch's arguments. Nothing in them depends on where memory happens to lie.

    With `stream` None the launch is only being recorded, and no buffer's contents are known yet.
    """

    def __init__(self, driver: DeviceMemory, maps: TensorMaps, stream: int | None) -> None:
        self._driver, self._maps, self._stream = driver, maps, stream
        self._allocations = Allocations(driver)
        self._contents: dict[int, bytes | None] = {}

    def read(self, parameter: Variable, data: bytes) -> Argument:
        if parameter.is_array:
            return self._struct(data)
        if parameter.type in _FLOAT_FORMATS:
            return struct.unpack(_FLOAT_FORMATS[parameter.type], data)[0]
        value = int.from_bytes(data, "little")
        if (pointer := self._pointer(value)) is not None:
            return pointer
        return Buffer() if parameter.is_pointer and value else value  # Pinned host memory, for one.

    def buffers(self) -> dict[str, tuple[int, int]]:
        """The start and size of each buffer of the arguments so far, by its name."""
        return {_buffer_name(position): place for position, place in enumerate(self._allocations.ranges)}

    def _struct(self, data: bytes) -> Struct | TensorMap:
        fields: dict[int, Buffer | TensorMap] = {}
        rest, offset = bytearray(data), 0
        while offset + 8 <= len(data):
            tiled = self._maps.find(data[offset : offset + MAP_BYTES])
            size = MAP_BYTES if tiled else 8
            field = (
                self._map(tiled)
                if tiled
                else self._pointer(int.from_bytes(data[offset : offset + 8], "little"))
            )
            if field is not None:
                fields[offset], rest[offset : offset + size] = field, bytes(size)
            offset += size
        if len(data) == MAP_BYTES and isinstance(whole := fields.get(0), TensorMap):
            return whole
        return Struct(bytes(rest), fields)

    def _map(self, tiled: TiledMap) -> TensorMap:
        return tensor_maps.from_driver(tiled, self._buffer(tiled.address) or Buffer())

    def _pointer(self, address: int) -> Buffer | TensorMap | None:
        buffer = self._buffer(address)
        if buffer is None or self._stream is None or (buffer.size_bytes or 0) > MAX_CONTENTS_BYTES:
            return buffer
        start = address - buffer.offset
        if start not in self._contents:
            data = self._driver.read(start, buffer.size_bytes or 0, self._stream)
            if data and (tiled := self._maps.find(data)):
                return self._map(tiled)
            self._contents[start] = data if data and holds_integers(data) else None
        return replace(buffer, data=self._contents[start])

    def _buffer(self, address: int) -> Buffer | None:
        if (place := self._allocations.locate(address)) is None:
            return None
        return Buffer(_buffer_name(place[0]), place[1], self._allocations.ranges[place[0]][1])


def _buffer_name(position: int) -> str:
    return f"buffer{position}"


def holds_integers(data: bytes) -> bool:
    """The driver knows no types. Sizes, offsets and masks are small numbers; matrix data is not."""
    words = np.frombuffer(data, "<i4", len(data) // 4)
    if not words.any():
        return len(data) <= _ZEROS_KEPT_BYTES
    return bool(words.min() > -_LARGEST_INDEX // 64 and words.max() < _LARGEST_INDEX)
