"""The dataflow core: which instructions can run while an earlier one is still in flight?

Commit groups, wait counters and wait states are one mechanism. An operation holds some registers from its
issue on. Its age is the number of ticks since then, its own included: commits, later loads or issue slots.
A wait retires whatever is older than its operand. Where paths join the youngest age wins, so the answer
covers every path, back edges included.

The fixed point ignores predicates; `predicates.feasible` can thin its answer afterwards.
"""

import heapq
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from unrace.ir.machine_program import AnyInstruction, Program

EVERYTHING = -1  # as a set of touches, meets every other; as a wait's operand, retires operations of any age

Ages = dict[int, int]


@dataclass(frozen=True)
class Track:
    """One kind of asynchrony in one program. Keys and positions are instruction indices.

    `holds` gives the touches that each operation forbids. Past `horizon` ticks, one retires with no wait.
    """

    holds: Mapping[int, int]
    touches: Sequence[int]
    ticks: Sequence[int]
    waits: Mapping[int, int] = field(default_factory=dict)
    horizon: int = sys.maxsize


class Overlap(NamedTuple):
    """`second` touches what `first` holds, as little as `age` ticks after it."""

    first: int
    second: int
    age: int


def overlaps(program: Program, track: Track) -> list[Overlap]:
    if not track.holds:
        return []
    solver = _Solver(program, track)
    blocks, graph = program.blocks, program.graph
    entering: list[Ages] = [{} for _ in blocks]
    # Start at every operation, not at the entry, so that code behind an indirect jump is checked too.
    queue = [number for number, block in enumerate(blocks) if solver.next_operation(block.start) < block.stop]
    queued = set(queue)
    while queue:
        number = heapq.heappop(queue)
        queued.remove(number)
        leaving = solver.cross(blocks[number], entering[number])
        for successor in graph.successors[number]:
            if successor == graph.exit:
                continue
            if leaving and _join(entering[successor], leaving) and successor not in queued:
                queued.add(successor)
                heapq.heappush(queue, successor)
    return [Overlap(first, second, age) for (first, second), age in solver.found.items()]


def within(
    program: Program[AnyInstruction],
    track: Track,
    cost: Callable[[AnyInstruction], int],
    limit: int,
    first: int,
) -> set[int]:
    """What can run while `first` is in flight, after instructions that cost less than `limit` in all."""
    cheapest: dict[tuple[int, int], int] = {}
    stack = [(index, track.ticks[first], 0) for index in program.successors(first)]
    while stack:
        index, age, spent = stack.pop()
        if spent < cheapest.get((index, age), limit) and age <= min(
            track.waits.get(index, age), track.horizon
        ):
            cheapest[index, age] = spent
            age, spent = age + track.ticks[index], spent + cost(program.instructions[index])
            stack += ((following, age, spent) for following in program.successors(index))
    return {index for index, _ in cheapest}


def _join(known: Ages, arriving: Ages) -> bool:
    younger = {index: age for index, age in arriving.items() if index not in known or age < known[index]}
    known.update(younger)
    return bool(younger)


class _Solver:
    def __init__(self, program: Program, track: Track) -> None:
        self.track = track
        self.found: dict[tuple[int, int], int] = {}
        code = program.instructions
        # A wait or a tick under a predicate may not happen.
        self.waits = {index: keep for index, keep in track.waits.items() if not code[index].guard}
        ticks = list(track.ticks)
        for index in program.guarded:
            ticks[index] = 0
        self.operations = [*sorted(track.holds), len(code)]
        self.clock = [0, *accumulate(ticks)]

    def next_operation(self, index: int) -> int:
        return self.operations[bisect_left(self.operations, index)]

    def cross(self, block: range, ages: Ages) -> Ages:
        """Record the overlaps inside a block, and return what is in flight after it."""
        holds, touches, horizon = self.track.holds, self.track.touches, self.track.horizon
        clock, waits = self.clock, self.waits
        start = block.start if ages else self.next_operation(block.start)
        issued = {index: clock[block.start] - age for index, age in ages.items()}
        held = self._held(issued)
        for index in range(start, block.stop):
            if held:
                if index in waits:
                    issued = _since(issued, clock[index] - waits[index])
                    held = self._held(issued)
                if touches[index] & held:
                    issued = _since(issued, clock[index] - horizon)
                    held = self._record(issued, index)
            if index in holds:
                issued[index] = clock[index]
                held |= holds[index]
        now = clock[block.stop]
        return {index: now - tick for index, tick in _since(issued, now - horizon).items()}

    def _held(self, issued: Iterable[int]) -> int:
        held, holds = 0, self.track.holds
        for index in issued:
            held |= holds[index]
        return held

    def _record(self, issued: Mapping[int, int], second: int) -> int:
        held, holds, touch, now = 0, self.track.holds, self.track.touches[second], self.clock[second]
        for first, tick in issued.items():
            held |= holds[first]
            if holds[first] & touch:
                self.found[first, second] = now - tick  # ages only fall from one visit to the next
        return held


def _since(issued: Mapping[int, int], oldest: int) -> dict[int, int]:
    return {index: tick for index, tick in issued.items() if tick >= oldest}
