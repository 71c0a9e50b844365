"""The control-flow graph: where branches rejoin, and what each one controls.

Paths that can only trap are left out. They are failed assertions and time-outs, and end the launch.
"""

from collections.abc import Callable, Iterable
from functools import cached_property

from unrace.ir.program import Program, results_of, sources_of
from unrace.model.errors import InputError

_ENDS_A_BLOCK = ("bra", "brx", "ret", "exit", "trap")


class Flow:
    """Blocks are numbered in program order; `exit` is the number after the last.

    `targets[b]` lists where block b's last instruction can go: for a branch, not taken and then taken.
    `successors[b]` is the same without repeats and without the blocks that only trap.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        body = program.body
        ends = [index + 1 for name in _ENDS_A_BLOCK for index in program.by_name.get(name, ())]
        self.starts = sorted({0, len(body), *ends, *program.labels.values()})
        self.exit = len(self.starts) - 1
        self.block_of = [block for block in range(self.exit) for _ in self.positions(block)] + [self.exit]
        self.trap = self.exit + 1
        self.targets = [self._targets(block) for block in range(self.exit)] + [[]]
        self.doomed = self._only_traps()
        self.successors = [
            [target for target in dict.fromkeys(targets) if target not in self.doomed]
            for targets in self.targets
        ]
        self.predecessors: list[list[int]] = [[] for _ in self.successors]
        for block, successors in enumerate(self.successors):
            for successor in successors:
                self.predecessors[successor].append(block)
        self.endless = self._endless_loops()
        self.joins = self._post_dominators()
        self._regions: dict[int, set[int]] = {}

    def positions(self, block: int) -> range:
        return range(self.starts[block], self.starts[block + 1]) if block < self.exit else range(0)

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

    def is_live(self, register: str, position: int) -> bool:
        """Whether some path from `position` reads the register before it is written again."""
        seen, stack = {position}, [position]
        while stack:
            block = self.block_of[start := stack.pop()]
            for instruction in self.program.body[start : self.positions(block).stop]:
                if register == instruction.guard or register in sources_of(instruction):
                    return True
                if register in results_of(instruction) and not instruction.guard:
                    break
            else:
                stack += {self.starts[each] for each in self.successors[block]} - seen
                seen.update(stack)
        return False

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

    def _targets(self, block: int) -> list[int]:
        last = self.program.body[self.starts[block + 1] - 1]
        name = last.parts[0]
        if name not in _ENDS_A_BLOCK:
            return [block + 1]
        taken = [self.trap if name == "trap" else self.exit]
        if name in ("bra", "brx"):
            named = str(last.operands[-1]) if last.operands else ""
            labels = self.program.branch_tables.get(named, (named,)) if name == "brx" else (named,)
            if missing := [label for label in labels if label not in self.program.labels]:
                raise InputError(
                    f"{self.program.module.name}:{last.ptx_line}: there is no label {missing[0]!r}"
                )
            taken = [self.block_of[self.program.labels[label]] for label in labels]
        return [block + 1, *taken] if last.guard else taken

    def _only_traps(self) -> set[int]:
        doomed, size = {self.trap}, 0
        while "trap" in self.program.by_name and size != len(doomed):
            size = len(doomed)
            for block in range(self.exit - 1, -1, -1):
                if doomed.issuperset(self.targets[block]):
                    doomed.add(block)
        return doomed

    def _endless_loops(self) -> set[int]:
        """One block of each loop that has no way out. Post-dominance pretends that it can exit."""
        leaves = _search([self.exit], self.predecessors, lambda _: True)
        endless = set()
        for block in range(self.exit - 1, -1, -1):
            if block not in leaves and block not in self.doomed and self.on_cycle(block):
                endless.add(block)
                leaves.update(_search([block], self.predecessors, lambda other: other not in leaves))
        return endless

    def _post_dominators(self) -> list[int]:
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
