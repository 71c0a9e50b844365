"""No output replaces a file that the run has read, in this process or in a Python process that it starts.

Python's audit hook sees every `open`, so no reader has to remember to say so. What a process cannot see,
such as a compiler's headers or a compiled program's data, its caller passes to `note_read`.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from unrace.model.errors import InputError
from unrace.plumbing.reading import PathLike

_FOLDER_VARIABLE = "_UNRACE_OUTPUTS"
_CODE_SUFFIXES = (
    ".py",
    ".cu",
    ".cuh",
    ".h",
    ".hpp",
    ".c",
    ".cc",
    ".cpp",
    ".toml",
    ".so",
    ".cubin",
    ".fatbin",
)
# For each output that exists already, the file whose presence says that it was read.
_marks: dict[str, Path] = {}


@contextmanager
def protecting(*outputs: PathLike | None) -> Iterator[None]:
    """Watch these outputs. An imported module may be read from its bytecode, so code is refused outright."""
    paths = [Path(each) for each in outputs if each and str(each) != "-"]
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise InputError(f"{paths[-1]} is named for two outputs")
    existing = [path for path in paths if os.path.isfile(path)]
    for path in existing:
        if path.suffix.lower() in _CODE_SUFFIXES:
            raise _refusal(path)
    if not existing or _FOLDER_VARIABLE in os.environ:  # The outermost command's outputs are the user's.
        join()
        yield
        return
    with tempfile.TemporaryDirectory(prefix="unrace-") as folder:
        for path in existing:
            Path(folder, _identity(path)).touch()
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            join()
            yield
        finally:
            del os.environ[_FOLDER_VARIABLE]
            _marks.clear()


def join() -> None:
    """Watch the outputs of the command that started this process."""
    with suppress(OSError, KeyError):
        folder = Path(os.environ[_FOLDER_VARIABLE])
        _marks.update({name: folder / f"{name}.read" for name in os.listdir(folder)})
        _install_hook()


def note_read(*paths: PathLike) -> None:
    for path in paths:
        with suppress(OSError, ValueError, KeyError):
            _marks[_identity(path)].mkdir()


def require_unread(*outputs: PathLike | None) -> None:
    for path in filter(None, outputs):
        with suppress(OSError, ValueError, KeyError):
            if _marks[_identity(path)].exists():
                raise _refusal(path)


@contextmanager
def unnoticed(*outputs: PathLike) -> Iterator[None]:
    """For reading an earlier output that is no input."""
    names = {_identity(path) for path in outputs if os.path.exists(path)}
    marks = {name: _marks.pop(name) for name in names & _marks.keys()}
    try:
        yield
    finally:
        _marks.update(marks)


def _refusal(path: PathLike) -> InputError:
    return InputError(f"{path} is an input, which is never overwritten; name another file")


def _identity(path: PathLike) -> str:
    """The same through any link."""
    status = os.stat(path)
    return f"{status.st_dev}-{status.st_ino}"


@cache
def _install_hook() -> None:
    def hook(event: str, details: tuple[Any, ...]) -> None:
        if _marks and event == "open" and details[2] & os.O_ACCMODE != os.O_WRONLY:
            note_read(details[0])

    sys.addaudithook(hook)
