"""A barrier that a warp reaches in two parts, because ptxas put the place where they rejoin after it.

`BSSY` opens a stretch in which lanes may part, and `BSYNC` closes it. `BAR` needs the whole warp. ptxas 13.0
has threaded a jump past the join of correct PTX, and that launch failed on an H200.

Reported where a branch is sure to divide a warp, and both of its sides reach one `BAR` with no `BSYNC` or
`WARPSYNC` between. Misses: branches on anything but an election, or a thread's number and a constant.
"""

import re
from collections.abc import Iterator

from unrace.isa.sass.decode import decode
from unrace.isa.sass.listing import SassProgram
from unrace.model.threads import WARP
from unrace.scanner.paths import Paths
from unrace.scanner.summary import Violation

_BARRIERS = ("BAR.SYNC", "BAR.RED", "BAR.ARV")
_JOINS = ("BSYNC", "WARPSYNC")
_WITH_CONSTANT = re.compile(r"ISETP\.(\w\w)(?:\.U32)?\.AND P\d, PT, (R\d+)(?:\.reuse)?, (RZ|0x[0-9a-f]+), PT")
_OWN_NUMBER = re.compile(r"S2R R\d+, SR_(?:TID\.X|LANEID)")


def violations(program: SassProgram) -> Iterator[Violation]:
    code = program.instructions
    marks = {
        at: each.opcode
        for at, each in enumerate(code)
        if each.opcode.startswith(("BSSY", *_BARRIERS, *_JOINS))
    }
    barriers = {at for at, opcode in marks.items() if opcode.startswith(_BARRIERS) and not code[at].guard}
    stops = barriers | {at for at, opcode in marks.items() if opcode.startswith(_JOINS)}
    paths = Paths(program, marks)
    inside = paths.after([at for at, opcode in marks.items() if opcode == "BSSY"], until=stops)
    if barriers.isdisjoint(inside):
        return
    for branch in sorted(at for at in inside if code[at].opcode == "BRA" and code[at].guard):
        sides = [paths.from_position(each, until=stops) for each in program.successors(branch)]
        if len(sides) == 2 and (both := barriers.intersection(*sides)) and _divides_a_warp(program, branch):
            does = "is reached by each part on its own, with no BSYNC before it"
            yield Violation("warp-split-at-barrier", branch, "divides a warp", min(both), does)


def _divides_a_warp(program: SassProgram, branch: int) -> bool:
    code, guard = program.instructions, program.instructions[branch].guard
    if guard is None or (test := _only_writer(program, guard.predicate, branch)) is None:
        return False
    if code[test].opcode == "ELECT":
        return True
    if not (compared := _WITH_CONSTANT.fullmatch(code[test].text)):
        return False
    source = _only_writer(program, decode(f"MOV {compared[2]}, RZ").writes, test)
    if source is None or not _OWN_NUMBER.fullmatch(code[source].text):
        return False
    bound = int(compared[3].replace("RZ", "0"), 0) + (compared[1] in ("GT", "LE"))
    return compared[1] in ("EQ", "NE") or bool(bound % WARP)


def _only_writer(program: SassProgram, register: int, position: int) -> int | None:
    """The instruction that wrote it last on every path to `position`."""
    blocks, predecessors, code = program.blocks, program.graph.predecessors, program.instructions
    home = next(number for number, block in enumerate(blocks) if position in block)
    writers, seen, waiting = set[int](), set[int](), [(home, position)]
    while waiting:
        block, stop = waiting.pop()
        earlier = range(stop - 1, blocks[block].start - 1, -1)
        if (last := next((at for at in earlier if code[at].writes & register), None)) is not None:
            writers.add(last)
        else:
            waiting += ((each, blocks[each].stop) for each in set(predecessors[block]) - seen)
            seen.update(predecessors[block])
    return min(writers) if len(writers) == 1 and not code[min(writers)].guard else None
