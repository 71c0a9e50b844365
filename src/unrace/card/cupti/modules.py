"""The code that a program has loaded, and the PTX of each kernel in it."""

import ctypes
import hashlib
import inspect
import os
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from unrace.binaries.embedded_ptx import embedded_ptx, is_binary
from unrace.card.cupti.calls import (
    FILE_LOADS,
    IMAGE_LOADS,
    LIBRARY_LOADS,
    UNLOADS,
    CallbackData,
    Handler,
    LoadCall,
    Start,
)
from unrace.card.driver import Driver
from unrace.sources.modules import kernel_names

_WRAPPER_MAGIC, _FATBIN_MAGIC, _ELF_MAGIC = 0x466243B1, 0xBA55ED50, 0x464C457F
_TARGET = re.compile(r"^\s*\.target\s+sm_(\d+)", re.MULTILINE)
_NOT_CODE = re.compile(r"//[^\n]*|^\s*\.(?:loc|file)\s[^\n]*|\.section\s[^{]*\{[^}]*\}|\s", re.MULTILINE)
_TRITON_FRAMES = 8


@dataclass
class Code:
    """One module or library. `source` is PTX that was found beside it, with a full line table."""

    data: bytes = b""
    address: int = 0
    source: str = ""
    _modules: dict[str, list[tuple[str, set[str]]]] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def image(self) -> bytes:
        return self.data or image_at(self.address)

    @cached_property
    def digest(self) -> bytes:
        """Of code that was made at run time. Code in a program's own files is the same in every run."""
        return hashlib.sha256(self.data).digest()

    def _read_modules(self, arch: str) -> list[tuple[str, set[str]]]:
        image = self.image
        texts = embedded_ptx(image, arch) if is_binary(image) else [image.decode(errors="replace")]
        # A file beside a cubin can be stale, so it only stands in for PTX that says the same.
        if self.source and len(texts) == 1 and _NOT_CODE.sub("", texts[0]) == _NOT_CODE.sub("", self.source):
            texts = [self.source]
        return [(text, set(kernel_names(text))) for text in texts]

    def ptx_of(self, kernel: str, target: int | None, arch: str) -> str | None:
        """PTX for another target than the one that runs may be other code, so it does not count."""
        if arch not in self._modules:
            self._modules[arch] = self._read_modules(arch)
        for text, kernels in self._modules[arch]:
            if kernel in kernels and (found := _TARGET.search(text)) and target in (None, int(found[1])):
                return text
        return None


class Modules:
    def __init__(self) -> None:
        self._by_handle: dict[int, Code] = {}
        self._libraries: dict[int, None] = {}

    def code_of(self, driver: Driver, start: Start) -> Code | None:
        if start.owner not in self._by_handle:
            # A library's kernel can be launched as a function of a module that the driver made for it.
            for library in reversed(self._libraries):
                if driver.library_function(library, start.kernel) == start.function:
                    return self._by_handle[library]
        return self._by_handle.get(start.owner)

    def unloaded(self, call: int, data: CallbackData) -> None:
        handle = ctypes.c_void_p.from_address(data.parameters).value or 0
        self._by_handle.pop(handle, None)
        self._libraries.pop(handle, None)

    def handlers(self) -> dict[int, Handler]:
        return dict.fromkeys((*IMAGE_LOADS, *FILE_LOADS), self.loaded) | dict.fromkeys(UNLOADS, self.unloaded)

    def loaded(self, call: int, data: CallbackData) -> None:
        if not data.is_exit or data.status[0]:
            return
        load = LoadCall.from_address(data.parameters)
        if call in FILE_LOADS:
            path = Path(os.fsdecode(ctypes.string_at(load.source)))
            beside = path.with_suffix(".ptx")
            code = Code(
                path.read_bytes(), source=beside.read_text(errors="replace") if beside.is_file() else ""
            )
        elif _word(load.source) == _WRAPPER_MAGIC:
            code = Code(
                address=load.source
            )  # Part of a program's file, and perhaps large: read it on demand.
        else:
            code = Code(image_at(load.source), source=_triton_ptx())
        self._by_handle[load.handle[0]] = code
        if call in LIBRARY_LOADS:
            self._libraries[load.handle[0]] = None


def how_to_get_ptx(target: int) -> str:
    gencode = f"-gencode arch=compute_{target},code=compute_{target}"
    return f"it carries no PTX: build it with -lineinfo, or with {gencode} for this GPU"


@lru_cache(maxsize=16)
def ptx_name(ptx: str) -> str:
    return f"{hashlib.sha256(ptx.encode()).hexdigest()[:8]}.ptx"


def _word(address: int) -> int:
    return int.from_bytes(ctypes.string_at(address, 4), "little")


def image_at(address: int, read: Callable[[int, int], bytes] = ctypes.string_at) -> bytes:
    """The driver takes no length, so it comes from the image's own header."""

    def header(layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack(layout, read(address + offset, struct.calcsize(layout)))

    (magic,) = header("<I", 0)
    if magic == _WRAPPER_MAGIC:
        return image_at(header("<Q", 8)[0], read)
    if magic == _FATBIN_MAGIC:
        return read(address, sum(header("<HQ", 6)))
    if magic != _ELF_MAGIC:
        return read(address, -1)  # PTX, up to its NUL
    programs, sections = header("<QQ", 32)
    program_bytes, program_count, section_bytes, section_count = header("<4H", 54)
    ends = programs + program_bytes * program_count, sections + section_bytes * section_count
    return read(address, max(ends))


def _triton_ptx() -> str:
    """The PTX of the Triton kernel that is loading itself, if one is. This needs no import of Triton."""
    frame = inspect.currentframe()
    for _ in range(_TRITON_FRAMES):
        if frame and frame.f_code.co_name == "_init_handles":
            return getattr(frame.f_locals.get("self"), "asm", {}).get("ptx", "")
        frame = frame and frame.f_back
    return ""
