"""From a kernel's source and macros to PTX and machine code, kept on disk between processes."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from unrace.binaries import tools
from unrace.model.errors import ToolError
from unrace.plumbing.cache import Cache, default_folder, digest
from unrace.sources.nvcc import compile_cuda

SOURCES = Path(__file__).parent
ARCH = "sm_90"


@dataclass(frozen=True)
class Variant:
    """The kernel `name`, which `name.cu` defines, compiled with these macros."""

    name: str
    macros: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, name: str, **macros: int | str) -> "Variant":
        return cls(
            name,
            tuple((key, int(value) if isinstance(value, bool) else value) for key, value in macros.items()),
        )


@cache
def ptx_of(variant: Variant) -> str:
    define = [f"{key}={value}" for key, value in variant.macros]
    source = SOURCES / f"{variant.name}.cu"
    key = digest("kernel ptx", str(source), _sources_digest(), _identity(tools.find("nvcc")), *define)
    return _remembered(key, lambda: compile_cuda(source, ARCH, define=define))


def image_of(variant: Variant) -> bytes:
    """What the driver loads. It is made from the very PTX that a check sees."""
    ptx = ptx_of(variant)
    for ptxas in tools.candidates("ptxas"):
        with suppress(ToolError):  # This one is older than the compiler.
            return _assembled(ptx, ptxas)
    return ptx.encode()


def _assembled(ptx: str, ptxas: Path) -> bytes:
    def assemble() -> str:
        with tempfile.TemporaryDirectory(prefix="unrace-") as scratch:
            source, cubin = Path(scratch, "kernel.ptx"), Path(scratch, "kernel.cubin")
            source.write_text(ptx, encoding="utf-8")
            tools.run([ptxas, f"-arch={ARCH}a", "-lineinfo", source, "-o", cubin])
            return cubin.read_bytes().hex()

    return bytes.fromhex(_remembered(digest("kernel cubin", ptx, _identity(ptxas)), assemble))


def _remembered(key: str, make: Callable[[], str]) -> str:
    store = Cache(default_folder())
    if (value := store.get(key)) is None:
        store.put(key, value := make())
    return value


def _identity(tool: Path | None) -> str:
    return str(tools.version(tool)) if tool else "nvrtc"


@cache
def _sources_digest() -> str:
    return digest(*(path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))))
