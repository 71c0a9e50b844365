"""The GPU code inside a binary file: itself, a fatbin's entries, a bundle's, or those in a host library."""

import io
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from unrace.binaries import bundle, elf, fatbin
from unrace.binaries.compression import ZSTD_MAGIC, read_at, zstd_frame
from unrace.model.errors import InputError

_ARCHIVE = b"!<arch>\n"
MAGICS = (elf.MAGIC, fatbin.MAGIC, *bundle.MAGICS, _ARCHIVE)
_MEMBER_HEADER_BYTES = 60
# Libraries keep code in arrays too: 64-bit ELF with a GPU's OS and machine, in a fatbin or Zstandard or not.
_GPU_ELF = re.compile(rb"\x7fELF\x02\x01\x01[\x33\x41\x40].\0{7}[\x01-\x03]\0[\xbe\xe0]\0", re.DOTALL)
_EMBEDDED = (
    _GPU_ELF,
    re.compile(re.escape(fatbin.MAGIC + b"\x01\0\x10\0")),
    re.compile(re.escape(ZSTD_MAGIC)),
)
_ALLOCATED, _EXECUTABLE = 2, 4
_CHUNK_BYTES = 1 << 20


class Image(NamedTuple):
    """A cubin, an AMD code object, or PTX that has no cubin beside it."""

    arch: str
    data: bytes


def images(file: IO[bytes], arch: str | None = None) -> Iterator[Image | InputError]:
    """Those for `arch`, or all. Damage gives an error in an image's place, or in that of all the rest."""
    try:
        for found in _images(file, arch):
            if isinstance(found, InputError) or arch in (None, found.arch):
                yield found
    except InputError as error:
        yield error


def _images(file: IO[bytes], arch: str | None) -> Iterator[Image | InputError]:
    size = file.seek(0, io.SEEK_END)
    header = read_at(file, 0, min(size, elf.HEADER_BYTES))
    if header.startswith(fatbin.MAGIC):
        yield from _in_fatbins(file, 0, size, arch)
    elif header.startswith(bundle.MAGICS):
        yield from map(_code_object, bundle.code_objects(file, 0, size))
    elif header.startswith(_ARCHIVE):
        for member in _members(file, size):
            yield from images(io.BytesIO(member), arch)
    elif not header.startswith(elf.MAGIC):
        raise InputError("it is not a cubin, a fatbin, a code object, a bundle or a library")
    elif elf.machine(header) in (elf.CUDA, elf.AMDGPU):
        yield _code_object(read_at(file, 0, size))
    else:
        yield from _in_host_binary(file, arch)


def _code_object(data: bytes) -> Image | InputError:
    if not data.startswith(elf.MAGIC) or elf.machine(data) not in (elf.CUDA, elf.AMDGPU):
        return InputError("it holds GPU code that is damaged, or not yet compiled to machine code")
    try:
        return Image(elf.target(data), data)
    except InputError as error:
        return error


def _in_fatbins(file: IO[bytes], start: int, end: int, arch: str | None) -> Iterator[Image | InputError]:
    for entries in fatbin.containers(file, start, end):
        built = {entry.sm for entry in entries if entry.kind == fatbin.CUBIN}
        for entry in entries:
            is_needed = entry.kind == fatbin.CUBIN or (entry.kind == fatbin.PTX and entry.sm not in built)
            if is_needed and arch in (None, f"sm_{entry.sm}"):
                try:
                    data = entry.read(file)
                    yield _code_object(data) if entry.kind == fatbin.CUBIN else Image(f"sm_{entry.sm}", data)
                except InputError as error:
                    yield error


def _in_host_binary(file: IO[bytes], arch: str | None) -> Iterator[Image | InputError]:
    with elf.opened(file) as host:
        sections = [
            (section.name, section["sh_offset"], section["sh_offset"] + section["sh_size"])
            for section in host.iter_sections("SHT_PROGBITS")
            if section["sh_flags"] & (_ALLOCATED | _EXECUTABLE) == _ALLOCATED
        ]
    for name, start, end in sections:
        if name in fatbin.SECTIONS:
            yield from _in_fatbins(file, start, end, arch)
        elif name in bundle.SECTIONS:
            yield from map(_code_object, bundle.code_objects(file, start, end))
        else:
            yield from _in_data(file, start, end, arch)


def _in_data(file: IO[bytes], start: int, end: int, arch: str | None) -> Iterator[Image | InputError]:
    taken = start
    for position in _signatures(file, start, end):
        if position < taken or end - position < elf.HEADER_BYTES:
            continue
        header = read_at(file, position, elf.HEADER_BYTES)
        if header.startswith(ZSTD_MAGIC):
            if _GPU_ELF.match(unpacked := zstd_frame(file, position, end)):
                yield _code_object(unpacked)
            continue
        is_fatbin = header.startswith(fatbin.MAGIC)
        size = fatbin.extent(header) if is_fatbin else elf.extent(header)
        if elf.HEADER_BYTES < size <= end - position:
            taken = position + size
            if is_fatbin:
                yield from _in_fatbins(file, position, taken, arch)
            else:
                yield _code_object(read_at(file, position, size))


def _signatures(file: IO[bytes], start: int, end: int) -> Iterator[int]:
    for chunk_start in range(start, end, _CHUNK_BYTES):
        chunk = read_at(file, chunk_start, min(_CHUNK_BYTES + elf.HEADER_BYTES, end - chunk_start))
        offsets = sorted(match.start() for pattern in _EMBEDDED for match in pattern.finditer(chunk))
        yield from (chunk_start + offset for offset in offsets if offset < _CHUNK_BYTES)


def _members(file: IO[bytes], end: int) -> Iterator[bytes]:
    """The object files of a static library."""
    position = len(_ARCHIVE)
    while position < end:
        stated = read_at(file, position, _MEMBER_HEADER_BYTES)[48:58].strip()
        if not stated.isdigit():
            raise InputError("the archive is damaged")
        member = read_at(file, position + _MEMBER_HEADER_BYTES, int(stated))
        if member.startswith(elf.MAGIC):
            yield member
        position += _MEMBER_HEADER_BYTES + len(member) + len(member) % 2
