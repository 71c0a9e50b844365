"""DWARF line programs as ptxas writes them.

pyelftools drops NVIDIA's opcode for inlined calls, and that is the part which leads to the user's line.
"""

import posixpath
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace

_COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE, _CONST_ADD_PC, _FIXED_ADVANCE_PC = 1, 2, 3, 4, 8, 9
_END_SEQUENCE, _SET_ADDRESS, _INLINED_CALL = 1, 2, 0x90


@dataclass(frozen=True)
class Row:
    """From `address` on, the code comes from this line. `caller` is where its function was inlined."""

    address: int = 0
    file: str = ""
    line: int = 1
    caller: "Row | None" = None


@dataclass(frozen=True)
class Sequence:
    """The rows of one function. The relocation at section offset `anchor` says which."""

    anchor: int
    rows: list[Row]


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def unpack(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(layout, self.data, self.position)
        self.position += struct.calcsize(layout)
        return values

    def byte(self) -> int:
        self.position += 1
        return self.data[self.position - 1]

    def number(self, *, signed: bool = False) -> int:
        value = shift = 0
        while shift < 70:
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value - (1 << shift) if signed and byte & 0x40 else value
        raise ValueError("a number is too long")

    def string(self) -> str:
        end = self.data.index(0, self.position)
        text, self.position = self.data[self.position : end], end + 1
        return text.decode(errors="replace")


def sequences(section: bytes) -> Iterator[Sequence]:
    """Raises ValueError, IndexError or struct.error if the section is damaged or of DWARF 4 or later."""
    cursor = _Cursor(section)
    while cursor.position < len(section):
        yield from _program(cursor)


def _program(cursor: _Cursor) -> Iterator[Sequence]:
    start = cursor.position
    length, version, header_bytes, step, _, line_base, line_range, opcode_base = cursor.unpack("<IHIBBbBB")
    if version > 3 or not line_range:
        raise ValueError("unknown kind of line program")
    operand_counts = [0, *(cursor.byte() for _ in range(opcode_base - 1))]
    files = _files(cursor)
    cursor.position, end = start + 10 + header_bytes, start + 4 + length
    row = first = Row(file=files.get(1, ""))
    rows: list[Row] = []
    anchor = 0
    while cursor.position < end:
        opcode = cursor.byte()
        if opcode >= opcode_base:
            steps, lines = divmod(opcode - opcode_base, line_range)
            row = replace(row, address=row.address + steps * step, line=row.line + line_base + lines)
            rows.append(row)
        elif opcode == _COPY:
            rows.append(row)
        elif opcode == _ADVANCE_PC:
            row = replace(row, address=row.address + cursor.number() * step)
        elif opcode == _CONST_ADD_PC:
            row = replace(row, address=row.address + (255 - opcode_base) // line_range * step)
        elif opcode == _FIXED_ADVANCE_PC:
            row = replace(row, address=row.address + cursor.unpack("<H")[0])
        elif opcode == _ADVANCE_LINE:
            row = replace(row, line=row.line + cursor.number(signed=True))
        elif opcode == _SET_FILE:
            row = replace(row, file=files.get(cursor.number(), ""))
        elif opcode:
            for _ in range(operand_counts[opcode]):
                cursor.number()
        else:
            following = cursor.number() + cursor.position
            extended = cursor.byte()
            if extended == _SET_ADDRESS:
                anchor = cursor.position
            elif extended == _INLINED_CALL:
                context = cursor.number()
                row = replace(row, caller=rows[context - 1] if context else None)
            elif extended == _END_SEQUENCE:
                yield Sequence(anchor, rows)
                row, rows = first, []
            cursor.position = following


def _files(cursor: _Cursor) -> dict[int, str]:
    folders = ["", *iter(cursor.string, "")]
    files = {}
    for number, name in enumerate(iter(cursor.string, ""), 1):
        folder, _modified, _size = cursor.number(), cursor.number(), cursor.number()
        files[number] = posixpath.join(folders[folder], name)
    return files
