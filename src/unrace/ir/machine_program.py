"""A kernel as the dataflow core sees it: instructions with register sets, and the paths between them.

A set of registers is an integer with a bit for each, so a range of 128 accumulators costs one operation.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

from unrace.ir.graph import Graph
from unrace.ir.operands import Location
from unrace.model.results import Access, Gap

REGISTER_LIMIT = 1024  # no machine numbers more; writes sit this far above reads in a set of touches


def span(first: int, count: int = 1) -> int:
    return ((1 << count) - 1) << first


class Guard(NamedTuple):
    """The instruction runs only if `predicate`, a set of one register, has this value."""

    predicate: int
    value: bool


@dataclass(slots=True, eq=False)
class Instruction:
    """One instruction's effect. Equal lines of a listing share one object.

    Control goes to each of `targets`, and to the next instruction if `falls` or the guard is false.
    `unknown` says why the effect could not be worked out.
    """

    opcode: str
    text: str
    reads: int = 0
    writes: int = 0
    guard: Guard | None = None
    targets: tuple[str | int, ...] = ()
    falls: bool = True
    unknown: str = ""


@dataclass(slots=True, eq=False)
class NvidiaInstruction(Instruction):
    """`commits` closes a group. A wait has `keeps`, the number of groups that it leaves in flight."""

    accumulator: int = 0
    fragment: int = 0
    commits: bool = False
    keeps: int | None = None


AnyInstruction = TypeVar("AnyInstruction", bound=Instruction)


@dataclass(eq=False)
class Program(Generic[AnyInstruction]):
    """One function. `places` holds each instruction's line in `file`, or its address if `is_binary`.

    `labels` maps names and addresses to positions. `locations` is the line table, where there is one; an
    entry that is still a line of the listing goes to `read_location` when a report needs it.
    """

    name: str
    arch: str
    file: str
    is_binary: bool = False
    width: int = REGISTER_LIMIT
    instructions: list[AnyInstruction] = field(default_factory=list)
    labels: dict[str | int, int] = field(default_factory=dict)
    places: list[int] = field(default_factory=list)
    locations: list[Location | str | None] = field(default_factory=list)
    read_location: Callable[[str], Location | None] | None = None

    def add(self, instruction: AnyInstruction, place: int, location: Location | str | None) -> None:
        self.instructions.append(instruction)
        self.places.append(place)
        self.locations.append(location)

    def link(self) -> None:
        """Send a jump to an address that is not listed on to the next one: someone has removed a line."""
        targets = {target for index in self.branches for target in self.instructions[index].targets}
        if lost := [each for each in targets - self.labels.keys() if isinstance(each, int)]:
            addresses = sorted(each for each in self.labels if isinstance(each, int))
            for target in lost:
                if 0 < (following := bisect_left(addresses, target)) < len(addresses):
                    self.labels[target] = self.labels[addresses[following]]

    def replace(self, index: int, instruction: AnyInstruction) -> None:
        self.instructions[index] = instruction
        for derived in ("touches", "guarded", "branches", "blocks", "graph"):
            self.__dict__.pop(derived, None)

    def no_write(self, registers: int) -> int:
        """The touches that overwrite one of these registers."""
        return registers << self.width

    def no_access(self, registers: int) -> int:
        """The touches that read or overwrite one of these registers."""
        return registers | registers << self.width

    @cached_property
    def touches(self) -> list[int]:
        width = self.width
        return [each.reads | each.writes << width for each in self.instructions]

    def jumps(self, index: int) -> list[int]:
        found = (self.labels.get(target) for target in self.instructions[index].targets)
        return [position for position in found if position is not None and position < len(self.instructions)]

    def successors(self, index: int) -> list[int]:
        instruction = self.instructions[index]
        following = self.jumps(index) if instruction.targets else []
        if (instruction.falls or instruction.guard) and index + 1 < len(self.instructions):
            following.append(index + 1)
        return following

    @cached_property
    def guarded(self) -> list[int]:
        return [index for index, each in enumerate(self.instructions) if each.guard]

    @cached_property
    def branches(self) -> list[int]:
        return [index for index, each in enumerate(self.instructions) if each.targets or not each.falls]

    @cached_property
    def blocks(self) -> list[range]:
        leaders = {0, len(self.instructions)}
        for index in self.branches:
            leaders.update((index + 1, *self.jumps(index)))
        return [range(start, stop) for start, stop in pairwise(sorted(leaders))]

    @cached_property
    def graph(self) -> Graph:
        number = {block.start: position for position, block in enumerate(self.blocks)}
        after = ([number[index] for index in self.successors(block[-1])] for block in self.blocks)
        return Graph([*(successors or [len(number)] for successors in after), []])

    def lost_jumps(self) -> dict[int, str]:
        """The branches whose destination is not in the listing, each with the reason."""
        size = len(self.instructions)
        return {
            index: "its target is not in this function"
            for index in self.branches
            if any(self.labels.get(target, size) >= size for target in self.instructions[index].targets)
        }

    def open_end(self, padding: tuple[str, ...]) -> dict[int, str]:
        """The last instruction, if control would run on past it."""
        for index in reversed(range(len(self.instructions))):
            last = self.instructions[index]
            if last.opcode not in padding:
                return {index: "the code stops after it; is the listing cut short?"} if last.falls else {}
        return {}

    def source_line(self, index: int) -> Location | None:
        entry = self.locations[index]
        if isinstance(entry, str):
            return self.read_location(entry) if self.read_location else None
        return entry

    def location(self, index: int) -> Location:
        return self.source_line(index) or Location(self.file, 0 if self.is_binary else self.places[index])

    def quote(self, index: int) -> str:
        """The instruction's text, and its place unless `location` already gives that."""
        text = f"`{self.instructions[index].text}`"
        if self.is_binary:
            return f"{text} at {self.places[index]:#06x}"
        return f"{text} on line {self.places[index]} of the listing" if self.source_line(index) else text

    def access(self, index: int, action: str) -> Access:
        opcode, detail = self.instructions[index].opcode, f"{self.quote(index)} {action}"
        return Access(*self.location(index), opcode, detail, stated=("opcode",))

    def gap(self, index: int, reason: str) -> Gap:
        return Gap(f"cannot follow {self.quote(index)}: {reason}", *self.location(index))
