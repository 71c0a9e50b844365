"""Lets compiled CUDA programs, whether they are the command or are started by it, find the absent GPU."""

import os
import shlex
import sys
from pathlib import Path

from unrace.binaries import elf, fatbin
from unrace.model.errors import InputError, ToolError
from unrace.programs.recording import SPOOL_VARIABLE
from unrace.virtual.cuda import library
from unrace.virtual.cuda.in_process import FOLDER_VARIABLE

_CUDA_LIBRARIES = ("libcudart.so", "libcuda.so")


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


def environment(imports: set[str] | None, spool: Path) -> dict[str, str]:
    """`imports` are those of the command, if it is itself a compiled program."""
    if not library.compiler():
        if imports is not None:
            raise ToolError(
                "running a compiled program with no GPU needs a C compiler, such as gcc, on the PATH"
            )
        return {}
    library.build(folder := spool / "lib", imports or ())
    server = shlex.join([sys.executable, "-P", "-m", "unrace.programs.server", str(spool)])
    settings = {
        FOLDER_VARIABLE: str(folder),
        "_UNRACE_SERVER": f"unset {SPOOL_VARIABLE} LD_PRELOAD; {server} &",
    }
    if imports is not None:
        settings["LD_PRELOAD"] = " ".join(
            [*os.environ.get("LD_PRELOAD", "").split(), *library.preloads(folder, imports)]
        )
    return settings | library.environment(folder)
