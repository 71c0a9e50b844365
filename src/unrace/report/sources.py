"""The source text behind a finding's file and line."""

import os
from pathlib import Path, PureWindowsPath

from unrace.model.errors import InputError
from unrace.plumbing.reading import decode

_MAX_SOURCE_BYTES = 32 << 20
_MAX_LINE_CHARACTERS = 240


class Sources:
    """Finds and remembers the files that one report quotes. `origin` is the file that a result came from."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], Path | None] = {}
        self._lines: dict[Path, list[str]] = {}

    def locate(self, file: str, origin: str = "") -> Path | None:
        if (file, origin) not in self._found:
            self._found[file, origin] = next(filter(os.path.isfile, _candidates(file, origin)), None)
        return self._found[file, origin]

    def name(self, file: str, origin: str = "") -> str:
        """The file's path from the working folder if it is below it."""
        path = self.locate(file, origin)
        if path is None:
            return file
        absolute = Path(os.path.abspath(path))
        return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute)

    def place(self, file: str, line: int, origin: str = "") -> str:
        return self.name(file, origin) + (f":{line}" if line > 0 else "")

    def excerpt(self, file: str, line: int, origin: str = "", context: int = 0) -> dict[int, str]:
        """The line and `context` lines each side, by number; empty if the file is not at hand."""
        path = self.locate(file, origin)
        if path is None:
            return {}
        if path not in self._lines:
            self._lines[path] = _read_lines(path)
        lines = self._lines[path]
        if not 1 <= line <= len(lines):
            return {}
        numbers = range(max(1, line - context), min(len(lines), line + context) + 1)
        return {number: _clipped(lines[number - 1].expandtabs(4).rstrip()) for number in numbers}


def _candidates(file: str, origin: str) -> list[Path]:
    """A line table's name is relative to where the compiler ran, or absolute on another machine."""
    folder = Path(origin).parent
    if not file or file == origin:
        return [Path(file)]
    beside = folder / PureWindowsPath(file).name  # this flavour splits at both kinds of slash
    return [folder / file, Path(file), beside, folder / os.pardir / file]


def _read_lines(path: Path) -> list[str]:
    try:
        return [] if path.stat().st_size > _MAX_SOURCE_BYTES else decode(path.read_bytes(), path).split("\n")
    except (OSError, InputError):
        return []


def _clipped(line: str) -> str:
    return line if len(line) <= _MAX_LINE_CHARACTERS else line[:_MAX_LINE_CHARACTERS] + "..."
