"""Which instructions' results can be in a register, and what can run before what."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cache
from typing import NamedTuple

from unrace.isa.amd import decode, statements
from unrace.isa.amd.listing import AmdProgram
from unrace.model.threads import ones

ENTRY = -1  # the position of what the hardware sets up
FIRST_SGPR, SCC = 512, 623
VCC, EXEC, M0 = ((each & -each).bit_length() - 1 for each in (decode.VCC, decode.EXEC, decode.M0))
_KEEPS_SCC = re.compile(
    r"(?!s_)|s_(?:c?mov|mul|pack|cselect|bfm|brev|ff[01]|flbit|sext|bitset|bitreplicate|[gs]et|c?branch|load"
    r"|buffer|scratch|store|atomic|dcache|icache|mem|nop|wait|barrier|sleep|send|endpgm|wakeup|trap)"
)


class View(Enum):
    """A register is read as 32 bits; a pair as 64, or as a mask, of which each lane sees its own bit."""

    WORD = ""
    PAIR = "+"
    MASK = "?"
    LANE = ":"  # one lane of a VGPR, where compilers spill an SGPR


class Place(NamedTuple):
    view: View
    register: int
    lane: int = 0

    @property
    def is_vector(self) -> bool:
        return self.register < FIRST_SGPR and self.view is not View.LANE


CONDITION = Place(View.MASK, SCC)
ACTIVE = Place(View.MASK, EXEC)


class Definitions:
    """`writes` holds each instruction's registers, those that it does not name too."""

    def __init__(self, program: AmdProgram) -> None:
        self.program, self.graph = program, program.graph
        self.block_of = [number for number, block in enumerate(program.blocks) for _ in block]
        self.reachable = self.graph.reach([0], lambda _: True)
        self.writes = [each.writes | _implied(each.opcode) for each in program.instructions]
        self._by_register: dict[int, list[int]] = defaultdict(list)
        for position, registers in enumerate(self.writes):
            for register in _members(registers):
                self._by_register[register].append(position)
        self._writers = cache(self._find_writers)
        self._entering: dict[tuple[Place, int], frozenset[int]] = {}

    def reaching(self, place: Place, position: int) -> frozenset[int]:
        """The instructions that can be the last to have written it before `position`."""
        block = self.block_of[position]
        last = self._last(place, self.program.blocks[block].start, position)
        return self._at_start(place, block) if last is None else frozenset([last])

    def leading_to(self, ends: Iterable[int], stops: Callable[[int], bool]) -> set[int]:
        """What one of `ends` can run after, with none of `stops` in between."""
        blocks, found, stack = self.program.blocks, set[int](), list(ends)
        while stack:
            block = self.block_of[position := stack.pop()]
            starts_block = position == blocks[block].start
            earlier = (
                [blocks[b][-1] for b in self.graph.predecessors[block]] if starts_block else [position - 1]
            )
            new = [each for each in earlier if each not in found and not stops(each)]
            found.update(new)
            stack += new
        return found

    def _last(self, place: Place, start: int, stop: int) -> int | None:
        writers = self._writers(place)
        index = bisect_left(writers, stop)
        return writers[index - 1] if index and writers[index - 1] >= start else None

    def _at_start(self, place: Place, home: int) -> frozenset[int]:
        found, seen, stack = set[int](), set[int](), [home]
        while stack:
            if (known := self._entering.get((place, block := stack.pop()))) is not None:
                if block == home:
                    return known
                found |= known
                continue
            if block == 0:
                found.add(ENTRY)
            for earlier in self.graph.predecessors[block]:
                if earlier not in seen and earlier in self.reachable:
                    seen.add(earlier)
                    span = self.program.blocks[earlier]
                    if (last := self._last(place, span.start, span.stop)) is None:
                        stack.append(earlier)
                    else:
                        found.add(last)
        return self._entering.setdefault((place, home), frozenset(found))

    def _find_writers(self, place: Place) -> list[int]:
        own = self._by_register[place.register]
        if place.view is View.LANE:
            return [each for each in own if self._written_lane(each) in (None, place.lane)]
        is_single = place.view is View.WORD or place == CONDITION
        return own if is_single else sorted({*own, *self._by_register[place.register + 1]})

    def _written_lane(self, position: int) -> int | None:
        instruction = self.program.instructions[position]
        if not instruction.opcode.startswith("v_writelane"):
            return None
        lane = statements.parse(instruction.text).terms[-1]
        return lane if isinstance(lane, int) else None


@cache
def _members(registers: int) -> tuple[int, ...]:
    return tuple(ones(registers))


@cache
def _implied(opcode: str) -> int:
    scc = 0 if _KEEPS_SCC.match(opcode) else 1 << SCC
    return scc | (decode.EXEC if "saveexec" in opcode or "wrexec" in opcode else 0)
