"""The whole text of the lines that findings name, and the Python functions around them."""

import ast
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from unrace.model.errors import InputError
from unrace.model.results import Finding, Gap
from unrace.plumbing.reading import read_text
from unrace.report.sources import Sources

GAP_CODE = "incomplete"  # What a comment or a baseline calls a gap.
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".ptx", ".h", ".hpp", ".inl", ".cpp", ".s")


def code_of(item: Finding | Gap) -> str:
    return GAP_CODE if isinstance(item, Gap) else item.code


def places_of(item: Finding | Gap) -> list[tuple[str, int]]:
    if isinstance(item, Gap):
        return [(item.file, item.line)] if item.file else []
    return [(access.file, access.line) for access in item.accesses]


class SourceLines:
    """`origin` is the file that a result came from. What is not at hand is empty."""

    def __init__(self) -> None:
        self._sources = Sources()
        self._files: dict[Path | None, list[str]] = {None: []}
        self._functions: dict[Path | None, list[ast.FunctionDef]] = {}

    def line(self, file: str, number: int, origin: str) -> str:
        lines = self._lines(file, origin)
        return lines[number - 1] if 1 <= number <= len(lines) else ""

    def all(self, file: str, origin: str) -> list[str]:
        """Nothing for a binary or a saved launch."""
        return self._lines(file, origin) if file.endswith(_SOURCE_SUFFIXES) else []

    def place(self, file: str, number: int, origin: str) -> str:
        return self._sources.place(file, number, origin)

    def function_at(self, file: str, number: int, origin: str) -> ast.FunctionDef | None:
        """The innermost Python function around a line."""
        around = [
            each for each in self._defined(file, origin) if each.lineno <= number <= (each.end_lineno or 0)
        ]
        return max(around, key=lambda each: each.lineno, default=None)

    def is_reached(self, file: str, number: int, origin: str, kernels: Collection[str]) -> bool:
        """Whether the line is in one of `kernels`, or in a function that they name. Only Python says no."""
        if not file.endswith(".py"):
            return True
        function, names, unread = (
            self.function_at(file, number, origin),
            set(kernels),
            self._defined(file, origin),
        )
        while reached := [each for each in unread if each.name in names]:
            unread = [each for each in unread if each not in reached]
            names |= {node.id for each in reached for node in ast.walk(each) if isinstance(node, ast.Name)}
        return function is not None and function.name in names

    def _lines(self, file: str, origin: str) -> list[str]:
        path = self._sources.locate(file, origin)
        if path and path not in self._files:
            self._files[path] = []
            with suppress(InputError):
                self._files[path] = read_text(path).split("\n")
        return self._files[path]

    def _defined(self, file: str, origin: str) -> list[ast.FunctionDef]:
        path = self._sources.locate(file, origin)
        if file.endswith(".py") and path not in self._functions:
            self._functions[path] = []
            with suppress(SyntaxError, RecursionError):
                nodes = ast.walk(ast.parse("\n".join(self._lines(file, origin))))
                self._functions[path] = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        return self._functions.get(path, [])
