"""A control-flow graph of numbered blocks: where branches rejoin, and what each one controls."""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property


class Graph:
    """Blocks are numbered in program order. The last, `exit`, is where every finished path ends.

    `trapping` holds the blocks that no edge leads to, because they can only end the launch with an error.
    """

    def __init__(self, successors: list[list[int]], trapping: Collection[int] = ()) -> None:
        self.successors, self.trapping, self.exit = successors, trapping, len(successors) - 1
        self.predecessors: list[list[int]] = [[] for _ in successors]
        for block, after in enumerate(successors):
            for successor in after:
                self.predecessors[successor].append(block)
        self._regions: dict[int, set[int]] = {}

    def region(self, block: int) -> set[int]:
        """The blocks between a branch and its join."""
        if block not in self._regions:
            self._regions[block] = self.reach(
                self.successors[block], lambda other: other != self.joins[block]
            )
        return self._regions[block]

    def on_cycle(self, block: int, allowed: Callable[[int], bool] = lambda _: True) -> bool:
        return block in self.reach(self.successors[block], allowed)

    def reach(self, first: Iterable[int], allowed: Callable[[int], bool]) -> set[int]:
        return _search(first, self.successors, allowed)

    @cached_property
    def controllers(self) -> list[list[int]]:
        """For each block, the branches that decide directly whether it runs."""
        controllers: list[list[int]] = [[] for _ in self.successors]
        for block, successors in enumerate(self.successors):
            for runner in successors if len(successors) > 1 or block in self.endless else ():
                while runner not in (self.joins[block], self.exit):
                    controllers[runner].append(block)
                    runner = self.joins[runner]
        return controllers

    @cached_property
    def endless(self) -> set[int]:
        """One block of each loop that has no way out. Post-dominance pretends that it can exit."""
        leaves = _search([self.exit], self.predecessors, lambda _: True)
        endless = set()
        for block in range(self.exit - 1, -1, -1):
            if block not in leaves and block not in self.trapping and self.on_cycle(block):
                endless.add(block)
                leaves.update(_search([block], self.predecessors, lambda other: other not in leaves))
        return endless

    @cached_property
    def joins(self) -> list[int]:
        """For each block, the first that every path from it reaches: its immediate post-dominator."""
        order = self._backward_postorder()
        rank = {block: index for index, block in enumerate(order)}
        joins = {self.exit: self.exit} | dict.fromkeys(self.endless, self.exit)
        changed = True
        while changed:
            changed = False
            for block in reversed(order[:-1]):
                if block in self.endless:
                    continue
                join, *others = (successor for successor in self.successors[block] if successor in joins)
                for other in others:
                    while join != other:
                        join, other = (
                            (joins[join], other) if rank[join] < rank[other] else (join, joins[other])
                        )
                changed |= joins.get(block) != join
                joins[block] = join
        return [joins.get(block, self.exit) for block in range(self.exit + 1)]

    def _backward_postorder(self) -> list[int]:
        order, seen = [], {self.exit}
        stack = [(self.exit, iter([*self.predecessors[self.exit], *self.endless]))]
        while stack:
            block = next((block for block in stack[-1][1] if block not in seen), None)
            if block is None:
                order.append(stack.pop()[0])
            else:
                seen.add(block)
                stack.append((block, iter(self.predecessors[block])))
        return order


def _search(first: Iterable[int], edges: list[list[int]], allowed: Callable[[int], bool]) -> set[int]:
    found: set[int] = set()
    stack = list(first)
    while stack:
        block = stack.pop()
        if block not in found and allowed(block):
            found.add(block)
            stack += edges[block]
    return found
