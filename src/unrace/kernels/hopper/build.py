"""From a kernel's source and macros to PTX and machine code, kept on disk between processes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from unrace.binaries import ptxas, tools
from unrace.model.errors import ToolError
from unrace.plumbing.cache import Cache, default_folder, digest
from unrace.sources.nvcc import compile_cuda

SOURCES = Path(__file__).parent / "cuda"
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
    (source,) = SOURCES.glob(f"*/{variant.name}.cu")
    key = digest("kernel ptx", str(source), _sources_digest(), _identity(tools.find("nvcc")), *define)
    return _remembered(key, lambda: compile_cuda(source, ARCH, include=[SOURCES], define=define))


def image_of(variant: Variant) -> bytes:
    """What the driver loads. It is made from the very PTX that a check sees."""
    ptx = ptx_of(variant)
    if not (assemblers := ptxas.assemblers(ptx)):
        return ptx.encode()
    key, options = digest("kernel cubin", ptx, _identity(assemblers[0])), [f"-arch={ARCH}a", "-lineinfo"]
    try:
        return bytes.fromhex(_remembered(key, lambda: ptxas.assemble(ptx, options).cubin.hex()))
    except ToolError:  # Each is older than the compiler.
        return ptx.encode()


def _remembered(key: str, make: Callable[[], str]) -> str:
    store = Cache(default_folder())
    if (value := store.get(key)) is None:
        store.put(key, value := make())
    return value


@cache
def _identity(tool: Path | None) -> str:
    return str(tools.version(tool)) if tool else "nvrtc"


@cache
def _sources_digest() -> str:
    return digest(*(path.read_bytes() for path in sorted(SOURCES.glob("*/*.cu*"))))
