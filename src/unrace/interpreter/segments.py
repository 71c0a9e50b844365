"""The sliced program as the scheduler runs it: straight runs of table lookups, each ending in a decision."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from unrace.interpreter.lanes import Lanes
from unrace.interpreter.machine import Cta
from unrace.ptx.syntax import Instruction

LANES = 0  # the register that holds a group's Lanes
Registers = list[Any]
# registers[destination] = table[key(registers)]
Step = tuple[int, Any, Callable[[Registers], Any]]
# Gives the segment to go on with, or None if the group has stopped for now.
Finish = Callable[["Group", "Segment"], "Segment | None"]


@dataclass(eq=False, slots=True)
class Segment:
    """`collect` gathers the events that the steps left in registers. `again` repeats just the `finish`.

    `reads`, `writes` and `successors` serve to find the registers that are live at its start.
    """

    instruction: Instruction | None = None
    steps: list[Step] = field(default_factory=list)
    collect: Callable[[Registers], Any] | None = None
    finish: Finish | None = None
    next: "Segment" = field(init=False)
    again: "Segment" = field(init=False)
    successors: list["Segment"] = field(default_factory=list)
    reads: int = 0
    writes: int = 0
    cost: int = 1
    starts_iteration: bool = False


@dataclass(eq=False, slots=True)
class Join:
    """Where the threads that a branch divided come together again."""

    segment: Segment
    awaited: int
    arrived: list["Group"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Group:
    """Threads of one CTA that stand at the same place and share a register file."""

    cta: Cta
    registers: Registers
    segment: Segment
    joins: tuple[Join, ...] = ()
    iterations: int = 0
    earlier: tuple[Segment, Registers, int] | None = None

    @property
    def lanes(self) -> Lanes:
        lanes: Lanes = self.registers[LANES]
        return lanes


def live_registers(segments: list[Segment]) -> dict[Segment, int]:
    """For each segment, a bit for every register whose value can still be read."""
    live = dict.fromkeys(segments, 0)
    changed = True
    while changed:
        changed = False
        for segment in reversed(segments):
            after = 0
            for successor in segment.successors:
                after |= live[successor]
            before = segment.reads | after & ~segment.writes
            changed |= before != live[segment]
            live[segment] = before
    return live
