"""Registers that a load has not filled yet (CDNA3 and CDNA4 ISA guides, section 4.4).

Vector-memory operations retire in order, stores included, and so do LDS operations among themselves: a wait
for N leaves the newest N. Scalar and flat loads return in any order, so only a wait for zero covers them. A
wave stalls when a counter is full, which retires the oldest operation with no wait at all.

Two kinds of use are only warnings. One comes so long after an LDS read that it rests on timing, as in AMD's
own assembly kernels; global memory has no such bound. The other needs several scalar branches to go one way,
which they may never do together, and so leaves the scan incomplete.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from unrace.isa.amd import write_backs
from unrace.isa.amd.decode import AmdInstruction, names
from unrace.isa.amd.listing import AmdProgram
from unrace.isa.amd.opcodes import MAX_LGKMCNT, MAX_VMCNT, Kind
from unrace.model.codes import Severity
from unrace.scanner.dataflow import EVERYTHING, Overlap, Track, overlaps, within
from unrace.scanner.summary import Violation

_LONG_AFTER_LDS = 128  # wait states, which take 512 cycles or more: several times what an LDS read takes
_MANY_BRANCHES = 2
_RESTS_ON_TIMING = f"an LDS read is used with no wait, though at least {_LONG_AFTER_LDS} instructions later"
_RELEASES_NOTHING = "a release does not wait for its write-back, so other workgroups can miss plain stores"
RESTS_ON_BRANCHES = (
    "a register is used before its load is waited for, if several branches can go this way together"
)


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
        track = counters.track(
            queue, {index: program.no_access(code[index].writes) for index in loads}, touches
        )
        direct = cache(partial(within, program, track, _decisions, _MANY_BRANCHES))
        near = cache(partial(within, program, track, _issue_slots, _LONG_AFTER_LDS))
        for pair in overlaps(program, track):
            found = _violation(program, queue, pair)
            if queue is LDS and pair.second not in near(pair.first):
                yield found._replace(severity="warning", message=_RESTS_ON_TIMING)
            elif pair.second not in direct(pair.first):
                yield found._replace(severity="warning", message=RESTS_ON_BRANCHES)
            else:
                yield found


def unawaited_write_backs(counters: Counters, severity: Severity) -> Iterator[Violation]:
    """Whether another workgroup reads the stores that stay behind is for `check` to say."""
    program, code = counters.program, counters.program.instructions
    vector = counters.of_kind(Kind.VMEM)
    if not any(write_backs.is_store(code[at]) and not write_backs.signals(code[at]) for at in vector):
        return
    for first in (at for at in vector if code[at].opcode == "buffer_wbl2" and "sc1" in code[at].text):
        if flags := [
            at for at in write_backs.before_it_ends(program, first) if write_backs.signals(code[at])
        ]:
            flag = min(flags, key=lambda at: (at < first, at))
            does = (
                "can signal first, with no `s_waitcnt vmcnt(0)` before it; LLVM pull request 178316 adds that"
            )
            yield Violation(
                "missing-waitcnt", first, "writes L2 back", flag, does, severity, _RELEASES_NOTHING
            )


def _decisions(instruction: AmdInstruction) -> int:
    return instruction.opcode.startswith(("s_cbranch_scc", "s_cbranch_vcc"))


def _issue_slots(instruction: AmdInstruction) -> int:
    return instruction.slots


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
        f"{action} with no {wait} before it (CDNA guides, 4.4)",
    )
