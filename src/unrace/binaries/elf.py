"""What is read from an ELF file without a disassembler: its machine, its target and its functions."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from unrace.binaries.compression import read_at
from unrace.model.errors import InputError

MAGIC = b"\x7fELF"
CUDA, AMDGPU = 190, 224
HEADER_BYTES = 64
_TABLES = struct.Struct("<32xQQI2xHHHH2x")  # where the segment and section tables are, flags, and their sizes
_AMD_TARGETS = {0x4C: "gfx942", 0x4F: "gfx950"}
_DESCRIPTOR_BYTES, _METADATA_NOTE = 64, ("AMDGPU", 32)
_AMD_TARGET_NOTE = re.compile(rb"-amd-amdhsa-\w*-(gfx[0-9a-f]+(?:-\d+)?(?:-generic)?)")
# The low nine bits of a 16-byte sm_90 instruction are 0x1F0 to 0x1F3 in HGMMA, IGMMA, BGMMA and QGMMA.
_GMMA_MASK, _GMMA_BITS = 0x1FC, 0x1F0


class CubinFunction(NamedTuple):
    name: str
    symbol: int
    has_gmma: bool


class Symbol(NamedTuple):
    """`contents` is None for a function, and for a variable that the file does not fill."""

    name: str
    address: int
    size: int
    is_function: bool = False
    contents: bytes | None = None


def machine(header: bytes) -> int:
    return int.from_bytes(header[18:20], "little")


def extent(header: bytes) -> int:
    """The file's length, where its tables come last, as they do in GPU code."""
    segments_at, sections_at, _, segment_bytes, segments, section_bytes, sections = _TABLES.unpack_from(
        header
    )
    return max(segments_at + segment_bytes * segments, sections_at + section_bytes * sections)


def target(image: bytes) -> str:
    """`sm_90` or `gfx950`, for a cubin or an AMD code object."""
    if len(image) < HEADER_BYTES or extent(image) > len(image):
        raise InputError("the ELF file is damaged or cut short")
    flags = _TABLES.unpack_from(image)[2]
    if machine(image) == CUDA:
        return f"sm_{(flags >> 8 if image[8] >= 8 else flags) & 0xFF}"  # CUDA 13 moved the field
    if known := _AMD_TARGETS.get(flags & 0xFF):
        return known
    noted = _AMD_TARGET_NOTE.search(image)
    return noted[1].decode() if noted else f"AMD machine {flags & 0xFF:#x}"


@contextmanager
def opened(file: IO[bytes]) -> Iterator[Any]:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        yield ELFFile(file)
    except (
        ELFError,
        OverflowError,
        ValueError,
        AssertionError,
        MemoryError,
        AttributeError,
        TypeError,
    ) as error:
        raise InputError(f"the ELF file is damaged or cut short ({error})") from None


def cubin_functions(image: bytes) -> list[CubinFunction]:
    with opened(io.BytesIO(image)) as elf:
        return [
            CubinFunction(
                section.name.removeprefix(".text."), section["sh_info"] & 0xFFFFFF, _has_gmma(image, section)
            )
            for section in elf.iter_sections("SHT_PROGBITS")
            if section.name.startswith(".text.")
        ]


def _has_gmma(image: bytes, section: Any) -> bool:
    words = np.frombuffer(image, "<u2", section["sh_size"] // 2, section["sh_offset"])
    return bool((words[::8] & _GMMA_MASK == _GMMA_BITS).any())


def amd_functions(image: bytes) -> list[str]:
    with opened(io.BytesIO(image)) as elf:
        return [symbol.name for symbol in _symbols(elf) if symbol["st_info"]["type"] == "STT_FUNC"]


def amd_symbols(image: bytes) -> list[Symbol]:
    """The functions and variables; then `.rodata` as a whole, since a private constant has no symbol."""
    with opened(io.BytesIO(image)) as elf:
        found = []
        for symbol in _symbols(elf):
            name, kind, start, size = (
                symbol.name,
                symbol["st_info"]["type"],
                symbol["st_value"],
                symbol["st_size"],
            )
            if kind == "STT_FUNC":
                found.append(Symbol(name, start, size, is_function=True))
            elif kind == "STT_OBJECT" and isinstance(symbol["st_shndx"], int) and not name.endswith(".kd"):
                found.append(_variable(image, elf.get_section(symbol["st_shndx"]), name, start, size))
        if constants := elf.get_section_by_name(".rodata"):
            found.append(_variable(image, constants, ".rodata", constants["sh_addr"], constants["sh_size"]))
        return found if elf["e_type"] != "ET_REL" else []  # Until it is linked, its distances are blank.


def _variable(image: bytes, section: Any, name: str, address: int, size: int) -> Symbol:
    start = section["sh_offset"] + address - section["sh_addr"]
    return Symbol(
        name,
        address,
        size,
        contents=image[start : start + size] if section["sh_type"] != "SHT_NOBITS" else None,
    )


def amd_descriptors(image: bytes) -> dict[str, bytes]:
    """Each kernel's descriptor, which says how it is started."""
    found = {}
    with opened(io.BytesIO(image)) as elf:
        for symbol in (each for each in _symbols(elf) if each.name.endswith(".kd")):
            section = elf.get_section(symbol["st_shndx"])
            start = section["sh_offset"] + symbol["st_value"] - section["sh_addr"]
            found[symbol.name.removesuffix(".kd")] = read_at(io.BytesIO(image), start, _DESCRIPTOR_BYTES)
    return found


def amd_metadata(image: bytes) -> list[dict[str, Any]]:
    """An entry for each kernel, with its arguments."""
    import msgspec

    with opened(io.BytesIO(image)) as elf:
        notes = (note for section in elf.iter_sections("SHT_NOTE") for note in section.iter_notes())
        packed = [note["n_descdata"] for note in notes if (note["n_name"], note["n_type"]) == _METADATA_NOTE]
        return [
            kernel for each in packed for kernel in msgspec.msgpack.decode(each).get("amdhsa.kernels", ())
        ]


def _symbols(elf: Any) -> Iterator[Any]:
    tables = (*elf.iter_sections("SHT_SYMTAB"), *elf.iter_sections("SHT_DYNSYM"))
    return (symbol for table in tables[:1] for symbol in table.iter_symbols())
