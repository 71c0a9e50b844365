"""Integer operations on values that vary by cluster and by thread, at a cost that follows the clusters.

Sums and constant multiples act on each part. For most other operations there is a key such that clusters with
equal keys get results that differ by one constant, so only one cluster for each key is computed in full.
A shortcut that does not apply gives None, and then every distinct cluster is computed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from unrace.checker.values import Known, Pool, Unknown, Value, is_mixed
from unrace.checker.varying import ZERO, Tiled
from unrace.ir.integers import INTEGER_BITS, Function
from unrace.ir.ops import Operation

Shortcut = Callable[..., Known | None]


def applied(pool: Pool, operation: Operation, function: Function) -> Callable[..., Value]:
    """`function`, which computes `operation`, as a function of values."""
    shortcut = _Shortcuts(pool, operation, function).choose()
    if shortcut is None:
        return partial(pool.apply, function)

    def compute(*operands: Value) -> Value:
        if is_mixed(operands) and not any(type(operand) is Unknown for operand in operands):
            result = shortcut(*operands)
            if result is not None:
                return result
        return pool.apply(function, *operands)

    return compute


def joining_words(pool: Pool, join: Callable[..., Value]) -> Callable[..., Value]:
    """`join`, which makes 64 bits of two halves. AMD code holds every pointer so."""

    def compute(low: Value, high: Value) -> Value:
        if not isinstance(low, Unknown) and not isinstance(high, Unknown) and is_mixed((low, high)):
            upper = pool.lift(high, 32)
            if lower := pool.unwrapped(pool.lift(low, 32), False, 64):
                return pool.sum(
                    lower, pool.scaled(Tiled(upper.offset, upper.base, upper.kinds, upper.rows, 64), 1 << 32)
                )
        return join(low, high)

    return compute


def splitting_words(pool: Pool, field: Callable[..., Value]) -> Callable[..., Value]:
    """`field`, which takes the 32 bits at `start` from 64."""
    shift = applied(pool, Operation("shr", ("u64",)), lambda bits, by: bits >> by)

    def compute(value: Value, start: int, width: int) -> Value:
        if type(value) is not Tiled or value.bits < 64:
            return field(value, start, width)
        if start:
            return shift(value, start)
        return pool.by_key(lambda bits: bits & 0xFFFFFFFF, (value,), (value.kinds.array,), 32)

    return compute


class _Shortcuts:
    def __init__(self, pool: Pool, operation: Operation, function: Function) -> None:
        self.pool, self.operation, self.function = pool, operation, function
        source = operation.types[-1] if operation.types else ""
        self.bits, self.is_signed = INTEGER_BITS.get(source, 0), source.startswith("s")

    def choose(self) -> Shortcut | None:
        name, modifiers = self.operation.name, set(self.operation.modifiers)
        if self.bits < 16:
            return None
        if name == "cvta":
            return (lambda address: address) if self.operation.space in ("global", "const") else None
        if name == "setp":
            return self.compare
        if name in ("mul", "mad") and modifiers in ({"lo"}, {"wide"}):
            return self.multiply
        table: dict[str, Shortcut] = {
            "add": lambda a, b: self.pool.sum(self.lift(a), self.lift(b)),
            "sub": lambda a, b: self.pool.sum(self.lift(a), self.pool.scaled(self.lift(b), -1)),
            "neg": lambda a: self.multiply(a, -1),
            "shl": lambda a, by: self.multiply(a, 1 << by) if type(by) is int and by < self.bits else None,
            "shr": lambda a, by: self.divide(a, 1 << by, by) if type(by) is int and by < self.bits else None,
            "cvt": self.convert,
            **dict.fromkeys(("div", "rem"), lambda a, b: self.divide(a, b, b) if type(b) is int else None),
            **dict.fromkeys(("and", "or", "xor"), self.combine_bits),
            **dict.fromkeys(("min", "max"), self.compare),
        }
        return None if modifiers else table.get(name)

    def lift(self, value: Known) -> Tiled:
        return self.pool.lift(value, self.bits)

    def exact(self, value: Known, bits: int) -> Tiled | None:
        """The operand as `bits` wide, if its parts add up to its true number with no wrapping."""
        return self.pool.unwrapped(self.lift(value), self.is_signed, bits)

    def multiply(self, a: Known, b: Known, addend: Known = 0) -> Known | None:
        pool, is_wide = self.pool, "wide" in self.operation.modifiers
        bits = self.bits * (1 + is_wide)
        if not is_mixed((a, b)):
            product = pool.apply(self.function, a, b, *[0] * (self.operation.name == "mad"))
            assert not isinstance(product, Unknown)
            return pool.sum(pool.lift(product, bits), pool.lift(addend, bits))
        a, b = (b, a) if type(a) is int else (a, b)
        if type(b) is not int:
            return None
        term, factor = (self.exact(each, bits) if is_wide else self.lift(each) for each in (a, b))
        if term is None or factor is None:
            return None
        return pool.sum(pool.scaled(term, factor.offset), pool.lift(addend, bits))

    def convert(self, value: Known) -> Known | None:
        bits = INTEGER_BITS.get(self.operation.types[0], 0)
        if bits < 32:
            return None
        result = self.exact(value, bits) if bits > self.bits else self.pool.lift(value, bits)
        return result and self.pool.settled(result)

    def compare(self, a: Known, b: Known) -> Known | None:
        """Only the clusters in which the two operands' ranges meet can differ from thread to thread."""
        first, second = self.exact(a, 64), self.exact(b, 64)
        if first is None or second is None or max(first.high, second.high, -first.low, -second.low) >> 61:
            return None
        is_predicate = self.operation.name == "setp"
        if first.high < second.low or first.low > second.high:
            if is_predicate:
                return int(self.function(first.low & (1 << 64) - 1, second.low & (1 << 64) - 1))
            return a if (first.high < second.low) == (self.operation.name == "min") else b
        gap = first.base.array - second.base.array + (first.offset - second.offset)
        key = np.clip(gap, second.rows.low - first.rows.high - 1, second.rows.high - first.rows.low + 1)
        return self._by_key(
            (a, b), (key, first.kinds.array, second.kinds.array), 64 if is_predicate else self.bits
        )

    def divide(self, a: Known, divisor: int, written: int) -> Known | None:
        """Clusters whose numbers cross no multiple of the divisor are all alike."""
        value = self.exact(a, 64)
        if value is None or value.low < 0 or value.high >> 62 or not 0 < divisor < 1 << self.bits - 2:
            return None
        least = (value.base.array + (value.offset + value.rows.low)) % divisor
        key = np.where(least + (value.rows.high - value.rows.low) < divisor, -1, least)
        return self._by_key((a, written), (key, value.kinds.array), self.bits)

    def combine_bits(self, a: Known, b: Known) -> Known | None:
        """Above its low bits a narrow operand is all zeros or ones, so only those bits of the base count."""
        wide, narrow = sorted((self.lift(a), self.lift(b)), key=lambda each: -max(each.high, -each.low))
        if narrow.low < 0 <= narrow.high:
            return None
        period = 1 << max(narrow.high, ~narrow.low).bit_length()
        if period >> self.bits - 2:
            return None
        keeps_base = self.operation.name == ("and" if narrow.low < 0 else "or")
        keeps_base |= self.operation.name == "xor" and narrow.low >= 0
        if keeps_base and wide.kinds is ZERO and not narrow.by_cluster and not wide.base.stray_bits % period:
            pool = self.pool
            in_first = pool.apply(
                self.function, *(pool.of(each.of_clusters(slice(1))) for each in (wide, narrow))
            )
            assert not isinstance(in_first, Unknown)
            row = self.lift(in_first)
            return pool.settled(Tiled(row.offset, wide.base, ZERO, row.rows, self.bits))
        keys = wide.base.array & period - 1, wide.kinds.array, narrow.base.array, narrow.kinds.array
        return self._by_key((a, b), keys, self.bits)

    def _by_key(self, operands: tuple[Known, ...], keys: tuple[Any, ...], bits: int) -> Known:
        return self.pool.by_key(self.function, operands, keys, bits)
