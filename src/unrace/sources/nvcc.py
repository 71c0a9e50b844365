"""PTX from CUDA C++, through nvcc or NVRTC."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from unrace.binaries import tools
from unrace.model.errors import InputError, ToolError
from unrace.plumbing import fields
from unrace.plumbing.overwrites import note_read
from unrace.plumbing.reading import PathLike, read_text

DEFAULT_ARCH = "sm_90"
COMPILE_LIMIT_SECONDS = 900
_SHOWN_ERROR_LINES = 20
_SHELL_SYNTAX = re.compile(r"""[$`;&|<>()"'\\\n]""")
_PLAIN = re.compile(r"[\w./=+-]+", re.ASCII)


def compile_cuda(
    path: PathLike,
    arch: str | None = None,
    *,
    include: Sequence[PathLike] = (),
    define: Sequence[str] = (),
    nvcc_flags: Sequence[str] = (),
) -> str:
    """The PTX of a `.cu` file, with line tables. `define` holds `NAME` or `NAME=VALUE`."""
    source = read_text(path)
    flags = [f"-arch={virtual_target(arch or DEFAULT_ARCH)}", "-lineinfo", *nvcc_flags]
    if not any(flag.lstrip("-").startswith("std") for flag in nvcc_flags):
        flags.append("-std=c++20")
    folders = [Path(folder).absolute() for folder in include]
    for folder in include:
        if not os.path.isdir(folder):
            raise InputError(f"the header folder {folder} does not exist")
    if nvcc := tools.find("nvcc"):
        return _with_nvcc(nvcc, source, Path(path), flags, folders, define)
    return _with_nvrtc(source, Path(path), flags, folders, define)


def virtual_target(arch: str) -> str:
    """`compute_90a` for `sm_90`: wgmma and tcgen05 exist only in the architecture-specific targets."""
    name = fields.arch(arch)
    if not name.startswith("sm_"):
        raise InputError(f"CUDA C++ cannot be compiled for {arch}")
    number = name.removeprefix("sm_")
    return f"compute_{number}a" if number.isdigit() and int(number) >= 90 else f"compute_{number}"


def _with_nvcc(
    nvcc: Path, source: str, path: Path, flags: list[str], include: list[Path], define: Sequence[str]
) -> str:
    """nvcc passes its arguments through a shell and splits them at commas, so it is given only plain ones.

    The source is compiled as a copy, odd folders go by a link's name, and odd macros become `#define` lines.
    """
    for flag in flags:
        if _SHELL_SYNTAX.search(flag):
            raise InputError(f"nvcc would hand the flag {flag!r} to a shell; use -I and -D for such text")
    with tempfile.TemporaryDirectory(prefix="unrace-") as scratch:
        folders = [path.absolute().parent, *include]
        aliases = [
            _plain_alias(folder, Path(scratch, f"include{index}")) for index, folder in enumerate(folders)
        ]
        flags = [*flags, f"-Xcompiler=-iquote{aliases[0]}", *(f"-I{alias}" for alias in aliases[1:])]
        flags += [f"-D{macro}" for macro in define if _PLAIN.fullmatch(macro)]
        prelude = [f"#define {macro.replace('=', ' ', 1)}" for macro in define if not _PLAIN.fullmatch(macro)]
        copy, output = Path(scratch, "unrace-source.cu"), Path(scratch, "module.ptx")
        headers = Path(scratch, "headers.d")
        copy.write_text("\n".join([*prelude, "#line 1", source]), encoding="utf-8")
        true_names = {str(copy): str(path.absolute())}
        true_names |= {f"{alias}/": f"{folder}/" for alias, folder in zip(aliases, folders, strict=True)}
        command = [
            nvcc,
            "-ptx",
            "-w",
            "--expt-relaxed-constexpr",
            "--extended-lambda",
            *flags,
            copy,
            *("-o", output, "-MD", "-MF", headers),
        ]
        try:
            tools.run([str(word) for word in command], timeout_s=COMPILE_LIMIT_SECONDS)
        except ToolError as error:
            raise ToolError(f"cannot compile {path}: {_renamed(str(error), true_names)}") from None
        listing = headers.read_text(encoding="utf-8", errors="surrogateescape")
        note_read(*(name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |\S)+", listing)))
        quoted = {alias: name.replace("\\", "\\\\").replace('"', '\\"') for alias, name in true_names.items()}
        return _renamed(output.read_text(encoding="utf-8", errors="replace"), quoted)


def _plain_alias(folder: Path, link: Path) -> Path:
    if _PLAIN.fullmatch(str(folder)):
        return folder
    link.symlink_to(folder)
    return link


def _renamed(text: str, names: dict[str, str]) -> str:
    for alias, name in names.items():
        text = text.replace(alias, name)
    return text


def _with_nvrtc(source: str, path: Path, flags: list[str], include: list[Path], define: Sequence[str]) -> str:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import find_nvidia_header_directory

        _, program = nvrtc.nvrtcCreateProgram(source.encode(), os.fsencode(path.absolute()), 0, [], [])
    except (ImportError, RuntimeError):
        raise ToolError(
            f"compiling {path} needs nvcc on PATH, or NVRTC: pip install cuda-bindings nvidia-cuda-nvrtc"
        ) from None
    folders = [
        path.absolute().parent,
        *include,
        *filter(None, map(find_nvidia_header_directory, ("cudart", "cccl"))),
    ]
    flags = [
        *flags,
        "-w",
        "-default-device",
        *(f"-I{each}" for each in folders),
        *(f"-D{each}" for each in define),
    ]
    options = [os.fsencode(flag) for flag in flags]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            complaint = log.rstrip(b"\0").decode(errors="replace").strip().splitlines()[:_SHOWN_ERROR_LINES]
            raise ToolError(f"cannot compile {path}: NVRTC failed: " + "\n".join(complaint))
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        return ptx.rstrip(b"\0").decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
