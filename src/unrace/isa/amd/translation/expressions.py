"""Writes operations for one instruction. Each name is written once, so what is known of it stays true."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import count

from unrace.ir import ops
from unrace.ir.operands import Location, Scalar
from unrace.isa.amd.translation.definitions import ENTRY, Definitions

WORD, PAIR = (1 << 32) - 1, (1 << 64) - 1
_TYPES = {"pred", "bf16", *(kind + bits for kind in "bsuf" for bits in ("8", "16", "32", "64"))}


class Listing:
    """The operations so far, by the position of their instruction. `made_by` has each name's formula."""

    def __init__(self, definitions: Definitions) -> None:
        self.definitions, self.program = definitions, definitions.program
        self.body: dict[int, list[ops.Op]] = defaultdict(list)
        self.made_by: dict[Scalar, tuple[str, tuple[Scalar, ...]]] = {}
        self.computed: dict[tuple[object, ...], tuple[int, str]] = {}
        self.numbers = count()
        self.origin: Callable[[int], tuple[str, Location, int]] = cache(self._origin)

    def _origin(self, position: int) -> tuple[str, Location, int]:
        program, at = self.program, max(position, 0)
        return program.instructions[at].opcode, program.location(at), program.places[at]


class Expressions:
    """Integer methods work on 32 bits, as the hardware's instructions do, and fold constants."""

    def __init__(self, listing: Listing, position: int) -> None:
        self.listing, self.position = listing, position

    def fresh(self) -> str:
        return f"t{next(self.listing.numbers)}"

    def made(
        self, op: ops.Op, results: tuple[str, ...] = (), inputs: ops.Operands = (), guard: Scalar = 1
    ) -> ops.Op:
        op.opcode, op.location, op.ptx_line = self.listing.origin(self.position)
        op.guard, op.negated, op.span = guard if isinstance(guard, str) else None, False, (0, 0)
        op.results, op.inputs = results, inputs
        return op

    def emit(
        self, op: ops.Op, results: tuple[str, ...] = (), inputs: ops.Operands = (), guard: Scalar = 1
    ) -> None:
        if guard != 0:
            self.listing.body[self.position].append(self.made(op, results, inputs, guard))

    def define(self, make: Callable[[str], ops.Op], *inputs: Scalar) -> str:
        self.emit(make(name := self.fresh()), (name,), inputs)
        return name

    def do(self, formula: str, *arguments: Scalar) -> str:
        """`formula` is spelt as in PTX, such as `mul.hi.u32`."""
        listing, position = self.listing, self.position
        key = (formula, arguments, position != ENTRY and listing.definitions.block_of[position] + 1)
        if (known := listing.computed.get(key)) and known[0] <= position:
            return known[1]
        operation = _operation(formula, len(arguments))
        name = self.define(lambda to: ops.Compute(operation, (to,), arguments), *arguments)
        listing.computed[key], listing.made_by[name] = (position, name), (formula, arguments)
        return name

    def function(self, name: str, *arguments: Scalar) -> str:
        """One whose value is not worked out. Equal arguments give equal results."""
        return self.do(f"<{name.replace('.', ' ')}>.approx.f32", *arguments or (0,))

    def copy(self, value: Scalar, bits: int = 32) -> str:
        return self.define(lambda to: ops.Move(bits, (to,), (value,)), value)

    def unknown(self) -> str:
        return self.define(lambda _: ops.Opaque())

    def formula(self, value: Scalar) -> tuple[str, tuple[Scalar, ...]]:
        return self.listing.made_by.get(value, ("", ()))

    def add(self, a: Scalar, b: Scalar) -> Scalar:
        if isinstance(a, int) and isinstance(b, int):
            return a + b & WORD
        return a if b == 0 else b if a == 0 else self.do("add.s32", a, b)

    def sub(self, a: Scalar, b: Scalar) -> Scalar:
        return self.add(a, -b & WORD) if isinstance(b, int) else self.do("sub.s32", a, b)

    def mul(self, a: Scalar, b: Scalar) -> Scalar:
        return a * b & WORD if isinstance(a, int) and isinstance(b, int) else self.do("mul.lo.s32", a, b)

    def and_(self, a: Scalar, b: Scalar) -> Scalar:
        if isinstance(a, int):
            return a & b if isinstance(b, int) else self.and_(b, a)
        formula, arguments = self.formula(a)
        if formula == "and.b32" and isinstance(arguments[1], int) and isinstance(b, int):
            a, b = arguments[0], arguments[1] & b
        return 0 if b == 0 else self.do("and.b32", a, b)

    def or_(self, a: Scalar, b: Scalar) -> Scalar:
        if isinstance(a, int) and isinstance(b, int):
            return a | b
        return a if b == 0 else b if a == 0 else self.do("or.b32", a, b)

    def xor(self, a: Scalar, b: Scalar) -> Scalar:
        return a ^ b if isinstance(a, int) and isinstance(b, int) else self.do("xor.b32", a, b)

    def not_(self, a: Scalar) -> Scalar:
        return self.xor(a, WORD)

    def shl(self, a: Scalar, by: Scalar) -> Scalar:
        by = self.and_(by, 31)
        if isinstance(a, int) and isinstance(by, int):
            return a << by & WORD
        return a if by == 0 else self.do("shl.b32", a, by)

    def shr(self, a: Scalar, by: Scalar, kind: str = "u") -> Scalar:
        by = self.and_(by, 31)
        if isinstance(a, int) and isinstance(by, int):
            return (a - (a >> 31 << 32) * (kind == "s")) >> by & WORD
        return a if by == 0 else self.do(f"shr.{kind}32", a, by)

    def field(self, a: Scalar, start: Scalar, bits: Scalar, kind: str = "u") -> Scalar:
        if kind == "u" and isinstance(bits, int):
            return self.and_(self.shr(a, start), (1 << bits) - 1 & WORD)
        return self.do(f"bfe.{kind}32", a, self.and_(start, 31), bits)

    def insert(self, piece: Scalar, into: Scalar, start: int, bits: int) -> Scalar:
        mask = (1 << bits) - 1 << start
        return self.or_(self.and_(into, WORD ^ mask), self.and_(self.shl(piece, start), mask))

    def select(self, condition: Scalar, chosen: Scalar, other: Scalar, bits: int = 32) -> Scalar:
        if isinstance(condition, int) or chosen == other:
            return chosen if condition else other
        if bits == 1:
            return self.either(self.both(condition, chosen), self.both(self.opposite(condition), other))
        return self.do(f"selp.b{bits}", chosen, other, condition)

    def both(self, a: Scalar, b: Scalar) -> Scalar:
        return 0 if 0 in (a, b) else b if a in (1, b) else a if b == 1 else self.do("and.pred", a, b)

    def either(self, a: Scalar, b: Scalar) -> Scalar:
        return 1 if 1 in (a, b) else b if a in (0, b) else a if b == 0 else self.do("or.pred", a, b)

    def opposite(self, a: Scalar) -> Scalar:
        return 1 - a if isinstance(a, int) else self.do("not.pred", a)

    def differ(self, a: Scalar, b: Scalar) -> Scalar:
        if isinstance(a, int):
            return self.opposite(b) if a else b
        return self.differ(b, a) if isinstance(b, int) else self.do("xor.pred", a, b)

    def nonzero(self, a: Scalar, bits: int = 32) -> Scalar:
        return int(a != 0) if isinstance(a, int) else self.do(f"setp.ne.u{bits}", a, 0)

    def add_wide(self, a: Scalar, b: Scalar) -> Scalar:
        if isinstance(a, int) and isinstance(b, int):
            return a + b & PAIR
        return a if b == 0 else b if a == 0 else self.do("add.s64", a, b)

    def widened(self, a: Scalar, kind: str = "u") -> Scalar:
        """As a product, since a conversion could be taken for a pointer's."""
        if isinstance(a, int):
            return a - (a >> 31 << 32) * (kind == "s") & PAIR
        return self.do(f"mul.wide.{kind}32", a, 1)

    def halves(self, pair: Scalar) -> tuple[Scalar, Scalar]:
        if isinstance(pair, int):
            return pair & WORD, pair >> 32
        low, high = self.fresh(), self.fresh()
        self.emit(ops.Move(64, (low, high), (pair,)), (low, high), (pair,))
        self.listing.made_by |= {low: ("low", (pair,)), high: ("high", (pair,))}
        return low, high

    def lane(self) -> Scalar:
        return self.at_entry().and_(self.thread(), ops.WAVE - 1)

    def thread(self) -> Scalar:
        """Its number in the workgroup."""
        start = self.at_entry()
        return start.add("%tid.x", start.mul("%ntid.x", start.add("%tid.y", start.mul("%ntid.y", "%tid.z"))))

    def at_entry(self) -> "Expressions":
        """For what depends only on the thread."""
        return Expressions(self.listing, ENTRY)

    def own_bit(self, mask: Scalar) -> Scalar:
        if mask in (0, PAIR):
            return int(mask != 0)
        formula, arguments = self.formula(mask)
        if formula == "ballot":
            return arguments[0]
        where = self.at_entry() if isinstance(mask, int) else self
        return where.nonzero(where.do("and.b64", where.do("shr.u64", mask, self.lane()), 1), 64)

    def ballot(self, predicate: Scalar) -> Scalar:
        if predicate == 0:
            return 0
        name = self.define(lambda to: ops.Ballot(to, predicate), predicate)
        self.listing.made_by[name] = "ballot", (predicate,)
        return name

    def any_lane(self, predicate: Scalar) -> Scalar:
        return predicate if isinstance(predicate, int) else self.nonzero(self.ballot(predicate), 64)

    def from_lane(self, value: Scalar, lane: Scalar) -> Scalar:
        if isinstance(value, int):
            return value
        name = self.define(lambda to: ops.LaneRead(to, value, lane), value, lane)
        self.listing.made_by[name] = "moved", (value,)
        return name


@cache
def _operation(formula: str, arity: int) -> ops.Operation:
    name, *parts = formula.split(".")
    space = next(
        (ops.StateSpace(part) for part in parts if part in ("shared", "local")), ops.StateSpace.GENERIC
    )
    modifiers = tuple(part for part in parts if part not in _TYPES and part != space)
    return ops.Operation(name, tuple(part for part in parts if part in _TYPES), modifiers, space, arity)
