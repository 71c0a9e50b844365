"""Starting a compiled CUDA program with the forwarder preloaded, and serving it until it ends."""

import os
import select
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from unrace.binaries import elf, fatbin, tools
from unrace.model.errors import InputError, ToolError
from unrace.programs import events
from unrace.programs.native.channel import Channel
from unrace.programs.native.runtime import Runtime
from unrace.programs.recorder import Plan

_CUDA_LIBRARIES = ("libcudart.so", "libcuda.so")
_TURN_S = 0.1


class Host:
    """The program needs `environment` and `descriptors`."""

    def __init__(self, runtime: Runtime, ours: socket.socket, theirs: socket.socket, library: int) -> None:
        self._runtime, self._ours, self._theirs = runtime, ours, theirs
        self.descriptors = (theirs.fileno(),)
        # By its descriptor, since LD_PRELOAD cannot spell a path with a space or a colon in it.
        preloads = [*os.environ.get("LD_PRELOAD", "").split(), f"/proc/{os.getpid()}/fd/{library}"]
        self.environment = {"LD_PRELOAD": " ".join(preloads), "_UNRACE_CHANNEL": str(theirs.fileno())}

    def serve(self, meanwhile: Callable[[], None]) -> None:
        """Answer the program's calls, once it has started, until it ends."""
        self._theirs.close()
        with self._ours, suppress(ConnectionError):
            while True:
                deadline = time.monotonic() + _TURN_S
                while select.select([self._ours], [], [], _TURN_S)[0] and time.monotonic() < deadline:
                    self._runtime.serve_one()
                meanwhile()


def cuda_imports(path: str) -> set[str] | None:
    """The functions that a compiled CUDA program takes from libraries; None for any other file."""
    try:
        with open(path, "rb") as file:
            if file.read(len(elf.MAGIC)) != elf.MAGIC:
                return None
            with elf.opened(file) as program:
                has_kernels = any(section.name in fatbin.SECTIONS for section in program.iter_sections())
                tags = (tag for table in program.iter_sections("SHT_DYNAMIC") for tag in table.iter_tags())
                uses_cuda = any(getattr(tag, "needed", "").startswith(_CUDA_LIBRARIES) for tag in tags)
                symbols = (
                    each for table in program.iter_sections("SHT_DYNSYM") for each in table.iter_symbols()
                )
                imports = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"}
    except OSError:  # Starting it will say why.
        return None
    if has_kernels and "__cudaRegisterFatBinary" not in imports:
        raise InputError(
            f"{path} has the CUDA runtime linked into it, where unrace cannot see its launches: "
            "link it with `nvcc -cudart shared`, or with CMAKE_CUDA_RUNTIME_LIBRARY=Shared"
        )
    return imports if uses_cuda else None


@contextmanager
def hosting(imports: set[str], plan: Plan, emit: events.Emit, folder: Path) -> Iterator[Host]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        runtime = Runtime(Channel(ours), plan, emit, imports)
        with _forwarder(runtime.names, folder).open("rb") as library:
            host, stray = Host(runtime, ours, theirs, library.fileno()), folder / "stray"
            host.environment["_UNRACE_STRAY"] = str(stray)
            yield host
            if stray.exists():
                runtime.note_stray_child()


def _forwarder(names: Sequence[str], folder: Path) -> Path:
    """Named as the driver is, so that a program linked with -lcuda starts, and none reaches a real GPU."""
    if not (compiler := shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")):
        raise ToolError("running a compiled program with no GPU needs a C compiler, such as gcc, on the PATH")
    (folder / "names.h").write_text("".join(f"FORWARD({at}, {name})\n" for at, name in enumerate(names)))
    source, library = Path(__file__).with_name("forwarder.c"), folder / "forwarder.so"
    flags = "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1"
    tools.run([compiler, *flags, "-I", folder, source, "-o", library, "-ldl"])
    return library
