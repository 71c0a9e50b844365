"""AMDGCN listings, each with what a launch needs, from a listing, a code object, a library or HIP source."""

import io
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from unrace.binaries import bundle, elf, images, tools
from unrace.binaries.disassembly import amdgcn_of
from unrace.isa.amd import metadata
from unrace.isa.amd.variables import as_directives
from unrace.model.errors import InputError, ToolError, UnraceError
from unrace.plumbing import fields
from unrace.plumbing.overwrites import note_read
from unrace.plumbing.reading import PathLike, decode
from unrace.sources.overrides import LaunchOptions

DEFAULT_ARCH = "gfx942"
COMPILE_LIMIT_SECONDS = 900
_LISTING_SUFFIXES = (".amdgcn", ".s", ".asm")
_CPP_SUFFIXES = (".cu", ".cuh", ".cpp", ".cc")
_DISTANCE = re.compile(
    r"(?P<start>\ts_getpc_b64 s\[\d+:\d+\] *// (?P<address>[0-9A-F]+):.*\n(?:;.*\n)*\ts_add_u32 s\d+, s\d+, )"
    r"(?P<low>0x[0-9a-f]+|-?\d+)(?P<middle> .*\n(?:;.*\n)*\ts_addc_u32 s\d+, s\d+, )\S+"
)


def listings_in(path: PathLike, data: bytes, options: LaunchOptions) -> tuple[str, list[str]] | None:
    """How reports call them, and the listings. None if this is not AMD code."""
    name, suffix, arch = os.fspath(path), Path(path).suffix.lower(), options.get("arch") or ""
    if data.startswith(images.MAGICS):
        if not _holds_amd_code(data, arch):
            return None
        with fields.within(name):
            return f"{name} (AMDGCN)", _disassembled(data, arch)
    if suffix == ".hip" or (suffix in _CPP_SUFFIXES and arch.startswith("gfx")):
        return f"{name} (AMDGCN)", [_compiled(Path(path), arch or DEFAULT_ARCH, options)]
    if suffix in _LISTING_SUFFIXES or b".amdhsa_kernel " in data:
        from unrace.isa.amd import listing  # slow to load, and most checks are of PTX

        return (name, [text]) if listing.is_listing(text := decode(data, name)) else None
    return None


def _holds_amd_code(data: bytes, arch: str) -> bool:
    if data.startswith(bundle.MAGICS) or elf.machine(data) == elf.AMDGPU or arch.startswith("gfx"):
        return True
    return not arch and any(f"\0{section}\0".encode() in data for section in bundle.SECTIONS)


def _disassembled(data: bytes, arch: str) -> list[str]:
    listings = []
    for image in images.images(io.BytesIO(data), arch or None):
        if isinstance(image, UnraceError):
            raise image
        if image.data.startswith(elf.MAGIC) and elf.machine(image.data) == elf.AMDGPU:
            listings += [_listing_of(image)] if elf.amd_descriptors(image.data) else []
    if not listings:
        raise InputError(f"it has no kernel for {arch or 'an AMD GPU'}")
    return listings


def _listing_of(image: images.Image) -> str:
    header = [f'.amdgcn_target "amdgcn-amd-amdhsa--{image.arch}"']
    header += (f".type {function},@function" for function in elf.amd_functions(image.data))
    described = metadata.as_directives(elf.amd_descriptors(image.data), elf.amd_metadata(image.data))
    with amdgcn_of(image) as code:
        return "\n".join([*header, named_addresses(code.read(), elf.amd_symbols(image.data)), described])


def named_addresses(disassembly: str, symbols: Sequence[elf.Symbol]) -> str:
    """As a compiler prints them, and not as distances. The first symbol that covers an address names it."""
    used: dict[elf.Symbol, None] = {}

    def named(found: re.Match[str]) -> str:
        target = int(found["address"], 16) + 4 + (int(found["low"], 0) + (1 << 31)) % (1 << 32) - (1 << 31)
        for each in symbols:
            if 0 <= (offset := target - each.address) < (1 if each.is_function else each.size):
                used[each] = None
                low, high = f"{each.name}@rel32@lo+{offset + 4}", f"{each.name}@rel32@hi+{offset + 12}"
                return found["start"] + low + found["middle"] + high
        return found[0]

    code = _DISTANCE.sub(named, disassembly)
    variables = (as_directives(each.name, each.size, each.contents) for each in used if not each.is_function)
    return "\n".join([code, *variables])


def _compiled(path: Path, arch: str, options: LaunchOptions) -> str:
    """No response file: hipcc takes one for a list of objects to link."""
    if not arch.startswith("gfx"):
        raise InputError(f"HIP cannot be compiled for {arch}; give --arch gfx942 or gfx950")
    flags = ["-x", "hip", f"--offload-arch={arch}", "--cuda-device-only", "-S", "-O3", "-std=c++20", "-w"]
    flags += ["-mllvm", "-amdgpu-atomic-optimizer-strategy=None"]  # which would hide each lane's own result
    flags += ["-gline-tables-only", *(options.get("nvcc_flags") or ())]
    flags += (f"-I{Path(folder).absolute()}" for folder in options.get("include") or ())
    flags += (f"-D{macro}" for macro in options.get("define") or ())
    with tempfile.TemporaryDirectory(prefix="unrace-") as scratch:
        output, headers = Path(scratch, "kernel.s"), Path(scratch, "headers.d")
        flags += [str(path.absolute()), "-o", str(output), "-MD", "-MF", str(headers)]
        try:
            tools.run([tools.require("hipcc"), *flags], timeout_s=COMPILE_LIMIT_SECONDS)
        except ToolError as error:
            raise ToolError(f"cannot compile {path}: {error}") from None
        read = headers.read_text(encoding="utf-8", errors="surrogateescape") if headers.exists() else ""
        note_read(*(name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |\S)+", read)))
        text = output.read_text(encoding="utf-8", errors="replace")
    if not metadata.kernel_names(text):
        raise InputError(f"{path} defines no __global__ function; a template has to be instantiated")
    return text
