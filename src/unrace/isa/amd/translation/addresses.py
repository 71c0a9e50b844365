"""Where each kind of memory instruction points (CDNA3 and CDNA4 guides, 8.2, 9.1.5, 10.3 and 11.3)."""

from collections.abc import Iterator
from typing import NamedTuple

from unrace.ir import ops
from unrace.ir.operands import Address, Scalar
from unrace.ir.ops import StateSpace
from unrace.isa.amd.statements import Register, Term
from unrace.isa.amd.translation.definitions import M0, Place, View
from unrace.isa.amd.translation.expressions import PAIR, WORD
from unrace.isa.amd.translation.registers import Step
from unrace.model.targets import SHARED_START

_BASE_BITS = (1 << 48) - 1
_NO_REAL_LIMIT = (
    1 << 30
)  # a constant size this large only serves to turn lanes off, so no access straddles it
_SWIZZLES, _ADDS_LANE = 1 << 31, 1 << 23  # in a descriptor's second and fourth words


class Unsupported(Exception):
    """There is no rule for this form of the instruction."""


class Target(NamedTuple):
    """In a buffer, an access is dropped unless its `position` is below `limit`; `in_range` is the outcome."""

    space: StateSpace
    base: Scalar
    offset: int
    guard: Scalar
    position: Scalar = 0
    limit: Scalar | None = None
    in_range: Scalar = 1

    def address(self, step: Step) -> Address:
        return Address(self.base if isinstance(self.base, str) else step.copy(self.base, 64), self.offset)

    def checked(self, step: Step, skipped: int = 0) -> "Target":
        """The part that starts `skipped` bytes in, with its range checked."""
        if self.limit is None:
            return self
        in_range = step.both(
            self.in_range, step.do("setp.lt.u32", step.add(self.position, skipped), self.limit)
        )
        guard = step.both(self.guard, in_range)
        return self._replace(offset=self.offset + skipped, guard=guard, limit=None, in_range=in_range)

    def pieces(self, step: Step, size: int, count: int) -> Iterator[tuple["Target", int]]:
        """Each with its number of elements. The range is checked a word at a time."""
        if self.space is StateSpace.LOCAL:  # where only a word has to be aligned
            yield from ((self._replace(offset=self.offset + size * index), 1) for index in range(count))
        elif self.limit is None or (isinstance(self.limit, int) and self.limit >= _NO_REAL_LIMIT):
            yield self.checked(step), count
        else:
            yield from ((self.checked(step, size * index), 1) for index in range(count))


def in_lds(step: Step, base: Scalar, offset: int) -> Target:
    if "gds" in step.modifiers:
        raise Unsupported
    return Target(StateSpace.SHARED, base, SHARED_START + offset, step.active)


def by_lane(step: Step, stride: int, bits_of_m0: int) -> Scalar:
    return step.add(
        step.and_(step.read(Place(View.WORD, M0)), bits_of_m0), step.at_entry().mul(step.lane(), stride)
    )


def in_global(step: Step, terms: list[Term]) -> Target:
    vector, *rest = terms
    if rest and isinstance(rest[0], Register):
        base = step.add_wide(step.pair(rest[0]), step.widened(step.word(vector)))
    else:
        base = step.pair(vector)
    return Target(StateSpace.GLOBAL, base, step.statement.number("offset"), step.active)


def generic(step: Step, term: Term) -> Target:
    """A flat address in LDS counts from zero, and the model's shared memory does not."""
    base = step.pair(term)
    start = step.select(step.do("isspacep.shared", base), SHARED_START, 0, 64)
    return Target(
        StateSpace.GENERIC, step.add_wide(base, start), step.statement.number("offset"), step.active
    )


def in_scratch(step: Step, terms: list[Term]) -> Target:
    vector, scalar = (0 if each == "off" else step.word(each) for each in terms)
    return Target(StateSpace.LOCAL, step.add(vector, scalar), step.statement.number("offset"), step.active)


def scalar(step: Step, terms: list[Term]) -> Target:
    base, offset = step.pair(terms[0]), step.statement.number("offset")
    for term in terms[1:]:
        if isinstance(term, int):
            offset += term
        else:
            base = step.add_wide(base, step.widened(step.word(term)))
    return Target(StateSpace.GLOBAL, base, offset, 1)


def in_scalar_buffer(step: Step, terms: list[Term]) -> Target:
    position = step.add(step.word(terms[1]), step.statement.number("offset"))
    base = step.add_wide(_buffer_base(step, terms[0]), step.widened(position))
    return Target(StateSpace.GLOBAL, base, 0, 1, position, step.word(terms[0], 2))


def in_buffer(step: Step, terms: list[Term]) -> Target:
    """The scalar offset takes no part in the range check (9.1.5.1)."""
    vector, descriptor, extra = terms
    is_indexed, limit = "idxen" in step.modifiers, step.word(descriptor, 2)
    flags = step.or_(
        step.and_(step.word(descriptor, 1), _SWIZZLES), step.and_(step.word(descriptor, 3), _ADDS_LANE)
    )
    step.emit(ops.Unknown("there is no rule for a swizzled or private buffer"), guard=step.nonzero(flags))
    position = step.word(vector, is_indexed) if "offen" in step.modifiers else 0
    position, is_on = _unmasked(step, position, limit) if not is_indexed else (position, 1)
    position = step.add(position, step.statement.number("offset") & WORD)
    base = step.add_wide(_buffer_base(step, descriptor), step.widened(step.word(extra)))
    target = Target(
        StateSpace.GLOBAL, step.add_wide(base, step.widened(position)), 0, step.active, position, limit, is_on
    )
    if not is_indexed:
        return target
    record = step.do("mul.wide.u32", index := step.word(vector), step.field(step.word(descriptor, 1), 16, 14))
    return target._replace(base=step.add_wide(target.base, record), position=index).checked(step)


def _unmasked(step: Step, position: Scalar, limit: Scalar) -> tuple[Scalar, Scalar]:
    """Compilers turn a lane off with an offset out of range. As a guard, that keeps the address's form."""
    match step.formula(position), limit:
        case ("selp.b32", (offset, int() as beyond, is_on)), int() as size if size <= beyond <= 1 << 31:
            return offset, is_on
        case ("selp.b32", (int() as beyond, offset, is_off)), int() as size if size <= beyond <= 1 << 31:
            return offset, step.opposite(is_off)
    return position, 1


def _buffer_base(step: Step, descriptor: Term) -> Scalar:
    pair = step.pair(descriptor)
    formula, terms = step.formula(pair)
    is_masked = formula == "and.b64" and isinstance(terms[1], int) and not terms[1] & PAIR & ~_BASE_BITS
    return pair if is_masked else step.do("and.b64", pair, _BASE_BITS)
