"""The control flow of a program: its blocks, and the graph between them.

Paths that can only trap are left out. They are failed assertions and time-outs, and end the launch.
"""

from unrace.ir import ops
from unrace.ir.graph import Graph
from unrace.ir.program import Program
from unrace.model.errors import InputError

_ENDS_A_BLOCK = (ops.Branch, ops.Exit, ops.Trap)


class Flow(Graph):
    """`targets[b]` lists where block b's last operation can go: for a branch, not taken and then taken.

    `successors[b]` is the same without repeats and without the blocks that only trap.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        ends = [position + 1 for kind in _ENDS_A_BLOCK for position in program.by_type.get(kind, ())]
        self.starts = sorted({0, len(program.body), *ends, *program.labels.values()})
        self.exit = len(self.starts) - 1
        self.block_of = [block for block in range(self.exit) for _ in self.positions(block)] + [self.exit]
        self.trap = self.exit + 1
        self.targets = [self._targets(block) for block in range(self.exit)] + [[]]
        trapping = self._only_traps()
        successors = [[to for to in dict.fromkeys(targets) if to not in trapping] for targets in self.targets]
        super().__init__(successors, trapping)

    def positions(self, block: int) -> range:
        return range(self.starts[block], self.starts[block + 1]) if block < self.exit else range(0)

    def last(self, block: int) -> ops.Op:
        return self.program.body[self.starts[block + 1] - 1]

    def is_live(self, register: str, position: int) -> bool:
        """Whether some path from `position` reads the register before it is written again."""
        seen, stack = {position}, [position]
        while stack:
            block = self.block_of[start := stack.pop()]
            for op in self.program.body[start : self.positions(block).stop]:
                if register == op.guard or register in op.sources:
                    return True
                if register in op.results and not op.guard:
                    break
            else:
                stack += {self.starts[each] for each in self.successors[block]} - seen
                seen.update(stack)
        return False

    def _targets(self, block: int) -> list[int]:
        last, labels = self.last(block), self.program.labels
        if not isinstance(last, _ENDS_A_BLOCK):
            return [block + 1]
        taken = [self.trap if isinstance(last, ops.Trap) else self.exit]
        if isinstance(last, ops.Branch):
            if missing := [label for label in last.targets if label not in labels]:
                raise InputError(
                    f"{self.program.source_name}:{last.ptx_line}: there is no label {missing[0]!r}"
                )
            taken = [self.block_of[labels[label]] for label in last.targets]
        return [block + 1, *taken] if last.guard else taken

    def _only_traps(self) -> set[int]:
        trapping, size = {self.trap}, 0
        while ops.Trap in self.program.by_type and size != len(trapping):
            size = len(trapping)
            for block in range(self.exit - 1, -1, -1):
                if trapping.issuperset(self.targets[block]):
                    trapping.add(block)
        return trapping
