"""What a register holds: one integer, an integer for each thread and cluster, or something unknown.

Equal values are one object, so an instruction that meets the same operands again is a dictionary lookup.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unrace.checker.varying import (
    MASK64,
    MAX_ELEMENTS,
    ZERO,
    ZERO_ROW,
    Array,
    Part,
    Tiled,
    TooWide,
    Varying,
    distinct,
    signed,
)
from unrace.ir.ops import Op, Operation
from unrace.model.threads import WARP, Indices

_MAX_MEMO_ENTRIES = 1 << 14
_MAX_POOL_BYTES = 96 << 20
_MAX_SOURCES = 16
_MAX_FORMULA_DEPTH = 80
_SELECT = Operation("selp", ())


class Sameness(IntEnum):
    """Among which threads an unknown value is known to be the same."""

    NONE = 0
    WARP = 1
    CTA = 2


@dataclass(frozen=True, eq=False, slots=True)
class Source:
    """Where an unknown value comes from. Giving the `missing` argument, or tracking the values of the stores
    in `needs`, would make it known."""

    description: str
    instruction: Op | None = None
    missing: str = ""
    needs: frozenset[Op] = frozenset()

    def unknown(self, sameness: Sameness) -> "Unknown":
        return Unknown(frozenset([self]), sameness)


@dataclass(eq=False, repr=False, slots=True)  # Spelt out, its formula is exponentially long.
class Unknown:
    """An unknown predicate is still true where `at_least` is, and false where `at_most` is.

    Where a known status is packed beside unknown data, `bits` has the value with those all 0 and all 1.
    """

    sources: frozenset[Source]
    sameness: Sameness = Sameness.NONE
    at_least: "int | Varying" = 0
    at_most: "int | Varying" = 1
    opposite: "Unknown | None" = None
    formula: "Formula | None" = None
    bits: "tuple[Known, Known] | None" = None

    @property
    def missing(self) -> str:
        """What the launch must be given for this to be known, if that is enough."""
        if any(not source.needs and not source.missing for source in self.sources):
            return ""
        return min((source.missing for source in self.sources if source.missing), default="")


Known = int | Varying
Value = int | Varying | Unknown


class Formula(NamedTuple):
    """How an unknown value was computed, from which `bounds` can tell what it may be."""

    operation: Operation
    operands: tuple[Value, ...]
    depth: int
    span: Any = None  # of one that is not computed


def with_formula(value: Unknown, operation: Operation, operands: tuple[Value, ...]) -> Unknown:
    """`value` must be new. A long chain is cut, so that a loop does not keep all its past."""
    depth = 1
    for operand in operands:
        if type(operand) is Unknown and operand.formula and operand.formula.depth >= depth:
            depth = operand.formula.depth + 1
    value.formula = Formula(operation, operands, depth) if depth <= _MAX_FORMULA_DEPTH else None
    return value


UNDEFINED = Unknown(frozenset([Source("a register that nothing has written")]), Sameness.CTA)


class Memo(dict[Any, Any]):
    """`memo[a, b]` is `compute(a, b)`, computed once."""

    __slots__ = ("compute",)

    def __init__(self, compute: Callable[..., Any]) -> None:
        self.compute = compute

    def __missing__(self, key: Any) -> Any:
        value = self.compute(*key) if type(key) is tuple else self.compute(key)
        if len(self) > _MAX_MEMO_ENTRIES:
            self.clear()
        self[key] = value
        return value


class Action:
    """`action[a, b]` is `compute(a, b)`, every time."""

    __slots__ = ("compute",)

    def __init__(self, compute: Callable[..., Any]) -> None:
        self.compute = compute

    def __getitem__(self, key: Any) -> Any:
        return self.compute(*key) if type(key) is tuple else self.compute(key)


class Pool:
    """Makes values, and holds the memos that refer to them. It forgets everything when it grows too large."""

    def __init__(self) -> None:
        self._values: dict[tuple[Any, ...], Known] = {}
        self._parts: dict[tuple[bytes, tuple[int, ...]], Part] = {}
        self._memos: dict[Any, Memo] = {}
        self._bytes = 0
        self.follows_bits = False  # only flags need it, and it triples the work on unknown values
        self.elements = 0  # how many numbers have been computed, as a measure of work
        self.before_costly_work: Callable[[], None] = lambda: None
        self.with_sameness = self.memo("sameness", lambda: _with_sameness)
        self._lifted = self.memo("lift", lambda: self._lift)
        self._part_sums = self.memo("part sum", lambda: lambda a, b: self._part(a.array + b.array))
        self._part_multiples = self.memo("part multiple", lambda: lambda a, by: self._part(a.array * by))

    def of(self, array: NDArray[Any]) -> Known:
        if array.dtype != np.uint64:
            array = array.astype(np.uint64)
        if array.shape[0] > 1 and array.shape[1] > 1:
            return self._from_table(array[:, 0], np.arange(len(array)), array, 64)
        data = array.tobytes()
        self.elements += array.size
        value = self._values.get((data, array.shape[0]))
        if value is None:
            if data == data[:8] * array.size:
                return int(array[0, 0])
            self._grow(len(data))
            stored = np.frombuffer(data, np.uint64).reshape(array.shape)
            value = self._values[data, array.shape[0]] = Varying(stored)
        return value

    def apply(self, function: Callable[..., Any], *operands: Value) -> Value:
        """`function` must work on integers and on arrays alike."""
        for operand in operands:
            if type(operand) is not int:
                break
        else:
            result = function(*operands)  # An array over the lanes, where a CTA has just one.
            return int(result.item() if type(result) is np.ndarray else result)
        known = [operand for operand in operands if not isinstance(operand, Unknown)]
        if len(known) < len(operands):
            return unknown_from(operands)
        if is_mixed(known):
            lifted = [
                self.lift(operand) for operand in known if isinstance(operand, Varying) and operand.by_cluster
            ]
            keys = [part.array for each in lifted for part in (each.base, each.kinds)]
            which, table = self._examples(function, known, keys)
            return self._from_table(table[which, 0], which, table, 64)
        arguments = [operand.array if isinstance(operand, Varying) else operand for operand in known]
        result = function(*arguments)
        return self.of(result) if isinstance(result, np.ndarray) else int(result)

    def select_bits(self, function: Callable[..., Any], *operands: Value) -> Value:
        """As `apply`, for a function that only moves, masks and joins bits."""
        return self.with_bits(self.apply(function, *operands), partial(self.apply, function), *operands)

    def with_bits(self, result: Value, compute: Callable[..., Value], *operands: Value) -> Value:
        """`result` is new, and is what `compute` gives. It may turn out to be known."""
        if not self.follows_bits or not isinstance(result, Unknown):
            return result
        bounds = [
            each.bits or (0, MASK64) if isinstance(each, Unknown) else (each, each) for each in operands
        ]
        low, high = (compute(*side) for side in zip(*bounds, strict=True))
        if low == high:
            return low
        assert not isinstance(low, Unknown) and not isinstance(high, Unknown)
        result.bits = low, high
        return result

    def memo(self, name: Any, make: Callable[[], Callable[..., Any]]) -> Memo:
        """The memo of this name, shared by every instruction that computes the same."""
        if name not in self._memos:
            self._memos[name] = Memo(make())
        return self._memos[name]

    def choose(self, condition: Value, chosen: Value, other: Value) -> Value:
        if type(condition) is int:
            return chosen if condition else other
        if chosen is other or other is UNDEFINED:
            return chosen
        if chosen is UNDEFINED:
            return other
        if isinstance(condition, Unknown) or isinstance(chosen, Unknown) or isinstance(other, Unknown):
            found = with_formula(
                unknown_from((condition, chosen, other)), _SELECT, (chosen, other, condition)
            )
            if not self.follows_bits or isinstance(condition, Unknown):
                return found
            return self.with_bits(found, partial(self.choose, condition), chosen, other)
        return self._choose_known(condition, chosen, other)

    def lift(self, value: Known, bits: int | None = None) -> Tiled:
        """Any value in parts, modulo 2**`bits`."""
        if type(value) is Tiled and bits in (None, value.bits):
            return value
        if isinstance(value, int):
            sign = 1 << (bits or 64) - 1
            return Tiled((value & 2 * sign - 1 ^ sign) - sign, ZERO, ZERO, ZERO_ROW, bits or 64)
        lifted: Tiled = self._lifted[value, bits or 64]
        return lifted

    def unwrapped(self, value: Tiled, is_signed: bool, bits: int) -> Tiled | None:
        """The same numbers, `bits` wide. None unless the parts add up to them with no wrapping."""
        size = 1 << value.bits
        least = -size // 2 * is_signed
        shift = (value.low - least) // size * size
        if value.high - shift >= least + size:
            return None
        return Tiled(value.offset - shift, value.base, value.kinds, value.rows, bits)

    def scaled(self, value: Tiled, factor: int) -> Tiled:
        factor = (factor + (1 << 63) & MASK64) - (1 << 63)
        base, rows = (self._part_multiples[part, factor] for part in (value.base, value.rows))
        return Tiled(
            value.offset * factor, base, value.kinds if rows is not ZERO_ROW else ZERO, rows, value.bits
        )

    def sum(self, a: Tiled, b: Tiled) -> Known:
        base = a.base if b.base is ZERO else b.base if a.base is ZERO else self._part_sums[a.base, b.base]
        if a.kinds is not b.kinds and ZERO not in (a.kinds, b.kinds):
            return self.by_key(lambda x, y: x + y, (a, b), (a.kinds.array, b.kinds.array), a.bits)
        rows = (
            a.rows
            if b.rows is ZERO_ROW
            else b.rows
            if a.rows is ZERO_ROW
            else self._part_sums[a.rows, b.rows]
        )
        kinds = ZERO if rows is ZERO_ROW else b.kinds if a.kinds is ZERO else a.kinds
        return self.settled(Tiled(a.offset + b.offset, base, kinds, rows, a.bits))

    def settled(self, value: Tiled) -> Known:
        """The one object for this value, in its simplest form."""
        if not (value.by_cluster and value.by_thread):
            return self.of(value.at(np.zeros(1, np.int64)) if value.by_cluster else value.array)
        sign = 1 << value.bits - 1
        key = (value.offset & 2 * sign - 1 ^ sign) - sign, value.base, value.kinds, value.rows, value.bits
        if key not in self._values:
            self._grow(0)
            self._values[key] = Tiled(*key)
        return self._values[key]

    def by_key(
        self, function: Callable[..., Any], operands: Sequence[Known], keys: Sequence[Indices], bits: int
    ) -> Known:
        """In clusters with equal keys, the results must differ by one constant, modulo 2**`bits`."""
        which, table = self._examples(function, operands, keys)
        columns = (each.at(np.zeros(1, np.int64)) if isinstance(each, Varying) else each for each in operands)
        return self._from_table(np.asarray(function(*columns), np.uint64).reshape(-1), which, table, bits)

    def _examples(
        self, function: Callable[..., Any], operands: Sequence[Known], keys: Sequence[Indices]
    ) -> tuple[Indices, Array]:
        """The results in one cluster for each key, and which of those each cluster has."""
        self.before_costly_work()
        rows, which = distinct(*keys)
        threads = max(each.of_clusters(slice(1)).shape[1] for each in operands if isinstance(each, Varying))
        if len(rows) * threads > MAX_ELEMENTS:
            raise TooWide
        table = function(
            *(each.of_clusters(rows) if isinstance(each, Varying) else each for each in operands)
        )
        return which, np.broadcast_to(np.asarray(table, np.uint64), (len(rows), threads))

    def _choose_known(self, condition: Known, chosen: Known, other: Known) -> Value:
        if not is_mixed((condition, chosen, other)):
            return self.apply(where, condition, chosen, other)
        bits = min([64, *(each.bits for each in (chosen, other) if type(each) is Tiled)])
        flags, a, b = self.lift(condition), self.lift(chosen, bits), self.lift(other, bits)
        is_divided = (flags.rows.array != flags.rows.array[:, :1]).any(axis=1)[flags.kinds.array]
        gap = np.where(is_divided, a.base.array - b.base.array, 0)
        keys = flags.base.array, flags.kinds.array, a.kinds.array, b.kinds.array, gap
        return self.by_key(where, (condition, chosen, other), keys, bits)

    def _from_table(self, firsts: Array, which: Indices, table: Array, bits: int) -> Known:
        """Each cluster has the row of `table` that `which` names, moved to begin with its `firsts`."""
        steps = signed(table - table[:, :1], bits)
        self.elements += steps.size
        numbers: dict[bytes, int] = {}
        numbers[steps[which[0]].tobytes()] = 0
        kinds = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in steps])
        rows = np.frombuffer(b"".join(numbers), np.int64).reshape(len(numbers), -1)
        base = signed(firsts, bits)
        parts = self._part(base - base[0]), self._part(kinds[which]), self._part(rows)
        return self.settled(Tiled(int(base[0]), *parts, bits))

    def _lift(self, value: Varying, bits: int) -> Tiled:
        if type(value) is Tiled:
            if bits <= value.bits:
                return Tiled(value.offset, value.base, value.kinds, value.rows, bits)
            widened = self.unwrapped(value, False, bits)
            return widened or self.lift(self.apply(lambda same: same, value), bits)  # type: ignore[arg-type]
        numbers = signed(value.array, bits)
        first = int(numbers[0, 0])
        if value.by_cluster:
            return Tiled(first, self._part(numbers[:, 0] - first), ZERO, ZERO_ROW, bits)
        return Tiled(first, ZERO, ZERO, self._part(numbers - first), bits)

    def _part(self, array: Indices) -> Part:
        self.elements += array.size
        key = array.tobytes(), array.shape
        if key not in self._parts:
            if not array.any():
                return ZERO if array.ndim == 1 else ZERO_ROW
            self._grow(len(key[0]))
            self._parts[key] = Part(np.frombuffer(key[0], np.int64).reshape(array.shape))
        return self._parts[key]

    def _grow(self, size_bytes: int) -> None:
        self._bytes += size_bytes + 400
        if self._bytes > _MAX_POOL_BYTES:
            self._bytes = 0
            self._parts.clear()
            for table in (self._values, *self._memos.values()):
                table.clear()


def is_mixed(operands: Iterable[Value]) -> bool:
    """Whether, taken together, they vary both by cluster and by thread."""
    by_cluster = by_thread = False
    for operand in operands:
        if isinstance(operand, Varying):
            by_cluster |= operand.by_cluster
            by_thread |= operand.by_thread
    return by_cluster and by_thread


def where(condition: Any, chosen: Any, other: Any) -> Any:
    if not isinstance(condition, np.ndarray):
        return chosen if condition else other
    return np.where(condition, np.asarray(chosen, np.uint64), np.asarray(other, np.uint64))


def sameness_of(value: Value) -> Sameness:
    if isinstance(value, Unknown):
        return value.sameness
    if isinstance(value, int) or not value.by_thread:
        return Sameness.CTA
    array = value.rows.array if type(value) is Tiled else value.array
    is_by_warp = (
        array.shape[1] % WARP == 0 and (array.reshape(-1, WARP) == array[:, ::WARP].reshape(-1, 1)).all()
    )
    return Sameness.WARP if is_by_warp else Sameness.NONE


def unknown_from(operands: Iterable[Value]) -> Unknown:
    sources: frozenset[Source] = frozenset()
    sameness = Sameness.CTA
    for operand in operands:
        if isinstance(operand, Unknown) and len(sources) < _MAX_SOURCES:
            sources = sources | operand.sources if sources else operand.sources
        sameness = sameness and min(sameness, sameness_of(operand))
    return Unknown(sources, sameness)


def _with_sameness(value: Unknown, sameness: Sameness) -> Unknown:
    return value if value.sameness >= sameness else Unknown(value.sources, sameness)
