"""The sliced program as the scheduler runs it: straight runs of table lookups, each ending in a decision."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from operator import itemgetter, or_
from typing import Any

from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta
from unrace.ir.ops import Op

LANES = 0  # the register that holds a group's Lanes
_MAX_SHORTCUTS = 96
Registers = list[Any]
# registers[destination] = table[key(registers)]
Step = tuple[int, Any, Callable[[Registers], Any]]
# Gives the segment to go on with, or None if the group has stopped for now.
Finish = Callable[["Group", "Segment"], "Segment | None"]


@dataclass(eq=False, repr=False, slots=True)  # Spelt out, its graph is exponentially long.
class Segment:
    """`collect` gathers the events that the steps left in registers. `again` repeats just the `finish`.

    `reads`, `writes` and `successors` serve to find the registers that are live at its start. `finish_reads`
    holds what the `finish` needs, and `effects` the destinations of the steps that do more than compute.
    """

    op: Op | None = None
    steps: list[Step] = field(default_factory=list)
    step_reads: list[tuple[int, ...]] = field(default_factory=list)
    collect: Callable[[Registers], Any] | None = None
    finish: Finish | None = None
    next: "Segment" = field(init=False)
    again: "Segment" = field(init=False)
    successors: list["Segment"] = field(default_factory=list)
    reads: int = 0
    writes: int = 0
    finish_reads: int = 0
    effects: int = 0
    cost: int = 1
    starts_iteration: bool = False
    only_exits: bool = False
    visits: int = 0
    shortcut: "Shortcut | None" = None


class Shortcut:
    """Remembers what a segment's steps gave, by the values that they started from."""

    __slots__ = ("inputs", "known", "outputs", "segment")

    def __init__(self, segment: Segment, live_after: int) -> None:
        read: set[int] = {LANES}
        written: set[int] = set()
        for (destination, _, _), reads in zip(segment.steps, segment.step_reads, strict=True):
            read |= set(reads) - written
            written.add(destination)
        self.segment, self.inputs = segment, itemgetter(*read)
        self.outputs = [slot for slot in written if live_after >> slot & 1]
        self.known: dict[Any, tuple[list[tuple[int, Any]], Any]] = {}

    def run(self, registers: Registers) -> Any:
        """Gives the events."""
        segment, key = self.segment, self.inputs(registers)
        if found := self.known.get(key):
            for slot, value in found[0]:
                registers[slot] = value
            return found[1]
        for destination, table, operands in segment.steps:
            registers[destination] = table[operands(registers)]
        events = segment.collect(registers) if segment.collect else ()
        self.known[key] = [(slot, registers[slot]) for slot in self.outputs], events
        if len(self.known) > _MAX_SHORTCUTS:
            segment.shortcut = None  # its inputs do not repeat
        return events


@dataclass(eq=False, slots=True)
class Join:
    """Where the threads that a branch divided come together again."""

    segment: Segment
    awaited: int
    arrived: list["Group"] = field(default_factory=list)
    parted: int = 0  # the threads that a branch divided, unless all that it did was to let some exit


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


def deciding_registers(segments: list[Segment]) -> dict[Segment, int]:
    """The live registers, less those that feed only results which nothing uses, such as a count of tries."""
    deciding = dict.fromkeys(segments, 0)
    changed = True
    while changed:
        changed = False
        for segment in reversed(segments):
            needed = reduce(or_, (deciding[after] for after in segment.successors), segment.finish_reads)
            for (slot, _, _), reads in zip(segment.steps[::-1], segment.step_reads[::-1], strict=True):
                if (needed | segment.effects) >> slot & 1:
                    needed = needed & ~(1 << slot) | sum(1 << read for read in set(reads))
            changed |= needed != deciding[segment]
            deciding[segment] = needed
    return deciding
