"""Changes to a module's text. Everything outside them stays as it was, byte for byte."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from unrace.ir.ops import Op
from unrace.isa.ptx.syntax import Function

Place = Literal["before", "replace", "after"]


@dataclass(frozen=True)
class Edit:
    """Statements put before, after or in place of the text at `span`. None in its place delete it."""

    span: tuple[int, int]
    place: Place
    statements: tuple[str, ...]

    @property
    def cut(self) -> tuple[int, int]:
        start, end = self.span
        return {"before": (start, start), "replace": (start, end), "after": (end, end)}[self.place]


def before(op: Op, *statements: str) -> Edit:
    return Edit(op.span, "before", statements)


def after(op: Op, *statements: str) -> Edit:
    return Edit(op.span, "after", statements)


def replacing(op: Op, *statements: str) -> Edit:
    return Edit(op.span, "replace", statements)


def on_entry(function: Function, *statements: str) -> Edit:
    """Declarations and first values, ahead of every label."""
    return Edit((function.body_start, function.body_start), "after", statements)


def apply(text: str, edits: Iterable[Edit], *, keep_lines: bool = False) -> str:
    """The edited text. Edits at one place keep their order.

    With `keep_lines` new statements share their neighbour's line, so findings about the result still name
    the lines of the original.
    """
    separator = " " if keep_lines else "\n\t"
    pieces, position = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.cut, edit.place != "after")):
        start, end = edit.cut
        if start < position:
            raise ValueError(f"two edits change the text at offset {start}")
        new = separator.join(edit.statements)
        if edit.place == "before":
            new += separator
        elif edit.place == "after":
            new = separator + new
        elif keep_lines:
            new += "\n" * text.count("\n", start, end)
        pieces += [text[position:start], new]
        position = end
    return "".join([*pieces, text[position:]])
