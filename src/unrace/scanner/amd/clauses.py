"""Memory instructions in a row are a clause, which a page fault can replay (CDNA3 and CDNA4 guides, 8.2).

So none of them may overwrite what one of them reads. That matters only where XNACK is on, which is a choice
at run time, so these are notes. Misses: a store to the address that its clause loads from.
"""

from collections.abc import Iterator

from unrace.isa.amd.decode import names
from unrace.isa.amd.listing import AmdProgram
from unrace.isa.amd.opcodes import Kind
from unrace.scanner.amd.counters import Counters
from unrace.scanner.summary import Violation

_MESSAGE = "a memory clause cannot be replayed after a page fault; this matters only where XNACK is on"


def violations(counters: Counters) -> Iterator[Violation]:
    code = counters.program.instructions
    for unit in (Kind.SMEM, Kind.VMEM):
        start = last = -2
        reads = writes = 0
        for index in counters.of_kind(unit):
            each = code[index]
            if index == last + 1 and writes and (writes | each.writes) & (reads | each.reads):
                yield _violation(counters.program, range(start, index + 1))
                last = -2
            if index != last + 1:
                start, reads, writes = index, 0, 0
            last, reads, writes = index, reads | each.reads, writes | each.writes


def _violation(program: AmdProgram, clause: range) -> Violation:
    code = program.instructions
    lost = (code[load].writes & code[user].reads for load in clause for user in clause)
    what = names(next(filter(None, lost)))
    does = f"joins it with no `s_nop` between, so the clause overwrites its source {what} (CDNA guides, 8.2)"
    return Violation("missing-wait-states", clause[0], "starts a clause", clause[-1], does, "note", _MESSAGE)
