"""Drop the overlaps that are joined only by paths on which a predicate is both true and false.

No values are compared, so two predicates computed from one condition count as independent.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from unrace.ir.machine_program import Guard, Program
from unrace.scanner.dataflow import Overlap, Track

_SEARCH_BUDGET = 300_000  # states that `feasible` visits before it accepts the remaining pairs as they are


class _State(NamedTuple):
    """A point on a path, with the predicates known there to be true and to be false."""

    position: int
    age: int
    true: int
    false: int

    def assuming(self, guard: Guard, holds: bool) -> "_State | None":
        if guard.value == holds:
            return None if guard.predicate & self.false else self._replace(true=self.true | guard.predicate)
        return None if guard.predicate & self.true else self._replace(false=self.false | guard.predicate)


def feasible(program: Program, track: Track, candidates: Iterable[Overlap]) -> list[Overlap]:
    """For each operation, the nearest of its overlaps that a path reaches without contradicting itself."""
    by_first: dict[int, dict[int, Overlap]] = {}
    for each in candidates:
        by_first.setdefault(each.first, {})[each.second] = each
    if not by_first:
        return []
    search = _Search(program, track)
    nearest = (pairs.get(search.nearest(first, pairs)) for first, pairs in sorted(by_first.items()))
    return [each for each in nearest if each]


class _Search:
    def __init__(self, program: Program, track: Track) -> None:
        self.program = program
        self.track = track
        self.budget = _SEARCH_BUDGET
        uses = Counter(each.guard.predicate for each in program.instructions if each.guard)
        self.reused = sum(predicate for predicate, count in uses.items() if count > 1)
        self.oldest = max(track.waits.values(), default=0) + 1
        self.jumps_to: dict[int, list[int]] = {}
        for index in program.branches:
            for target in program.jumps(index):
                self.jumps_to.setdefault(target, []).append(index)

    def nearest(self, first: int, wanted: Collection[int]) -> int:
        """One of `wanted` that can run while `first` is in flight, or -1. Past the budget, any of them."""
        start = self._runs(self._known_at(first))
        queue = deque(self._after(start) if start else ())
        seen = set(queue)
        while queue:
            self.budget -= 1
            if self.budget < 0:
                return min(wanted)
            state = queue.popleft()
            following = self._skipped(state)
            running = self._runs(state)
            if running and state.age <= self.track.waits.get(state.position, state.age):
                if state.position in wanted:
                    return state.position
                following += self._after(running if self._steers(state.position) else state)
            queue += (each for each in following if each not in seen)
            seen.update(following)
        return -1

    def _steers(self, index: int) -> bool:
        """Only these instructions split a path, which keeps the number of states small."""
        instruction = self.program.instructions[index]
        return bool(
            instruction.targets
            or not instruction.falls
            or index in self.track.waits
            or self.track.ticks[index]
        )

    def _runs(self, state: _State) -> _State | None:
        guard = self.program.instructions[state.position].guard
        return state.assuming(guard, True) if guard else state

    def _skipped(self, state: _State) -> list[_State]:
        code, index = self.program.instructions, state.position
        guard = code[index].guard
        if not guard or index + 1 == len(code) or not (skipping := state.assuming(guard, False)):
            return []
        return [(skipping if self._steers(index) else state)._replace(position=index + 1)]

    def _after(self, state: _State) -> Iterator[_State]:
        code, index = self.program.instructions, state.position
        age = min(state.age + self.track.ticks[index], self.oldest)
        kept = self.reused & ~code[index].writes
        following = self.program.jumps(index) if code[index].targets else []
        if code[index].falls and index + 1 < len(code):
            following.append(index + 1)
        return (_State(position, age, state.true & kept, state.false & kept) for position in following)

    def _known_at(self, first: int) -> _State:
        """What the branches on the only way to `first` say about their predicates."""
        code = self.program.instructions
        state, rewritten, index = _State(first, 0, 0, 0), 0, first
        for _ in code:
            ways = [(source, True) for source in self.jumps_to.get(index, ())]
            if index and (code[index - 1].falls or code[index - 1].guard):
                ways.append((index - 1, False))
            if len(ways) != 1 or index == 0:
                break
            index, jumped = ways[0]
            rewritten |= code[index].writes
            guard = code[index].guard
            if guard and not guard.predicate & rewritten and (jumped or not code[index].falls):
                state = state.assuming(guard, jumped) or state
        return state
