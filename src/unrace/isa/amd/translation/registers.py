"""Renames registers, and translates only the instructions whose results something reads.

A read that one instruction reaches takes that instruction's name for its result. Where several reach it, each
copies its result to a name that they share.

Under a partial `exec`, a VGPR keeps its old value in the other lanes. That is often a leftover, and a value
that is unknown in one lane is unknown in all. So such a register has a shadow, which marks just the unknown
lanes, and a read falls back on the shadow if none of its own lanes is marked.
"""

import struct
from collections import defaultdict, deque
from collections.abc import Callable
from enum import IntEnum, auto
from functools import cache, partial

from unrace.ir import ops
from unrace.ir.operands import Scalar
from unrace.isa.amd.statements import Register, Statement, Term, parse
from unrace.isa.amd.translation.definitions import ACTIVE, CONDITION, ENTRY, EXEC, Definitions, Place, View
from unrace.isa.amd.translation.exec_masks import partly_masked
from unrace.isa.amd.translation.expressions import PAIR, WORD, Expressions, Listing

_MAX_DEPTH = {True: 24, False: 36}  # of Python's recursion; scalars go further, since constants matter
_BITS = {View.WORD: 32, View.LANE: 32, View.PAIR: 64, View.MASK: 1}
_APERTURES = {"src_shared_base": "cvta.shared.u64", "src_private_base": "cvta.local.u64"}
_NARROWING = ("s_and_saveexec_b64", "s_and_b64 exec, exec,", "s_andn2_b64 exec, exec,")
Lazy = Scalar | Callable[[], Scalar]


class Lanes(IntEnum):
    """In which lanes a result is wanted."""

    ACTIVE = auto()
    ALL = auto()
    SHADOW = auto()


Wanted = tuple[int, Place, Lanes]


class Renaming(Listing):
    """`rule` states an instruction's results."""

    def __init__(self, definitions: Definitions, rule: Callable[["Step"], None]) -> None:
        super().__init__(definitions)
        self.rule, self.masked = rule, partly_masked(definitions)
        self._steps: dict[int, Step] = {}
        self.copies: dict[int, list[ops.Op]] = defaultdict(list)
        self._results: dict[Wanted, Scalar] = {}
        self._merged: dict[tuple[frozenset[int], Place, Lanes], str] = {}
        self._owed: deque[tuple[str, Wanted, bool]] = deque()
        self._depth = 0

    def step(self, position: int) -> "Step":
        if position not in self._steps:
            self._steps[position] = Step(self, position)
        return self._steps[position]

    def read(self, step: "Step", place: Place, lanes: Lanes) -> Scalar:
        writers = self.definitions.reaching(place, step.position)
        if self.masked.isdisjoint(writers) or not place.is_vector:
            return self._value(step, writers, place, lanes if lanes is Lanes.SHADOW else Lanes.ACTIVE)
        if lanes is Lanes.ACTIVE and not self._ran_alike(writers, place, step.position):
            value = self._value(step, writers, place, Lanes.ALL)
            shadow, active = self._value(step, writers, place, Lanes.SHADOW), step.active
            return step.define(
                lambda to: ops.Unshadow(_BITS[place.view], (to,), (value,), shadow, active), value
            )
        return self._value(step, writers, place, lanes)

    def pay_debts(self) -> None:
        """Translates what has been given a name but no operations."""
        while self._owed:
            name, wanted, is_shared = self._owed.popleft()
            step = self.step(wanted[0])
            value = self._result(wanted) if is_shared else self.compute(*wanted)
            copy = step.made(ops.Move(_bits(*wanted[1:]), (name,), (value,)), (name,), (value,))
            (self.copies if is_shared else self.body)[step.position].append(copy)

    def let_go(self) -> None:
        """Steps and their renaming refer to each other, and the cycle collector is slow to free so many."""
        for step in self._steps.values():
            vars(step).clear()
        vars(self).clear()

    def _ran_alike(self, writers: frozenset[int], place: Place, position: int) -> bool:
        """They all ran under one `exec`, which had every lane that is on at `position`."""
        reaching, block_of = self.definitions.reaching, self.definitions.block_of
        first = min(writers)
        is_near = len(writers) == 1 and 0 <= first < position and block_of[first] == block_of[position]
        if is_near and not any(first <= each < position for each in reaching(ACTIVE, position)):
            return True
        if first == ENTRY:
            return False
        setter, *others = mask = reaching(ACTIVE, first)
        if others or setter == ENTRY or not writers.isdisjoint(reaching(place, setter)):
            return False
        return all(reaching(ACTIVE, each) == mask for each in writers) and self._only_narrowed(
            reaching(ACTIVE, position), setter
        )

    def _only_narrowed(self, setters: frozenset[int], start: int) -> bool:
        """Whether these, and all since `start`, only turn lanes off."""
        waiting, seen = set(setters), {start}
        while waiting := waiting - seen:
            seen.add(setter := waiting.pop())
            if setter == ENTRY or not self.program.instructions[setter].text.startswith(_NARROWING):
                return False
            waiting |= self.definitions.reaching(ACTIVE, setter)
        return True

    def _value(self, step: "Step", writers: frozenset[int], place: Place, lanes: Lanes) -> Scalar:
        if len(writers) == 1:
            return self._result((min(writers), place, lanes))
        if (key := (writers, place, lanes)) not in self._merged:
            self._merged[key] = step.fresh()
            self._owed += ((self._merged[key], (each, place, lanes), True) for each in sorted(writers))
        name = step.copy(self._merged[key], _bits(place, lanes))
        if place.view is View.WORD:
            self.made_by[name] = "merged", (step.position, place.register)
        return name

    def _result(self, wanted: Wanted) -> Scalar:
        position, place, lanes = wanted
        if lanes is Lanes.ALL and not (place.is_vector and position in self.masked):
            wanted = position, place, Lanes.ACTIVE
        if wanted not in self._results:
            is_ready = wanted[2] is Lanes.ACTIVE and self.step(position).has(place)
            if self._depth < _MAX_DEPTH[place.is_vector] or position == ENTRY or is_ready:
                self._depth += 1
                self._results[wanted] = self.compute(*wanted)
                self._depth -= 1
            else:
                self._results[wanted] = name = self.step(position).fresh()
                self._owed.appendleft((name, wanted, False))
        return self._results[wanted]

    def compute(self, position: int, place: Place, lanes: Lanes) -> Scalar:
        step = self.step(position)
        value = step.result(place)
        if lanes is Lanes.SHADOW and isinstance(value, str):
            value = step.define(partial(ops.Shadow, value=value), value)
        if lanes is Lanes.ACTIVE or position not in self.masked or step.ignores_exec:
            return value
        return step.select(step.active, value, self.read(step, place, lanes), _bits(place, lanes))


@cache
def _word_at(register: int) -> Place:
    return Place(View.WORD, register)


def _bits(place: Place, lanes: Lanes) -> int:
    return 64 if lanes is Lanes.SHADOW else _BITS[place.view]


class Step(Expressions):
    """One instruction: its rule reads operands here, and gives its results, at once or when asked."""

    def __init__(self, renaming: Renaming, position: int) -> None:
        super().__init__(renaming, position)
        self.renaming, self.ignores_exec = renaming, False
        text = renaming.program.instructions[position].text if position != ENTRY else ""
        self.name, self.terms, self.modifiers = self.statement = (
            parse(text) if text else Statement("", (), {})
        )
        self.otherwise: Scalar | None = None  # what a register holds for which no result is given
        self._given: dict[Place, Lazy] | None = None
        self._read: dict[tuple[Place, Lanes], Scalar] = {}

    @property
    def active(self) -> Scalar:
        return self.read(ACTIVE) if self.position in self.renaming.masked else 1

    def read(self, place: Place, lanes: Lanes = Lanes.ACTIVE) -> Scalar:
        if self.position == ENTRY:
            return self.result(place)
        if (value := self._read.get((place, lanes))) is None:
            value = self._read[place, lanes] = self.renaming.read(self, place, lanes)
        return value

    def word(self, term: Term, index: int = 0, lanes: Lanes = Lanes.ACTIVE) -> Scalar:
        if isinstance(term, Register):
            return self.read(_word_at(term.first + index), lanes)
        if isinstance(term, float):
            form = "<e" if self.name.endswith("16") and "bf16" not in self.name else "<f"
            return int.from_bytes(struct.pack(form, term), "little")
        return term & WORD if isinstance(term, int) else self.halves(self.pair(term))[0]

    def words(self, term: Term, lanes: Lanes = Lanes.ACTIVE) -> list[Scalar]:
        return [
            self.word(term, index, lanes) for index in range(term.size if isinstance(term, Register) else 1)
        ]

    def pair(self, term: Term) -> Scalar:
        if isinstance(term, Register):
            if term.first == EXEC:
                return self.ballot(self.active)
            return self.read(Place(View.PAIR, term.first))
        if isinstance(term, float):
            return int.from_bytes(struct.pack("<d", term), "little")
        if isinstance(term, int):  # A literal has 32 bits, which the operand's type places.
            if self.name.endswith("f64") and 64 < term <= WORD:
                return term << 32
            return self.widened(term, "s") if self.name.endswith("i64") and 0 < term <= WORD else term & PAIR
        return self.do(_APERTURES[term], 0) if term in _APERTURES else self.unknown()

    def mask(self, term: Term) -> Scalar:
        if not isinstance(term, Register):
            return self.own_bit(self.pair(term))
        return self.active if term.first == EXEC else self.read(Place(View.MASK, term.first))

    def give(self, target: Term, value: Lazy, view: View = View.WORD, index: int = 0) -> None:
        assert isinstance(target, Register)
        self.give_at(Place(view, target.first + index), value)

    def give_at(self, place: Place, value: Lazy) -> None:
        assert self._given is not None
        self._given[place] = value

    def has(self, place: Place) -> bool:
        """Whether this result is worked out already."""
        return isinstance((self._given or {}).get(place), int | str)

    def translate(self) -> dict[Place, Lazy]:
        if self._given is None:
            self._given = {}
            self.renaming.rule(self)
        return self._given

    def result(self, place: Place) -> Scalar:
        """What the place holds afterwards, in the active lanes."""
        given = self.translate()
        value = given[place] if place in given else self._converted(place, given)
        given[place] = value = value() if callable(value) else value
        return value

    def joined(self, low: Scalar, high: Scalar) -> Scalar:
        """Undoes the compiler's splitting of 64-bit values, so that an address keeps its form."""
        if isinstance(low, int) and isinstance(high, int):
            return low | high << 32
        if high == 0:
            return self.widened(low)
        match self.formula(low), self.formula(high):
            case ("low", (whole,)), ("high", (same,)) if whole == same:
                return whole
            case _, ("shr.s32", (value, 31)) if value == low:
                return self.widened(low, "s")
            case _, ("and.b32", (upper, int() as bits)):
                return self.do("and.b64", self.joined(low, upper), bits << 32 | WORD)
            case _, ("add.carry" | "sub.carry" as kind, (total, a, b, upper_a, upper_b)) if total == low:
                return self.do(f"{kind[:3]}.s64", self.joined(a, upper_a), self.joined(b, upper_b))
            case ("merged", (int() as at, int() as register)), ("merged", (int() as later, upper)):
                if upper == register + 1 and self._is_unchanged(register + 1, at, later):
                    return self.renaming.step(at).read(Place(View.PAIR, register))
        return self.define(lambda to: ops.Move(64, (to,), (low, high)), low, high)

    def _is_unchanged(self, register: int, earlier: int, later: int) -> bool:
        definitions, place = self.renaming.definitions, Place(View.WORD, register)
        if earlier > later or definitions.block_of[earlier] != definitions.block_of[later]:
            return False
        return definitions.reaching(place, earlier) == definitions.reaching(place, later)

    def _converted(self, place: Place, given: dict[Place, Lazy]) -> Scalar:
        """One view of a register from another."""
        view, register, lane = place
        if view is View.LANE:
            if self.otherwise and register:
                return self.otherwise
            return self.from_lane(
                self.renaming.compute(self.position, Place(View.WORD, register), Lanes.ALL), lane
            )
        if view is View.WORD:
            for first in (register, register - 1):
                if not first % 2 and (Place(View.PAIR, first) in given or Place(View.MASK, first) in given):
                    low, high = self.halves(self.result(Place(View.PAIR, first)))
                    given.setdefault(Place(View.WORD, first), low)
                    given.setdefault(Place(View.WORD, first + 1), high)
                    return (low, high)[register - first]
            return self.otherwise or self.unknown()
        if place == CONDITION:
            return self.nonzero(self.unknown())
        if view is View.MASK:
            if self.otherwise and not any(each.register // 2 == register // 2 for each in given):
                return (
                    0  # Compilers start a loop's mask from nothing, and set each lane's bit before its use.
                )
            return self.own_bit(self.result(Place(View.PAIR, register)))
        if Place(View.MASK, register) in given:
            return self.ballot(self.result(Place(View.MASK, register)))
        return self.joined(self._after(register), self._after(register + 1))

    def _after(self, register: int) -> Scalar:
        place = Place(View.WORD, register)
        is_written = self.position == ENTRY or self.renaming.definitions.writes[self.position] >> register & 1
        return self.result(place) if is_written else self.read(place)
