"""Builds the libraries that a program finds in place of CUDA's.

It takes a moment, so each run builds its own.
"""

import os
import re
import shutil
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from unrace.binaries import tools

DRIVER = "libcuda.so.1"
RUNTIMES = ("libcudart.so.12", "libcudart.so.13")
# What is built meanwhile gets the shared runtime, and line info, with which even a cubin carries its PTX.
NVCC_FLAGS = "-cudart shared -lineinfo"
SPARE, SPARES = "unrace_spare_", 2048  # for the functions that a program asks for by name
_LINE_INFO = "libunrace_line_info.so"
_SUFFIXES = [version + stream for version in ("", "_v2", "_v3", "_v4") for stream in ("", "_ptsz", "_ptds")]
_CUDA_NAME = re.compile(r"(__cuda|cuda|cublas|cu)[A-Z]\w*", re.ASCII)
_HEADERS = ("cuda.h", "cuda_runtime_api.h")
_DECLARED = re.compile(r"\b(cu(?:da)?[A-Z]\w+)(?=\(|(?<=_v\d)\b)")


def compiler() -> str | None:
    return (
        shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
        if sys.platform == "linux"
        else None
    )


def build(folder: Path, imports: Iterable[str] = ()) -> None:
    """Beside the calls that are answered they have `imports`, so that a program naming those can start."""
    folder.mkdir(exist_ok=True)
    here, command = Path(__file__).parent, [compiler() or "cc", "-shared", "-fPIC"]
    # Taken from the text, since importing the handlers would load NumPy before the program does.
    listed = (
        re.findall(r'@answers\(\s*"([\w ]+)"', path.read_text(encoding="utf-8"))
        for path in here.rglob("*.py")
    )
    answered = {name + suffix for lists in listed for name in " ".join(lists).split() for suffix in _SUFFIXES}
    names = {
        *answered,
        *filter(_CUDA_NAME.fullmatch, (*imports, *_documented_names())),
        *(f"{SPARE}{at}" for at in range(SPARES)),
    }
    (folder / "names.h").write_text("".join(f"FORWARD({name})\n" for name in sorted(names)))
    (folder / "versions").write_text("".join(f"{runtime} {{}};" for runtime in RUNTIMES))
    source = here / "forwarder.c"
    tools.run(
        [*command, "-pthread", f"-Wl,-soname,{DRIVER}", "-I", folder, source, "-o", folder / DRIVER, "-ldl"]
    )
    tools.run([*command, "-c", "-fno-builtin", here / "host_io.c", "-o", folder / "host_io.o"])
    for runtime in RUNTIMES:  # These hold the version that programs ask for, and lead to the driver's.
        flags = (
            f"-Wl,-soname,{runtime},--no-as-needed,-rpath,$ORIGIN",
            "-Xlinker",
            f"--version-script={folder / 'versions'}",
        )
        tools.run([*command, *flags, folder / "host_io.o", folder / DRIVER, "-ldl", "-o", folder / runtime])
    (folder / "libcuda.so").symlink_to(DRIVER)


def preloads(folder: Path, imports: Collection[str]) -> list[str]:
    """For a compiled program: ahead even of a path that was built into it, and of cuBLAS."""
    if "nvrtcCompileProgram" not in imports:
        return [DRIVER, *RUNTIMES]
    source = Path(__file__).with_name("line_info.c")
    tools.run([compiler() or "cc", "-shared", "-fPIC", source, "-o", folder / _LINE_INFO, "-ldl"])
    return [DRIVER, *RUNTIMES, _LINE_INFO]


def environment(folder: Path) -> dict[str, str]:
    """In which programs find the libraries."""

    def with_folder(name: str) -> str:
        return os.pathsep.join(filter(None, (str(folder), os.environ.get(name))))

    flags = f"{os.environ.get('NVCC_APPEND_FLAGS', '')} {NVCC_FLAGS}".lstrip()
    return {
        "LD_LIBRARY_PATH": with_folder("LD_LIBRARY_PATH"),
        "LIBRARY_PATH": with_folder("LIBRARY_PATH"),
        "NVCC_APPEND_FLAGS": flags,
    }


def _documented_names() -> set[str]:
    """Those in NVIDIA's headers, if they are installed. Libraries link against many that they never call."""
    wheels = (
        Path(entry, "nvidia", inner) for entry in sys.path if entry for inner in ("cu13", "cuda_runtime")
    )
    roots = [*wheels, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    headers = filter(Path.is_file, (root / "include" / name for root in roots for name in _HEADERS))
    return {name for path in headers for name in _DECLARED.findall(path.read_text(errors="replace"))}
