"""Reachability among a few marked instructions, without stepping through those in between."""

from bisect import bisect_left
from collections.abc import Container, Iterable

from unrace.ir.machine_program import Program


class Paths:
    def __init__(self, program: Program, marked: Iterable[int]) -> None:
        self._program = program
        self._nodes = sorted({*marked, *program.branches})
        self._following: dict[int, list[int]] = {}

    def after(self, starts: Iterable[int], until: Container[int] = ()) -> dict[int, int]:
        """What can run after `starts`, up to and including one of `until`, each with its start."""
        return self._walk([(node, start) for start in starts for node in self._next(start)], until)

    def from_position(self, start: int, until: Container[int] = ()) -> set[int]:
        """The same, with `start` itself."""
        first = bisect_left(self._nodes, start)
        return set(self._walk([(node, start) for node in self._nodes[first : first + 1]], until))

    def before(self, ends: Iterable[int]) -> set[int]:
        """What one of `ends` can run after."""
        preceding: dict[int, list[int]] = {}
        for node in self._nodes:
            for following in self._next(node):
                preceding.setdefault(following, []).append(node)
        reached: set[int] = set()
        stack = list(ends)
        while stack:
            new = [node for node in preceding.get(stack.pop(), ()) if node not in reached]
            reached.update(new)
            stack += new
        return reached

    def _walk(self, stack: list[tuple[int, int]], until: Container[int]) -> dict[int, int]:
        reached: dict[int, int] = {}
        while stack:
            node, start = stack.pop()
            if node not in reached:
                reached[node] = start
                if node not in until:
                    stack += ((following, start) for following in self._next(node))
        return reached

    def _next(self, index: int) -> list[int]:
        if index not in self._following:
            positions = [bisect_left(self._nodes, each) for each in self._program.successors(index)]
            self._following[index] = [self._nodes[each] for each in positions if each < len(self._nodes)]
        return self._following[index]
