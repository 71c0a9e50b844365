"""Find and run the vendors' compilers and disassemblers.

A tool is looked for in `UNRACE_<NAME>`, on the PATH, in the CUDA and ROCm toolkits, in NVIDIA's wheels and in
Triton's, in that order. Nothing here imports Triton.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path

from unrace.model.errors import ToolError

MIN_LLVM = 20  # the first release that decodes gfx950

_INSTALL = {
    "ptxas": "pip install nvidia-cuda-nvcc",
    "nvcc": "pip install nvidia-cuda-nvcc, or install the CUDA toolkit",
    "nvdisasm": "pip install nvidia-cuda-nvdisasm",
    "cuobjdump": "pip install nvidia-cuda-cuobjdump",
    "hipcc": "install ROCm",
    "llvm-objdump": f"install ROCm, or LLVM {MIN_LLVM} or later (conda-forge has it as llvm-tools)",
}
_TOOLKITS = {"CUDA_HOME": "bin", "CUDA_PATH": "bin", "ROCM_PATH": "llvm/bin", "CONDA_PREFIX": "bin"}
_USUAL_FOLDERS = ("/usr/local/cuda/bin", "/opt/rocm/bin", "/opt/rocm/llvm/bin")
_WHEEL_FOLDERS = ("nvidia/cu13/bin", "nvidia/cuda_nvcc/bin", "triton/backends/nvidia/bin")
_OTHER_NAMES = {
    "ptxas": ("ptxas-blackwell",),
    "hipcc": ("amdclang++",),
    "llvm-objdump": tuple(f"llvm-objdump-{major}" for major in range(MIN_LLVM + 8, MIN_LLVM - 1, -1)),
}


def variable(name: str) -> str:
    """The environment variable that names this tool."""
    return "UNRACE_" + name.upper().replace("-", "_")


def candidates(name: str) -> list[Path]:
    """Every copy of a tool, the preferred one first. If its variable is set, only that one."""
    if chosen := os.environ.get(variable(name)):
        if not (found := shutil.which(chosen)):
            raise ToolError(f"{variable(name)} is set to {chosen!r}, which is not a program")
        return [Path(found)]
    copies: dict[Path, Path] = {}
    for folder in _folders():
        for spelling in (name, *_OTHER_NAMES.get(name, ())):
            if found := shutil.which(spelling, path=folder):
                copies.setdefault(Path(found).resolve(), Path(found))
    if name == "llvm-objdump":
        return [path for path in copies.values() if version(path) >= (MIN_LLVM,)]
    return list(copies.values())


def find(name: str) -> Path | None:
    return next(iter(candidates(name)), None)


def require(name: str) -> Path:
    """The preferred copy of a tool, or a ToolError that says how to install it."""
    if path := find(name):
        return path
    raise ToolError(f"{name} was not found: {_INSTALL[name]}, or set {variable(name)} to its path")


def run(
    command: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    timeout_s: float = 600,
    output: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a tool and return what it prints, unless that goes to `output`.

    A failure is a ToolError that quotes the tool's complaint.
    """
    name = Path(command[0]).name
    try:
        with output.open("wb") if output else nullcontext(subprocess.PIPE) as stdout:
            done = subprocess.run(
                command,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                timeout=timeout_s,
            )
    except subprocess.TimeoutExpired:
        raise ToolError(f"{name} did not finish in {timeout_s:g} s") from None
    except OSError as error:
        raise ToolError(f"{command[0]} could not be run: {error.strerror}") from None
    if done.returncode:
        complaint = "\n".join(done.stderr.strip().splitlines()[:20]) or f"exit status {done.returncode}"
        raise ToolError(f"{name} failed: {complaint}")
    return done


@cache
def version(path: Path) -> tuple[int, ...]:
    """A tool's version, such as (13, 0, 88); empty if it does not say."""
    try:
        banner = run([path, "--version"], timeout_s=30).stdout
    except ToolError:
        return ()
    found = re.search(r"(?:, V|LLVM version )(\d+(?:\.\d+)+)", banner)
    return tuple(map(int, found[1].split("."))) if found else ()


def release(path: Path) -> str:
    """How reports call one copy of a tool."""
    return ".".join(map(str, version(path))) or str(path)


def _folders() -> Iterator[str]:
    yield from filter(None, os.environ.get("PATH", "").split(os.pathsep))
    for toolkit, inner in _TOOLKITS.items():
        if root := os.environ.get(toolkit):
            yield os.path.join(root, inner)
    yield from _USUAL_FOLDERS
    for entry in filter(None, sys.path):
        for inner in _WHEEL_FOLDERS:
            yield os.path.join(entry, inner)
