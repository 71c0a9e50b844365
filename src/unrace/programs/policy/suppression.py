"""`# unrace: ignore[CODE] reason`, on a line that a finding names or in the comments just above it."""

import re
from collections.abc import Iterator

from unrace.model.codes import catalogue
from unrace.model.results import Access, Finding
from unrace.programs.policy.source_lines import SourceLines

_DIRECTIVE = re.compile(r"(?:#|//|/\*)\s*unrace:\s*ignore\b\s*(?:\[([^\]]*)\])?(.*)")
_COMMENT_ONLY = re.compile(r"\s*(#|//|/\*)")


class Comments:
    """`complaints` gathers the comments that were meant to suppress something and do not."""

    def __init__(self, lines: SourceLines) -> None:
        self.complaints: list[str] = []
        self._lines = lines

    def suppress(self, finding: Finding, origin: str) -> bool:
        return any(finding.code in self._codes(access, origin) for access in finding.accesses)

    def _codes(self, access: Access, origin: str) -> Iterator[str]:
        for number, text in self._candidates(access, origin):
            if directive := _DIRECTIVE.search(text):
                codes = re.findall(r"[^,\s]+", directive[1] or "")
                if fault := _fault(codes, directive[2]):
                    place = self._lines.place(access.file, number, origin)
                    self.complaints.append(f"{place}: this comment suppresses nothing, because {fault}")
                else:
                    yield from codes

    def _candidates(self, access: Access, origin: str) -> Iterator[tuple[int, str]]:
        number = access.line
        yield number, self._lines.line(access.file, number, origin)
        while _COMMENT_ONLY.match(text := self._lines.line(access.file, number := number - 1, origin)):
            yield number, text


def _fault(codes: list[str], rest: str) -> str | None:
    if not codes:
        return "it names no code: write `unrace: ignore[CODE] reason`"
    if unknown := [code for code in codes if code not in catalogue()]:
        return f"there is no finding code {unknown[0]!r}"
    # Another tool's directive on the same line is no reason.
    return None if re.search(r"\w", re.split(r"#\s*(?:noqa|type:|fmt:)", rest)[0]) else "it gives no reason"
