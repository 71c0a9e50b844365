"""LDS traffic around `s_barrier`, which drains no counter (CDNA3 and CDNA4 guides, sections 4.3 and 9.1.9).

Addresses are not analysed. Pipelined kernels rightly leave one buffer's traffic in flight across a barrier
while they use another, so an error needs a sign that no other buffer is meant. A kernel that leaves traffic
of one kind in flight at several barriers is taken for such a pipeline, and gets warnings.
"""

from bisect import bisect
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from unrace.isa.amd.opcodes import Kind
from unrace.model.codes import Severity
from unrace.scanner.amd.counters import LDS, VECTOR_MEMORY, Counters, Queue, covering_wait
from unrace.scanner.dataflow import EVERYTHING, Overlap, overlaps
from unrace.scanner.paths import Paths
from unrace.scanner.summary import Violation


def violations(counters: Counters) -> Iterator[Violation]:
    traffic = _Traffic(counters)
    yield from traffic.pending_writes()
    yield from traffic.pending_reads()
    if traffic.loads:
        yield from traffic.read_before_any_load_lands()
        yield from traffic.loads_never_awaited()


class _Traffic:
    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self.reads = set(counters.of_kind(Kind.LDS_READ))
        self.writes = set(counters.of_kind(Kind.LDS_WRITE))
        self.loads = set(counters.of_kind(Kind.LOAD_TO_LDS))
        self.barriers = set(counters.of_kind(Kind.BARRIER))
        self.load_waits = counters.waits["vmcnt"]
        events = (*self.reads, *self.writes, *self.loads, *self.barriers, *self.load_waits)
        self.paths = Paths(counters.program, events)

    def _in_flight(
        self,
        queue: Queue,
        operations: Iterable[int],
        places: Iterable[int],
        stops: dict[int, int] | None = None,
    ) -> list[Overlap]:
        touches = [0] * len(self.counters.program.instructions)
        for index in places:
            touches[index] = EVERYTHING
        track = self.counters.track(queue, dict.fromkeys(operations, EVERYTHING), touches)
        return overlaps(self.counters.program, replace(track, waits={**track.waits, **(stops or {})}))

    def _next(self, barrier: int, wanted: set[int]) -> int | None:
        """One of `wanted` that runs between this barrier and the next."""
        following = wanted.intersection(self.paths.after([barrier], until=self.barriers))
        return min(following, key=lambda index: (index < barrier, index), default=None)

    def pending_writes(self) -> Iterator[Violation]:
        pairs = _youngest(self._in_flight(LDS, self.writes, self.barriers))
        is_pipeline = len({pair.first for pair in pairs}) > 1 and bool(self.counters.waits["lgkmcnt"])
        for pair in pairs:
            rival = self._next(pair.second, self.reads)
            yield self._pending(pair, "writes", rival, is_certain=rival is not None and not is_pipeline)

    def pending_reads(self) -> Iterator[Violation]:
        pairs = _youngest(self._in_flight(LDS, self.reads - self.writes, self.barriers))
        for pair in pairs:
            if (rival := self._next(pair.second, self.writes | self.loads)) is not None:
                yield self._pending(pair, "reads", rival, is_certain=len(pairs) == 1)

    def _pending(self, pair: Overlap, verb: str, rival: int | None, is_certain: bool) -> Violation:
        does = f"is passed with no {covering_wait(LDS, pair)} before it"
        if rival is not None:
            does += f", so another wave's {self.counters.program.quote(rival)} can come first"
        severity: Severity = "error" if is_certain else "warning"
        return Violation("lds-pending-at-barrier", pair.first, f"{verb} LDS", pair.second, does, severity)

    def read_before_any_load_lands(self) -> Iterator[Violation]:
        """The kernel's first load is in flight, and with it all later ones, and nothing else was written."""
        fillers = self.loads | self.writes
        first = self.loads & self.paths.from_position(0, until=fillers)
        repeated = self.paths.after(fillers)
        starts = [block.start for block in self.counters.program.blocks]
        stops = dict.fromkeys(self.writes, EVERYTHING)
        for pair in _youngest(self._in_flight(VECTOR_MEMORY, first, self.reads | self.barriers, stops)):
            # Where other loads can come before it, a branch may keep the first round from reading.
            is_straight = (
                bisect(starts, pair.first) == bisect(starts, pair.second) and pair.first < pair.second
            )
            if pair.first not in repeated or (is_straight and len(first) == 1):
                yield from self._unawaited(pair.first, pair.second, "nothing has landed in LDS yet")

    def loads_never_awaited(self) -> Iterator[Violation]:
        """No wait at all stands between a load and a barrier, nor before any barrier that can follow."""
        passed = {pair.second for pair in self._in_flight(VECTOR_MEMORY, self.loads, self.barriers)}
        for barrier, load in self.paths.after(self.loads, until=self.load_waits).items():
            if barrier not in passed:
                continue
            unwaited = self.paths.after([barrier], until=self.load_waits)
            if barrier in unwaited and not self.loads.isdisjoint(unwaited):
                yield from self._unawaited(load, barrier, "the loop has none")
            elif barrier not in self._publishing_later:
                severity: Severity = "error" if passed <= {barrier, *unwaited} else "warning"
                yield from self._unawaited(load, barrier, "no later barrier has one", severity)

    @cached_property
    def _publishing_later(self) -> set[int]:
        """What a wait, a barrier and a read can follow, in that order."""
        before = self.paths.before
        return before(self.load_waits.keys() & before(self.barriers & before(self.reads)))

    def _unawaited(
        self, load: int, place: int, why: str, severity: Severity = "error"
    ) -> Iterator[Violation]:
        does = f"with no `s_waitcnt vmcnt` for it, and {why}"
        if place in self.reads:
            does = f"reads LDS {does}"
        elif (read := self._next(place, self.reads)) is not None:
            does = f"is passed {does}; then {self.counters.program.quote(read)} reads LDS"
        else:
            return
        yield Violation("lds-load-not-awaited", load, "loads straight into LDS", place, does, severity)


def _youngest(pairs: Iterable[Overlap]) -> list[Overlap]:
    """For each place, the operation that the strictest wait is needed for."""
    return [*{pair.second: pair for pair in sorted(pairs, key=lambda pair: -pair.age)}.values()]
