"""NVIDIA's fatbin container, read from a file an entry at a time."""

import struct
from collections.abc import Iterator
from typing import IO, Literal, NamedTuple

from unrace.binaries.compression import read_at, unpack
from unrace.model import targets
from unrace.model.errors import InputError

MAGIC = struct.pack("<I", 0xBA55ED50)
SECTIONS = (".nv_fatbin", "__nv_relfatbin")
PTX, CUBIN = 1, 2
_HEADER = struct.Struct("<4s2xHQ")  # magic, header bytes, bytes of all entries
# kind, header bytes, padded payload bytes, compressed bytes, target, flags, bytes once unpacked
_ENTRY_HEADER = struct.Struct("<H2xIQI8xI8xQ8xQ")
_METHODS: dict[int, Literal["lz4", "zstd"]] = {0x2000: "lz4", 0x8000: "zstd"}
_ALIGNMENT = 8
_ONE_TARGET, _ONE_FAMILY = 0x100000, 0x200000  # as in sm_90a and sm_100f


class Entry(NamedTuple):
    """`sm` is the target's number, such as 90."""

    kind: int
    sm: int
    start: int
    size_bytes: int
    flags: int
    unpacked_bytes: int

    @property
    def rank(self) -> tuple[int, int]:
        """Equal for code built for one target, and higher for the one that the driver prefers."""
        return self.sm, 2 if self.flags & _ONE_TARGET else 1 if self.flags & _ONE_FAMILY else 0

    def runs_on(self, arch: str) -> bool:
        """Machine code never leaves its family."""
        is_bound = self.flags & _ONE_FAMILY or self.kind != PTX
        suffix = "a" if self.flags & _ONE_TARGET else "f" if is_bound else ""
        return targets.runs_on(f"sm_{self.sm}{suffix}", arch)

    def read(self, file: IO[bytes]) -> bytes:
        payload = read_at(file, self.start, self.size_bytes)
        method = next((name for flag, name in _METHODS.items() if self.flags & flag), None)
        return unpack(payload, method, self.unpacked_bytes) if method else payload


def extent(header: bytes) -> int:
    """The length of the fatbin that starts with these bytes."""
    return sum(_HEADER.unpack_from(header)[1:])


def containers(file: IO[bytes], start: int, end: int) -> Iterator[list[Entry]]:
    """The entries of each fatbin in this part of the file; a linker lays several end to end."""
    while start < end:
        if not read_at(file, start, min(_ALIGNMENT, end - start)).strip(b"\0"):
            start += _ALIGNMENT
            continue
        magic, header_bytes, size = _HEADER.unpack(read_at(file, start, _HEADER.size))
        if magic != MAGIC:
            raise InputError("the fatbin is damaged")
        first = start + max(header_bytes, _HEADER.size)
        if first + size > end:
            raise InputError("the fatbin is cut short")
        yield list(_entries(file, first, first + size))
        start = first + size + -size % _ALIGNMENT


def _entries(file: IO[bytes], position: int, end: int) -> Iterator[Entry]:
    while position < end:
        header = _ENTRY_HEADER.unpack(read_at(file, position, _ENTRY_HEADER.size))
        kind, header_bytes, size, packed_bytes, sm, flags, unpacked_bytes = header
        start = position + header_bytes
        if header_bytes < _ENTRY_HEADER.size or start + size > end or packed_bytes > size:
            raise InputError("the fatbin is damaged")
        yield Entry(kind, sm, start, packed_bytes or size, flags, unpacked_bytes)
        position = start + size
