"""`# unrace: ignore[CODE] reason`, on a line that a finding names or in the comments just above it."""

import re
from collections.abc import Collection, Iterator

from unrace.model.codes import catalogue
from unrace.model.results import Finding, Gap
from unrace.programs.policy.source_lines import GAP_CODE, SourceLines, code_of, places_of

_DIRECTIVE = re.compile(r"(?:#|//|/\*)\s*unrace:\s*ignore\b\s*(?:\[([^\]]*)\])?(.*)")
_COMMENT_ONLY = re.compile(r"\s*(#|//|/\*)")


class Comments:
    """`complaints` gathers the comments that were meant to suppress something and are badly written."""

    def __init__(self, lines: SourceLines) -> None:
        self.complaints: list[str] = []
        self.lines = lines
        self._used: set[tuple[str, str]] = set()

    def suppress(self, item: Finding | Gap, origin: str) -> bool:
        used = {
            (self.lines.place(file, number, origin), code_of(item))
            for file, line in places_of(item)
            for number in self._beside(file, line, origin)
            if code_of(item) in self._codes(file, number, origin)
        }
        self._used |= used
        return bool(used)

    def unused(self, file: str, origin: str, kernels: Collection[str]) -> Iterator[str]:
        """The comments that have suppressed nothing. In Python, only those in code that `kernels` reach."""
        for number, text in enumerate(self.lines.all(file, origin), 1):
            if "unrace:" in text and self.lines.is_reached(file, number, origin, kernels):
                place = self.lines.place(file, number, origin)
                codes = self._codes(file, number, origin)
                yield from (f"{place}: {code}" for code in codes if (place, code) not in self._used)

    def _codes(self, file: str, number: int, origin: str) -> list[str]:
        directive = _DIRECTIVE.search(self.lines.line(file, number, origin))
        codes = re.findall(r"[^,\s]+", directive[1] or "") if directive else []
        if directive and (fault := _fault(codes, directive[2])):
            place = self.lines.place(file, number, origin)
            self.complaints.append(f"{place}: this comment suppresses nothing, because {fault}")
            return []
        return codes

    def _beside(self, file: str, number: int, origin: str) -> Iterator[int]:
        yield number
        while _COMMENT_ONLY.match(self.lines.line(file, number := number - 1, origin)):
            yield number


def _fault(codes: list[str], rest: str) -> str | None:
    if not codes:
        return "it names no code: write `unrace: ignore[CODE] reason`"
    if unknown := [code for code in codes if code not in (*catalogue(), GAP_CODE)]:
        return f"there is no finding code {unknown[0]!r}"
    # Another tool's directive on the same line is no reason.
    return None if re.search(r"\w", re.split(r"#\s*(?:noqa|type:|fmt:)", rest)[0]) else "it gives no reason"
