"""An image that a program loads (PTX, a cubin or a fatbin), and the PTX of each kernel in it."""

import ctypes
import hashlib
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from unrace.binaries.embedded_ptx import embedded_ptx, is_binary
from unrace.sources.modules import kernel_names

_WRAPPER_MAGIC, _FATBIN_MAGIC, _ELF_MAGIC = 0x466243B1, 0xBA55ED50, 0x464C457F
_TARGET = re.compile(r"^\s*\.target\s+sm_(\d+)", re.MULTILINE)
_NOT_CODE = re.compile(r"//[^\n]*|^\s*\.(?:loc|file)\s[^\n]*|\.section\s[^{]*\{[^}]*\}|\s", re.MULTILINE)


@dataclass
class Code:
    """One module or library. `source` is PTX that was found beside it, with a full line table."""

    data: bytes = b""
    address: int = 0
    source: str = ""
    _modules: dict[str, list[tuple[str, set[str]]]] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_file(cls, path: Path) -> "Code":
        beside = path.with_suffix(".ptx")
        return cls(path.read_bytes(), source=beside.read_text(errors="replace") if beside.is_file() else "")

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

    def texts(self, arch: str) -> list[str]:
        """Each piece of PTX that can run on this architecture."""
        return [text for text, _ in self._pieces(arch)]

    def kernels(self, arch: str) -> list[str]:
        return sorted({name for _, names in self._pieces(arch) for name in names})

    def ptx_of(self, kernel: str, target: int | None, arch: str) -> str | None:
        """PTX for another target than the one that runs may be other code, so it does not count."""
        for text, kernels in self._pieces(arch):
            if kernel in kernels and (found := _TARGET.search(text)) and target in (None, int(found[1])):
                return text
        return None

    def _pieces(self, arch: str) -> list[tuple[str, set[str]]]:
        if arch not in self._modules:
            self._modules[arch] = self._read_modules(arch)
        return self._modules[arch]


def how_to_get_ptx(target: int) -> str:
    gencode = f"-gencode arch=compute_{target},code=compute_{target}"
    return f"it carries no PTX: build it with -lineinfo, or with {gencode} for this GPU"


@lru_cache(maxsize=16)
def ptx_name(ptx: str) -> str:
    return f"{hashlib.sha256(ptx.encode()).hexdigest()[:8]}.ptx"


def is_wrapper(address: int) -> bool:
    """Whether a fatbin that nvcc linked into a program starts here."""
    return int.from_bytes(ctypes.string_at(address, 4), "little") == _WRAPPER_MAGIC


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
