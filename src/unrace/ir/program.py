"""A kernel or a function as one flat list of operations."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from unrace.ir.operands import Variable
from unrace.ir.ops import Op

AnyOp = TypeVar("AnyOp", bound=Op)


@dataclass(eq=False)
class Program:
    """`labels` maps to positions in `body`. `variables` holds the parameters too."""

    name: str
    source_name: str
    body: list[Op]
    labels: dict[str, int]
    params: list[Variable] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)
    splits_pointers: bool = False  # as AMD code does, into 32-bit halves; the upper one carries the root

    @cached_property
    def writers(self) -> dict[str, list[int]]:
        """The positions of the operations that write each register."""
        writers = defaultdict(list)
        for position, op in enumerate(self.body):
            for register in op.results:
                writers[register].append(position)
        return dict(writers)

    @cached_property
    def position_of(self) -> dict[Op, int]:
        return {op: position for position, op in enumerate(self.body)}

    @cached_property
    def by_type(self) -> dict[type[Op], list[int]]:
        """The positions of each exact type of operation."""
        positions = defaultdict(list)
        for position, op in enumerate(self.body):
            positions[type(op)].append(position)
        return dict(positions)

    def find(self, *kinds: type[AnyOp]) -> list[tuple[int, AnyOp]]:
        """The operations of these types, with their positions, in program order."""
        positions = (at for kind, found in self.by_type.items() if issubclass(kind, kinds) for at in found)
        return [(at, op) for at in sorted(positions) if isinstance(op := self.body[at], kinds)]

    def written_by(self, register: str | None) -> list[Op]:
        return [self.body[position] for position in self.writers.get(register or "", ())]
