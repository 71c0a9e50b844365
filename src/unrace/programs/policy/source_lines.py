"""The whole text of the lines that findings name."""

from pathlib import Path

from unrace.model.errors import InputError
from unrace.plumbing.reading import read_text
from unrace.report.sources import Sources


class SourceLines:
    def __init__(self) -> None:
        self._sources = Sources()
        self._files: dict[Path, list[str]] = {}

    def line(self, file: str, number: int, origin: str) -> str:
        """Empty if it is not at hand. `origin` is the file that the result came from."""
        path = self._sources.locate(file, origin)
        if path is None:
            return ""
        if path not in self._files:
            try:
                self._files[path] = read_text(path).split("\n")
            except InputError:
                self._files[path] = []
        lines = self._files[path]
        return lines[number - 1] if 1 <= number <= len(lines) else ""

    def place(self, file: str, number: int, origin: str) -> str:
        return self._sources.place(file, number, origin)
