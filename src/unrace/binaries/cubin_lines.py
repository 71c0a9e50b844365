"""Putting source lines back into the PTX that a cubin carries.

ptxas keeps that PTX with its `.loc` lines blanked, beside two line tables: machine code to PTX line, and
machine code to source line. Joining them at the address gives most instructions their source line again.
ptxas gives back-to-back uses of one inlined helper a single row, so those all get the line of the first.
"""

import bisect
import itertools
import struct
from collections.abc import Iterator
from typing import Any

from unrace.binaries.line_programs import Row, sequences

Origin = tuple[tuple[str, int], ...]  # an inlining chain, innermost first


def with_source_lines(ptx: str, elf: Any) -> str:
    """`ptx` with `.loc` directives in its blank lines, so that no line moves. Unchanged if that fails."""
    try:
        origins = _origins(elf)
    except (ValueError, IndexError, AttributeError, struct.error):
        return ptx
    lines = ptx.split("\n")
    files: dict[str, int] = {}
    for blank, block in _blocks(lines):
        # A block had one `.loc`. Its first code is the surest guide: ptxas moves retry loops to the end.
        if known := [origins[number] for number in block if number in origins]:
            lines[blank] = _directive(min(known)[1], files)
    escaped = {number: name.replace("\\", "\\\\").replace('"', "\\042") for name, number in files.items()}
    return "\n".join([*lines, *(f'.file {number} "{name}"' for number, name in escaped.items()), ""])


def _origins(elf: Any) -> dict[int, tuple[int, Origin]]:
    """The first address and the origin of each PTX line that has code."""
    source = _functions(elf, ".debug_line")
    origins: dict[int, tuple[int, Origin]] = {}
    for symbol, ptx_rows in _functions(elf, ".nv_debug_line_sass").items():
        rows = source.get(symbol, [])
        # Of several rows at one address, only the last has any code.
        for address, ptx_line in {row.address: row.line for row in ptx_rows}.items():
            if index := bisect.bisect_right(rows, address, key=lambda row: row.address):
                origins.setdefault(ptx_line, (address, tuple(_frames(rows[index - 1]))))
    return origins


def _functions(elf: Any, name: str) -> dict[int, list[Row]]:
    """The rows of one line table, by the symbol of their function."""
    table = elf.get_section_by_name(name)
    sections = filter(None, (elf.get_section_by_name(kind + name) for kind in (".rel", ".rela")))
    symbols = {each["r_offset"]: each["r_info_sym"] for part in sections for each in part.iter_relocations()}
    found = sequences(table.data()) if table else ()
    return {symbols[sequence.anchor]: sequence.rows for sequence in found if sequence.anchor in symbols}


def _frames(row: Row | None) -> Iterator[tuple[str, int]]:
    while row:
        yield row.file, row.line
        row = row.caller


def _blocks(lines: list[str]) -> Iterator[tuple[int, range]]:
    """The index of each blank line, and the numbers of the lines from there to the next."""
    depths = itertools.accumulate(line.count("{") - line.count("}") for line in lines)
    # Depth 1 is a function's body. An inner scope is inline assembly: no `.loc` was in it or just before it.
    blanks = [
        index
        for index, (line, following, depth) in enumerate(zip(lines, lines[1:], depths, strict=False))
        if depth == 1 and not line.strip() and not following.lstrip().startswith("{")
    ]
    for blank, following in zip(blanks, [*blanks[1:], len(lines)], strict=False):
        yield blank, range(blank + 2, following + 1)


def _directive(origin: Origin, files: dict[str, int]) -> str:
    """One line must hold the whole inlining chain, so the callers go in a comment, as Triton writes them."""
    (file, line), *callers = origin
    directive = f".loc {files.setdefault(file, len(files) + 1)} {line} 0"
    chain = "".join(f" @[ {name}:{number}" for name, number in callers) + " ]" * len(callers)
    return f"{directive} //{chain}" if callers else directive
