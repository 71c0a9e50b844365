"""Registers that a load has not filled yet (CDNA3 and CDNA4 ISA guides, section 4.4).

Vector-memory operations retire in order, stores included, and so do LDS operations among themselves: a wait
for N leaves the newest N. Scalar and flat loads return in any order, so only a wait for zero covers them. A
wave stalls when a counter is full, which retires the oldest operation with no wait at all.
"""

from collections.abc import Iterator
from typing import NamedTuple

from unrace.isa.amd.decode import names
from unrace.isa.amd.listing import AmdProgram
from unrace.isa.amd.opcodes import MAX_LGKMCNT, MAX_VMCNT, Kind
from unrace.scanner.dataflow import EVERYTHING, Overlap, Track, overlaps
from unrace.scanner.summary import Violation


class Queue(NamedTuple):
    """The operations of kind `kind` but not `but`. `depth` is None if they retire in any order."""

    counter: str
    kind: int
    but: int
    depth: int | None


VECTOR_MEMORY = Queue("vmcnt", Kind.VMEM, Kind.FLAT, MAX_VMCNT)
LDS = Queue("lgkmcnt", Kind.DS, 0, MAX_LGKMCNT)
_QUEUES = (
    VECTOR_MEMORY,
    LDS,
    Queue("lgkmcnt", Kind.SMEM, 0, None),
    Queue("vmcnt", Kind.FLAT, 0, None),
    Queue("lgkmcnt", Kind.FLAT, 0, None),
)


class Counters:
    """One program's memory operations, barriers and waits."""

    def __init__(self, program: AmdProgram) -> None:
        wanted = Kind.VMEM | Kind.DS | Kind.SMEM | Kind.BARRIER | Kind.CONTROL
        self.program = program
        self._events = {index: each for index, each in enumerate(program.instructions) if each.kind & wanted}
        events = self._events.items()
        self.waits = {
            "vmcnt": {index: each.vm_keeps for index, each in events if each.vm_keeps is not None},
            "lgkmcnt": {index: each.lgkm_keeps for index, each in events if each.lgkm_keeps is not None},
        }

    def of_kind(self, kind: int, but: int = 0) -> list[int]:
        return [index for index, each in self._events.items() if each.kind & kind and not each.kind & but]

    def track(self, queue: Queue, holds: dict[int, int], touches: list[int]) -> Track:
        waits, ticks = self.waits[queue.counter], [0] * len(touches)
        if queue.depth is None:
            return Track(
                holds, touches, ticks, {index: EVERYTHING for index, keep in waits.items() if not keep}
            )
        for index in self.of_kind(queue.kind, queue.but):
            ticks[index] = 1
        return Track(holds, touches, ticks, waits, queue.depth)


def violations(counters: Counters) -> Iterator[Violation]:
    program = counters.program
    code = program.instructions
    for queue in _QUEUES:
        loads = [index for index in counters.of_kind(queue.kind, queue.but) if code[index].writes]
        if not loads:
            continue
        touches = program.touches.copy()
        if queue.depth:  # a later load of the same queue may overwrite the register: it lands later
            for index in loads:
                touches[index] = code[index].reads
        holds = {index: program.no_access(code[index].writes) for index in loads}
        for pair in overlaps(program, counters.track(queue, holds, touches)):
            yield _violation(program, queue, pair)


def covering_wait(queue: Queue, pair: Overlap) -> str:
    return f"`s_waitcnt {queue.counter}({pair.age - 1 if queue.depth else 0})`"


def _violation(program: AmdProgram, queue: Queue, pair: Overlap) -> Violation:
    loaded, second = program.instructions[pair.first].writes, program.instructions[pair.second]
    read = second.reads & loaded
    action = f"reads {names(read)}" if read else f"overwrites {names(second.writes & loaded)}"
    wait = covering_wait(queue, pair)
    return Violation(
        "missing-waitcnt",
        pair.first,
        f"loads {names(loaded)}",
        pair.second,
        f"{action} with no {wait} before it",
    )
