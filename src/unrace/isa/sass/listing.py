"""SASS listings, as nvdisasm, `cuobjdump -sass` and Triton print them, to one program at a time."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from unrace.ir.machine_program import NvidiaInstruction, Program
from unrace.ir.operands import Location
from unrace.isa.ptx.lines import Frames, LineTable
from unrace.isa.sass.decode import REGISTER_COUNT, decode
from unrace.model.errors import InputError

SassProgram = Program[NvidiaInstruction]

# Scheduling fields, where a listing has them, stand before the address or in its place.
_INSTRUCTION = re.compile(
    r"[ \t]*+(?:\[B[-\w:]+\]\s*+|[-\w]{2}:[-\w]:[-\w]:[-\w]:\w\s++)?(?:/\*([0-9a-fA-F]{4,})\*/\s*+)?"
    r"((?:@!?U?P\w\s++)?[A-Z][A-Z\d_]++(?:[. \t][^;]*+)?);"
)
_CUT_INSTRUCTION = re.compile(r"\s*/\*[0-9a-fA-F]{4,}\*/\s*[@A-Z]")
_FUNCTION = re.compile(r"\s*(?:Function ?: *(\S+)|\.section\s+\.text\.([^\s,]+)|\.text\.(\S+):)")
_LABEL = re.compile(r"\s*([.\w$]+):\s*")
_TARGET = re.compile(r"(?:\.target\s+|code for |arch = )sm_(\d+)|\.headerflags.*?EF_CUDA_SM(\d+)")
_SOURCE = re.compile(r'"([^"]*)", line (\d+)')


def is_listing(text: str) -> bool:
    return any(
        (match := _INSTRUCTION.match(line)) and not _is_foreign(match[2]) for line in text.splitlines()
    )


def _is_foreign(text: str) -> bool:
    try:
        instruction = decode(text.replace("\t", " "))
    except ValueError:
        return False
    return bool(instruction.unknown) or not (instruction.reads or instruction.writes or instruction.commits)


def read_listing(
    lines: Iterable[str], file: str, *, arch: str = "", is_binary: bool = False, name: str = "<listing>"
) -> Iterator[SassProgram]:
    """`arch` and `name` serve where the listing states none."""
    program = Program[NvidiaInstruction](name, arch, file, is_binary, REGISTER_COUNT)
    chain = ""
    location = None
    for number, line in enumerate(lines, 1):
        match = _INSTRUCTION.match(line)
        if not match and "//##" not in line and (label := _LABEL.match(line)) and not _FUNCTION.match(line):
            program.labels[label[1]] = len(program.instructions)
            match = _INSTRUCTION.match(line, label.end())
        if match:
            if chain:
                location, chain = _users_line(chain), ""
            address = int(match[1], 16) if match[1] else None
            if address is not None:
                program.labels[address] = len(program.instructions)
            try:
                program.add(
                    decode(match[2].replace("\t", " ").rstrip()),
                    address or 0 if is_binary else number,
                    location,
                )
            except ValueError as error:
                raise InputError(f"line {number}: {error}") from None
        elif "//##" in line:
            chain += line
        elif function := _FUNCTION.match(line):
            if program.instructions:
                yield program
            program, location = (
                Program(function[function.lastindex or 0], arch, file, is_binary, REGISTER_COUNT),
                None,
            )
        elif "/* 0x" not in line and (target := _TARGET.search(line)):
            arch = f"sm_{target[1] or target[2]}"
            program.arch = program.arch if program.instructions else arch
        elif _CUT_INSTRUCTION.match(line):
            raise InputError(f"line {number}: cannot read {line.strip()[:60]!r}; is the listing cut short?")
    if program.instructions:
        yield program


@lru_cache(maxsize=4096)
def _users_line(comments: str) -> Location | None:
    """nvdisasm gives an inlined instruction a comment for each frame, the innermost first."""
    chain = tuple(dict.fromkeys(Location(path, int(row)) for path, row in _SOURCE.findall(comments)))
    return LineTable("").users_line(Frames(chain, None), False) if chain else None
