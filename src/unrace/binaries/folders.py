"""The files that the paths given to `scan` stand for: folders and wheels are opened, one file at a time.

A file that was asked for by name, or whose suffix promises GPU code, has to hold some. Others in a folder are
looked at and passed over.
"""

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO, NamedTuple

from unrace.binaries.images import MAGICS
from unrace.model.errors import InputError

MAX_MEMBER_BYTES = 8 << 30
_ZIP_MAGIC = b"PK\x03\x04"
_WHEELS = (".whl", ".zip")
_GPU_SUFFIXES = {".cubin", ".fatbin", ".hsaco", ".co", ".hipfb", ".sass", ".amdgcn", ".ptx", ".whl"}
_ASSEMBLY_SUFFIXES = {".s", ".asm", ".isa", ".lst", ".dis", ".txt"}
# In a Triton cache these repeat the cubin and the AMDGCN listing, which needs no disassembler.
_TRITON_REPEATS = {".ptx": ".cubin", ".sass": ".cubin", ".hsaco": ".amdgcn"}


class Found(NamedTuple):
    """`file` is open until the next one is asked for, and None if the file cannot hold GPU code."""

    name: str
    file: IO[bytes] | None
    must_hold_code: bool = False


def walk(path: Path) -> Iterator[Found | InputError]:
    if not path.is_dir():
        yield from _file(path, is_named=True)
        return
    errors: list[OSError] = []
    visited = set()
    for folder, folders, files in os.walk(path, onerror=errors.append, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders.sort()
        for file in (Path(folder, name) for name in sorted(files)):
            if (real := os.path.realpath(file)) not in visited and not _is_triton_repeat(file):
                visited.add(real)
                yield from _file(file, is_named=False)
    yield from (InputError(f"cannot read {error.filename}: {error.strerror}") for error in errors)


def _is_triton_repeat(path: Path) -> bool:
    """A file of a Triton cache that is a step on the way to a kernel beside it, or a copy of that kernel."""
    if not path.with_name(f"__grp__{path.stem.removeprefix('__grp__')}.json").exists():
        return False
    twin = _TRITON_REPEATS.get(path.suffix)
    return path.with_suffix(twin).exists() if twin else not _promises_code(path)


def _file(path: Path, is_named: bool) -> Iterator[Found | InputError]:
    promises = is_named or _promises_code(path)
    try:
        if not path.is_file() and not promises:
            yield Found(str(path), None)
        elif path.exists() and not path.is_file() and not is_named:
            yield InputError(f"{path} is not a regular file")
        else:
            with path.open("rb") as file:
                yield from _opened(str(path), file, promises)
    except (OSError, ValueError) as error:
        yield InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")


def _promises_code(path: PurePath) -> bool:
    return path.suffix.lower() in _GPU_SUFFIXES


def _is_worth_reading(path: PurePath, start: bytes) -> bool:
    return start.startswith(MAGICS) or path.suffix.lower() in _ASSEMBLY_SUFFIXES


def _opened(name: str, file: IO[bytes], promises: bool) -> Iterator[Found | InputError]:
    if not file.seekable():  # a pipe
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield from _opened(name, copy, promises)
        return
    start = file.read(32)
    if start.startswith(_ZIP_MAGIC) and (promises or name.lower().endswith(_WHEELS)):
        yield from _wheel(name, file)
    else:
        yield Found(name, file if promises or _is_worth_reading(PurePath(name), start) else None, promises)


def _wheel(name: str, file: IO[bytes]) -> Iterator[Found | InputError]:
    try:
        wheel = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError) as error:
        yield InputError(f"{name}: the archive is damaged or cut short ({error})")
        return
    for member in wheel.infolist():
        try:
            if not member.is_dir():
                yield from _member(f"{name}/{member.filename}", wheel, member)
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            NotImplementedError,
            RuntimeError,
            OSError,
        ) as error:
            yield InputError(f"{name}/{member.filename}: cannot unpack it ({error})")


def _member(name: str, wheel: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[Found | InputError]:
    promises = _promises_code(PurePath(name)) and not name.lower().endswith(_WHEELS)
    with wheel.open(member) as packed:
        start = packed.read(32)
        if not promises and not _is_worth_reading(PurePath(name), start):
            yield Found(name, None)
        elif member.file_size > MAX_MEMBER_BYTES:
            yield InputError(f"{name} unpacks to more than the limit of {MAX_MEMBER_BYTES >> 30} GiB")
        else:
            with tempfile.TemporaryFile() as copy:
                copy.write(start)
                shutil.copyfileobj(packed, copy)
                yield Found(name, copy, promises)
