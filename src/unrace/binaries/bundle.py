"""Clang's offload bundles, in which HIP code ships (clang's documentation, "Clang Offload Bundler")."""

import io
import struct
from collections.abc import Iterator
from typing import IO

from unrace.binaries.compression import read_at, unpack
from unrace.model.errors import InputError

_PLAIN, _COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
MAGICS = (_PLAIN, _COMPRESSED)
SECTIONS = (".hip_fatbin",)
_ENTRY = struct.Struct("<3Q")  # offset, bytes, length of the target's name
# By version: method, bytes with this header, bytes once unpacked. The first version states no total.
_COMPRESSED_HEADERS = {
    1: struct.Struct("<6xHI8x"),
    2: struct.Struct("<6xHII8x"),
    3: struct.Struct("<6xHQQ8x"),
}
_PAGE_BYTES = 4096


def code_objects(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    """The device code of each bundle in this part of the file; a linker lays several end to end."""
    while start < end:
        page = read_at(file, start, min(_PAGE_BYTES, end - start))
        if page.startswith(_COMPRESSED):
            plain, start = _decompressed(file, start, end)
            if not plain.startswith(_PLAIN):
                raise InputError("the offload bundle is damaged")
            yield from code_objects(io.BytesIO(plain), 0, len(plain))
        elif page.startswith(_PLAIN):
            entries = _entries(file, start)
            yield from (
                read_at(file, start + at, size)
                for target, at, size in entries
                if size and b"amdgcn" in target
            )
            start += max([len(_PLAIN) + 8, *(at + size for _, at, size in entries)])
        elif padding := len(page) - len(page.lstrip(b"\0")):
            start += padding
        else:
            raise InputError("the offload bundle is damaged")


def _entries(file: IO[bytes], start: int) -> list[tuple[bytes, int, int]]:
    position = start + len(_PLAIN) + 8
    entries = []
    for _ in range(int.from_bytes(read_at(file, position - 8, 8), "little")):
        offset, size, length = _ENTRY.unpack(read_at(file, position, _ENTRY.size))
        entries.append((read_at(file, position + _ENTRY.size, length), offset, size))
        position += _ENTRY.size + length
    return entries


def _decompressed(file: IO[bytes], start: int, end: int) -> tuple[bytes, int]:
    """The plain bundle, and where the compressed one ends."""
    version = int.from_bytes(read_at(file, start + 4, 2), "little")
    if not (header := _COMPRESSED_HEADERS.get(version)):
        raise InputError(f"the compressed offload bundle has version {version}; unrace reads 1 to 3")
    method, *stated, unpacked_bytes = header.unpack(read_at(file, start, header.size))
    total = stated[0] if stated else end - start
    if total < header.size:
        raise InputError("the offload bundle is damaged")
    payload = read_at(file, start + header.size, total - header.size)
    return unpack(payload, "zstd" if method else "zlib", unpacked_bytes), start + total
