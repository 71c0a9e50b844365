"""Which instructions' results can be in a register, and what can run before what."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from enum import IntEnum, auto
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple

from unrace.ir.graph import Graph
from unrace.ir.machine_program import span
from unrace.isa.amd import decode, statements
from unrace.isa.amd.listing import AmdProgram
from unrace.isa.amd.translation.indexing import VGPRS, indexed_moves
from unrace.isa.amd.translation.spills import FIRST_SLOT, spill_slots
from unrace.model.threads import ones

ENTRY = -1  # the position of what the hardware sets up
FIRST_SGPR, SCC = 512, 623
VCC, EXEC, M0 = ((each & -each).bit_length() - 1 for each in (decode.VCC, decode.EXEC, decode.M0))
_KEEPS_SCC = re.compile(
    r"(?!s_)|s_(?:c?mov|mul|pack|cselect|bfm|brev|ff[01]|flbit|sext|bitset|bitreplicate|[gs]et|c?branch|load"
    r"|buffer|scratch|store|atomic|dcache|icache|mem|nop|wait|barrier|sleep|send|endpgm|wakeup|trap)"
)


class View(IntEnum):
    """A register is read as 32 bits; a pair as 64, or as a mask, of which each lane sees its own bit."""

    WORD = auto()
    PAIR = auto()
    MASK = auto()
    LANE = auto()  # one lane of a VGPR, where compilers spill an SGPR


class Place(NamedTuple):
    view: View
    register: int
    lane: int = 0

    @property
    def is_vector(self) -> bool:
        return not FIRST_SGPR <= self.register < FIRST_SLOT and self.view is not View.LANE


CONDITION = Place(View.MASK, SCC)
ACTIVE = Place(View.MASK, EXEC)


class Definitions:
    """`writes` holds each instruction's registers, those that it does not name too."""

    def __init__(self, program: AmdProgram, private_stack_bytes: int = 0) -> None:
        self.program, self.graph = program, program.graph
        self.block_of = [number for number, block in enumerate(program.blocks) for _ in block]
        self.reachable = self.graph.reach([0], lambda _: True)
        self.writes = [each.writes | _implied(each.opcode) for each in program.instructions]
        self.spills = spill_slots(program, private_stack_bytes)
        for position, slot in self.spills.items():
            if "_store_" in program.instructions[position].opcode:
                self.writes[position] |= span(slot.first, slot.size)
        self.indexed = indexed_moves(program)
        for position, move in self.indexed.items():
            self.writes[position] |= span(move.first, VGPRS - move.first) * move.is_destination
        self._words = _Reaching(self, map(_members, self.writes))

    def reaching(self, place: Place, position: int) -> frozenset[int]:
        """The instructions that can be the last to have written it before `position`."""
        view, register, lane = place
        if view is View.WORD or register == SCC:
            return self._words.before(register, position)
        if view is View.LANE:
            return self._lanes.before((register, lane), position)
        return self._pairs.before(register // 2, position)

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

    @cached_property
    def _pairs(self) -> "_Reaching":
        return _Reaching(self, map(_pairs_in, self.writes))

    @cached_property
    def _lanes(self) -> "_Reaching":
        """A write to a whole VGPR is one to each of its lanes that something reads."""
        code, read = self.program.instructions, defaultdict(set)
        for each in (each for each in code if each.opcode.startswith("v_readlane")):
            _, source, lane = statements.parse(each.text).terms
            read[getattr(source, "first", None)].add(lane)

        def written(each: decode.AmdInstruction) -> list[Hashable]:
            lane = statements.parse(each.text).terms[-1] if each.opcode.startswith("v_writelane") else None
            registers = read.keys() & _members(each.writes)
            return [(one, at) for one in registers for at in ([lane] if type(lane) is int else read[one])]

        return _Reaching(self, map(written, code))


class _Reaching:
    """Reaching definitions, as sets of bits. Each place has a run of them: the entry's, then its writers'."""

    def __init__(self, definitions: Definitions, places: Iterable[Iterable[Hashable]]) -> None:
        self._blocks, self._block_of = definitions.program.blocks, definitions.block_of
        self._writers: dict[Hashable, list[int]] = {}
        for position, written in enumerate(places):
            for place in written:
                self._writers.setdefault(place, [ENTRY]).append(position)
        self._first = dict(
            zip(self._writers, accumulate(map(len, self._writers.values()), initial=0), strict=False)
        )
        self._entering = self._solve(definitions.graph)
        self._sets: dict[tuple[Hashable, int], frozenset[int]] = {}

    def before(self, place: Hashable, position: int) -> frozenset[int]:
        if not (writers := self._writers.get(place)):
            return frozenset([ENTRY])
        block = self._block_of[position]
        if (last := writers[bisect_left(writers, position) - 1]) >= self._blocks[block].start:
            return frozenset([last])
        bits = self._entering[block] >> self._first[place] & (1 << len(writers)) - 1
        if (place, bits) not in self._sets:
            self._sets[place, bits] = frozenset(writers[index] for index in ones(bits))
        return self._sets[place, bits]

    def _solve(self, graph: Graph) -> list[int]:
        made, replaced, entering = ([0] * len(graph.successors) for _ in range(3))
        for place, writers in self._writers.items():
            first = self._first[place]
            entering[0] |= 1 << first
            for block, index in {
                self._block_of[at]: index for index, at in enumerate(writers) if index
            }.items():
                made[block] |= 1 << first + index
                replaced[block] |= (1 << len(writers)) - 1 << first
        waiting = {0}
        while waiting:
            waiting.remove(block := min(waiting))
            leaving = entering[block] & ~replaced[block] | made[block]
            for after in graph.successors[block]:
                if leaving & ~entering[after]:
                    entering[after] |= leaving
                    waiting.add(after)
        return entering


@cache
def _pairs_in(registers: int) -> frozenset[int]:
    return frozenset(each // 2 for each in _members(registers) if each != SCC)


@cache
def _members(registers: int) -> tuple[int, ...]:
    return tuple(ones(registers))


@cache
def _implied(opcode: str) -> int:
    scc = 0 if _KEEPS_SCC.match(opcode) else 1 << SCC
    m0 = decode.M0 if opcode.startswith("s_set_gpr_idx") and not opcode.endswith("off") else 0
    return scc | m0 | (decode.EXEC if "saveexec" in opcode or "wrexec" in opcode else 0)
