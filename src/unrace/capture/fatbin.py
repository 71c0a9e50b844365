"""The containers that CUDA code ships in: a cubin, a fatbin, or a host binary with fatbins inside."""

import io
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from unrace.capture.cubin_lines import with_source_lines
from unrace.capture.reading import MAX_FILE_BYTES
from unrace.errors import InputError, ToolError

_ELF_MAGIC = b"\x7fELF"
_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_FATBIN_HEADER = struct.Struct("<4x2xHQ")  # header bytes, bytes of all entries
# kind, header bytes, padded payload bytes, compressed bytes, flags, bytes once unpacked
_ENTRY_HEADER = struct.Struct("<H2xIQI20xQ8xQ")
_PTX_ENTRY, _CUBIN_ENTRY = 1, 2
_LZ4_FLAG, _ZSTD_FLAG = 0x2000, 0x8000


class _Entry(NamedTuple):
    kind: int
    payload: bytes
    flags: int
    unpacked_bytes: int


def is_binary(image: bytes) -> bool:
    return image.startswith((_ELF_MAGIC, _FATBIN_MAGIC))


def embedded_ptx(image: bytes) -> list[str]:
    """Every PTX module in a cubin, fatbin, object file or library; none if it holds only machine code."""
    if image.startswith(_FATBIN_MAGIC):
        return _fatbin_ptx(image)
    if not image.startswith(_ELF_MAGIC):
        raise InputError("this is neither a cubin nor a fatbin")
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        return _elf_ptx(ELFFile(io.BytesIO(image)))
    except (ELFError, OverflowError, ValueError, AssertionError, MemoryError) as error:
        raise InputError(f"the ELF file is damaged or cut short ({error})") from None


def _elf_ptx(elf: Any) -> list[str]:
    modules = []
    for section in elf.iter_sections():
        if section.name in (".nv_fatbin", "__nv_relfatbin"):
            modules += _fatbin_ptx(section.data())
        elif section.name.startswith(".nv_debug_ptx_txt"):
            ptx = _text(section.data().replace(b"\0", b"\n"))
            # A linked cubin has a section for each module, and its tables number the lines of them all.
            modules.append(with_source_lines(ptx, elf) if section.name == ".nv_debug_ptx_txt" else ptx)
    return list(dict.fromkeys(modules))


def _fatbin_ptx(data: bytes) -> list[str]:
    modules = []
    for entries in _containers(data):
        found = [_text(_unpack(entry)) for entry in entries if entry.kind == _PTX_ENTRY]
        cubins = (_unpack(entry) for entry in entries if entry.kind == _CUBIN_ENTRY)
        modules += found or [
            ptx for cubin in cubins if cubin.startswith(_ELF_MAGIC) for ptx in embedded_ptx(cubin)
        ]
    return modules


def _containers(data: bytes) -> Iterator[list[_Entry]]:
    """The entries of each fatbin in `data`; a linker lays several end to end."""
    start = data.find(_FATBIN_MAGIC)
    while start >= 0:
        header_bytes, size = _read(_FATBIN_HEADER, data, start)
        end = start + max(header_bytes, _FATBIN_HEADER.size) + size
        if end > len(data):
            raise InputError("the fatbin is cut short")
        yield list(_entries(data, end - size, end))
        start = data.find(_FATBIN_MAGIC, end)


def _entries(data: bytes, position: int, end: int) -> Iterator[_Entry]:
    while position < end:
        kind, header_bytes, size, packed_bytes, flags, unpacked_bytes = _read(_ENTRY_HEADER, data, position)
        start = position + header_bytes
        if header_bytes < _ENTRY_HEADER.size or start + size > end:
            raise InputError("the fatbin is damaged")
        yield _Entry(kind, data[start : start + (packed_bytes or size)], flags, unpacked_bytes)
        position = start + size


def _read(layout: struct.Struct, data: bytes, position: int) -> tuple[int, ...]:
    if position + layout.size > len(data):
        raise InputError("the fatbin is cut short")
    return layout.unpack_from(data, position)


def _unpack(entry: _Entry) -> bytes:
    _, payload, flags, size = entry
    if not flags & (_LZ4_FLAG | _ZSTD_FLAG):
        return payload
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"an entry of the fatbin unpacks to more than the limit of {MAX_FILE_BYTES >> 20} MiB"
        )
    try:
        import cramjam
    except ImportError:
        raise ToolError(
            "reading a compressed fatbin needs the cramjam package: pip install cramjam"
        ) from None
    unpacked = bytearray(size)
    try:
        if flags & _ZSTD_FLAG:
            written = cramjam.zstd.decompress_into(payload, unpacked)
        else:
            written = cramjam.lz4.decompress_block_into(payload, unpacked, output_len=size)
    except cramjam.DecompressionError as error:
        raise InputError(f"the fatbin is damaged ({error})") from None
    return bytes(unpacked[:written])


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode("utf-8", errors="replace")
