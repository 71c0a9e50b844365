"""Where the boxes and arrows of a finding's two diagrams go. Lengths are in pixels."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from unrace.model.results import Step, Wait

LINE_HEIGHT = 16
PADDING = 8
_CHARACTER_WIDTH = 7.3  # of a 12 px monospace font
_GAP = 10
_LANE_CHARACTERS = 28
_LANE_GUTTER = 36
_WAIT_CHARACTERS = 80
_ARC_SPACING = 16


@dataclass(frozen=True)
class Box:
    """The first `heading_lines` of `lines` are bold. `style` is a CSS class; `tip` shows on hover."""

    x: int
    y: int
    width: int
    lines: tuple[str, ...]
    style: str
    heading_lines: int = 1
    tip: str = ""

    @property
    def height(self) -> int:
        return len(self.lines) * LINE_HEIGHT + PADDING

    @property
    def middle(self) -> int:
        return self.y + self.height // 2

    @property
    def right(self) -> int:
        return self.x + self.width

    @property
    def bottom(self) -> int:
        return self.y + self.height


@dataclass(frozen=True)
class Diagram:
    """`rails` and `arrows` are SVG paths."""

    width: int
    height: int
    boxes: tuple[Box, ...]
    rails: tuple[str, ...] = ()
    arrows: tuple[str, ...] = ()


def timeline_diagram(steps: Sequence[Step]) -> Diagram:
    """A column for each lane, a row for each step, and an arrow for the order that is missing."""
    width = _width(_LANE_CHARACTERS)
    names = dict.fromkeys(step.lane for step in steps)
    lefts = {lane: _GAP + index * (width + _LANE_GUTTER) for index, lane in enumerate(names)}
    titles = {lane: _wrap(lane, _LANE_CHARACTERS) for lane in lefts}
    heads = [Box(lefts[lane], _GAP, width, title, "lane", len(title)) for lane, title in titles.items()]
    boxes: list[Box] = []
    marked: dict[int, Box] = {}
    y = max(head.bottom for head in heads) + _GAP
    for step in steps:
        label = step.opcode if step.marks is None else f"({step.marks + 1}) {step.opcode}"
        lines = (_clip(label), _clip(f"{PureWindowsPath(step.file).name}:{step.line}", keep_end=True))
        tip = f"{step.opcode} at {step.file}:{step.line}" + (
            f", line {step.ptx_line} of the compiled code" if step.ptx_line else ""
        )
        boxes.append(
            Box(lefts[step.lane], y, width, lines, "step" if step.marks is None else "marked", tip=tip)
        )
        if step.marks is not None:
            marked[step.marks] = boxes[-1]
        y = boxes[-1].bottom + _GAP
    rails = tuple(f"M{head.x + width // 2} {head.bottom}V{y}" for head in heads)
    arrows = (_missing_order(marked[0], marked[1]),) if {0, 1} <= marked.keys() else ()
    return Diagram(_GAP + len(lefts) * (width + _LANE_GUTTER), y + _GAP, (*heads, *boxes), rails, arrows)


def _missing_order(first: Box, second: Box) -> str:
    """Each row holds one box, so a path along both rows and down a gutter crosses none."""
    start = first.x if second.x < first.x else first.right
    end, side = (second.x, -1) if second.x > first.x else (second.right, 1)
    return f"M{start} {first.middle}H{end + side * _LANE_GUTTER * 2 // 3}V{second.middle}H{end + side * 2}"


def waits_diagram(waits: Sequence[Wait]) -> Diagram:
    """A box for each party to a hang, and an arrow from each waiter to those it waits for."""
    waiters = {wait.waiter for wait in waits}
    absent = dict.fromkeys(name for wait in waits for name in wait.awaited if name not in waiters)
    parties = [
        *((wait.waiter, _wait_details(wait), "marked") for wait in waits),
        *((name, [], "absent") for name in absent),
    ]
    boxes: list[Box] = []
    named: dict[str, Box] = {}
    for name, details, style in parties:
        title = _wrap(name, _WAIT_CHARACTERS)
        lines = (*title, *(line for detail in details for line in _wrap(detail, _WAIT_CHARACTERS)))
        y = (boxes[-1].bottom if boxes else 0) + _GAP
        boxes.append(Box(_GAP, y, _width(_WAIT_CHARACTERS), lines, style, len(title)))
        named.setdefault(name, boxes[-1])
    edges = [(box, named[name]) for box, wait in zip(boxes, waits, strict=False) for name in wait.awaited]
    # The arrows to one party share a trunk.
    targets = dict.fromkeys(target for _, target in edges)
    trunks = {target: target.right + lane * _ARC_SPACING for lane, target in enumerate(targets, 2)}
    arrows = tuple(
        f"M{source.right} {source.middle - 6}H{trunks[target]}V{target.middle + 6}H{target.right + 2}"
        for source, target in edges
    )
    return Diagram(
        boxes[0].right + (len(trunks) + 2) * _ARC_SPACING, boxes[-1].bottom + _GAP, tuple(boxes), (), arrows
    )


def _wait_details(wait: Wait) -> list[str]:
    awaited = [f"waiting for {', '.join(wait.awaited)}"] if wait.awaited else []
    return [f"blocked on {wait.barrier}", wait.missing, *awaited]


def _width(characters: int) -> int:
    return round(characters * _CHARACTER_WIDTH) + 2 * PADDING


def _wrap(text: str, characters: int) -> tuple[str, ...]:
    return tuple(textwrap.wrap(text, characters, break_on_hyphens=False)) or ("",)


def _clip(text: str, *, keep_end: bool = False) -> str:
    if len(text) <= _LANE_CHARACTERS:
        return text
    return "\u2026" + text[1 - _LANE_CHARACTERS :] if keep_end else text[: _LANE_CHARACTERS - 1] + "\u2026"
