"""Finds the span of an unknown value from its formula: interval analysis, done only where an address needs
it.

Rule: the integer instructions of PTX ISA 9.7.1 and 9.7.8. An operation with no case here can give any value
of its type, so a span is never too narrow. It can be too wide, as nothing relates two unknown values,
and past a budget of formulas.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from unrace.checker.arguments import WINDOW_SHIFT, WINDOWS
from unrace.checker.bounds import formulas
from unrace.checker.bounds.float_ranges import float_range, rounded
from unrace.checker.bounds.guards import comparisons
from unrace.checker.bounds.remainders import remainder_of
from unrace.checker.bounds.spans import Arithmetic, Span, between, clipped, congruent, fitted, whole, within
from unrace.checker.values import Formula, Pool, Unknown, Value
from unrace.ir.integers import INTEGER_BITS, mask_of
from unrace.model.threads import Indices

# A guard that tells something new starts the evaluation again, and guards lie in each other's operands.
_MAX_FORMULAS = 20_000


class _Limit(NamedTuple):
    """What a guard says of a value: it is congruent, modulo 2**bits, to one of low..high."""

    low: int
    high: int
    bits: int


def span_of(value: Value, type_name: str, pool: Pool, threads: Indices) -> Span:
    """What the value can be in these threads, read as this type."""
    return Evaluation(pool, threads).typed(value, type_name)


def _in_any_thread(pool: Pool, value: Value, type_name: str) -> Span:
    everyone = Evaluation(pool, formulas.ALL_THREADS)
    return everyone.math.flat(everyone.span(value, type_name))


class Evaluation:
    def __init__(self, pool: Pool, threads: Indices) -> None:
        self.math = Arithmetic(pool, threads)
        self._limits: dict[Unknown, list[_Limit]] = defaultdict(list)
        self._spans: dict[tuple[Unknown, int], Span] = {}
        self._formulas_left = _MAX_FORMULAS

    def typed(self, value: Value, type_name: str) -> Span:
        return fitted(self.span(value, type_name), type_name)

    def span(self, value: Value, type_name: str) -> Span:
        """Right modulo the type's width."""
        if not isinstance(value, Unknown):
            return self.math.known(value, type_name)
        key = value, INTEGER_BITS[type_name]
        if key not in self._spans:
            span = (value.formula and self._computed(value.formula, type_name)) or whole(type_name)
            for low, high, bits in self._limits.get(value, ()):
                if bits == key[1] or max(span.high - span.low, high - low) <= mask_of(min(bits, key[1])):
                    span = (within if bits == key[1] else congruent)(span, low, high, min(bits, key[1]))
            self._spans[key] = span
        return self._spans[key]

    def _ends(self, value: Value, type_name: str) -> tuple[int, int]:
        span = self.typed(value, type_name)
        return span.low, span.high

    def _computed(self, formula: Formula, type_name: str) -> Span | None:
        name, types, modifiers = formula.operation[:3]
        self._formulas_left -= 1
        if self._formulas_left < 0:
            return None
        if name in _ANY_TYPE:
            return _ANY_TYPE[name](self, formula, type_name)
        if (
            name not in _ON_INTEGERS
            or not INTEGER_BITS.keys() >= set(types)
            or {"sat", "relu"} & {*modifiers}
        ):
            return None
        return _ON_INTEGERS[name](self, formula, types[-1])

    def _limit(self, relation: str, type_name: str, other: Value) -> _Limit:
        limits, theirs = whole(type_name), self.typed(other, type_name)
        low = {"gt": theirs.low + 1, "ge": theirs.low, "eq": theirs.low}.get(relation, limits.low)
        high = {"lt": theirs.high - 1, "le": theirs.high, "eq": theirs.high}.get(relation, limits.high)
        return _Limit(low, high, INTEGER_BITS[type_name])

    def _guarded(self, formula: Formula, type_name: str) -> Span:
        value, *conditions = formula.operands
        for subject, relation, kind, other in (each for one in conditions for each in comparisons(one, True)):
            if (limit := self._limit(relation, kind, other)) not in self._limits[subject]:
                self._learn(subject, limit)
                self._spans.clear()
        return self.span(value, type_name)

    def _learn(self, value: Unknown, limit: _Limit) -> None:
        """A limit on `x + 3`, on `x & 255` or on a wider copy of x is one on x."""
        self._limits[value].append(limit)
        match value.formula:
            case Formula(("add", (kind,), (), *_), (Unknown() as inner, int(addend))) if kind in INTEGER_BITS:
                self._learn(inner, _Limit(limit.low - addend, limit.high - addend, limit.bits))
            case Formula(("and", *_), (Unknown() as inner, int(mask))) if (
                not mask & mask + 1 and mask >> limit.bits == 0
            ):
                field = congruent(between(0, mask), *limit)
                self._learn(inner, _Limit(field.low, field.high, mask.bit_length()))
            case Formula(("cvt", (to, kind), (), *_), (Unknown() as inner,)) if {to, kind} <= {*INTEGER_BITS}:
                if INTEGER_BITS[kind] <= INTEGER_BITS[to]:
                    narrow = congruent(whole(kind), *limit)
                    self._learn(inner, _Limit(narrow.low, narrow.high, INTEGER_BITS[kind]))

    def _selected(self, formula: Formula, type_name: str) -> Span:
        *sides, condition = formula.operands
        if not isinstance(condition, Unknown):
            flags = self.math.numbers(condition)
            if flags.all() or not flags.any():
                return self.span(sides[not flags.any()], type_name)
        spans = []
        for side, holds in zip(sides, (True, False), strict=True):
            span = self.span(side, type_name)
            for subject, relation, kind, other in comparisons(condition, holds):
                if subject is side and INTEGER_BITS[kind] == INTEGER_BITS[type_name]:
                    span = within(span, *self._limit(relation, kind, other))
            spans.append(span)
        return self.math.join(*spans)

    def _any_threads(self, formula: Formula, type_name: str) -> Span:
        pool = self.math.pool
        spans = pool.memo(formulas.ANY_THREADS, lambda: partial(_in_any_thread, pool))
        span, *others = (spans[value, type_name] for value in formula.operands)
        for other in others:
            span = self.math.join(span, other)
        found: Span = span._replace(free=False, counter=None)
        return found

    def _stated(self, formula: Formula, _: str) -> Span:
        assert formula.span
        return formula.span  # type: ignore[no-any-return]

    def _converted(self, formula: Formula, _: str) -> Span | None:
        (to, source), value = formula.operation.types[:2], formula.operands[0]
        if to not in INTEGER_BITS or len(formula.operands) > 1:
            return None
        if source not in INTEGER_BITS:
            ends = rounded(float_range(value, source, self._ends), formula.operation)
        elif formula.operation.has("sat"):
            ends = self._ends(value, source)
        else:
            return fitted(self.typed(value, source), to)
        limits = whole(to)
        return between(*(int(min(max(end, limits.low), limits.high)) for end in ends))

    def _sum(self, formula: Formula, kind: str) -> Span:
        a, b = (self.span(value, kind) for value in formula.operands)
        return self._remainder(formula, kind) or self.math.add(
            a, self.math.scale(b, -1) if formula.operation.name == "sub" else b
        )

    def _product(self, formula: Formula, kind: str) -> Span:
        operation, bits = formula.operation, INTEGER_BITS[kind]
        read = self.span if operation.has("lo") else self.typed
        product = self.math.multiply(*(read(value, kind) for value in formula.operands[:2]))
        if operation.has("hi"):
            product = between(product.low >> bits, product.high >> bits)
        for addend in formula.operands[2:]:
            product = self.math.add(product, self.span(addend, f"s{bits * (1 + operation.has('wide'))}"))
        return self._remainder(formula, kind) or product

    def _dot_product(self, formula: Formula, _: str) -> Span | None:
        """dp4a with constant weights, as in a weighted sum of three colours."""
        weights = next((each for each in formula.operands[:2] if isinstance(each, int)), None)
        if weights is None or formula.operation.types != ("u32", "u32"):
            return None
        most = 0xFF * sum((weights & 0xFFFFFFFF).to_bytes(4))
        return self.math.add(between(0, most), self.span(formula.operands[2], "u32"))

    def _remainder(self, formula: Formula, kind: str) -> Span | None:
        divisor = remainder_of(formula, self._ends)
        return between(0, divisor - 1) if divisor else None

    def _negated(self, formula: Formula, kind: str) -> Span:
        return self.math.scale(self.span(formula.operands[0], kind), -1).shifted(
            -(formula.operation.name == "not")
        )

    def _shifted_left(self, formula: Formula, kind: str) -> Span | None:
        amount = self.typed(formula.operands[1], "u32")
        if amount.high > 64:
            return None
        factor = between(1 << amount.low, 1 << amount.high)
        return self.math.multiply(self.span(formula.operands[0], kind), factor)

    def _divided(self, formula: Formula, kind: str) -> Span | None:
        name, value = formula.operation.name, self.math.flat(self.typed(formula.operands[0], kind))
        divisor = self.typed(formula.operands[1], "u32" if name == "shr" else kind)
        low, high = (1 << min(end, 64) if name == "shr" else end for end in (divisor.low, divisor.high))
        if low < 1:
            return None
        free = value.free and low == high and value.step == 1
        if name == "rem":
            return between(max(min(value.low, 0), 1 - high), min(max(value.high, 0), high - 1), free=free)
        ends = [end // each for end in (value.low, value.high) for each in (low, high)]
        return between(min(ends), max(ends) + (name == "div" and max(ends) < 0), free=free)

    def _extreme(self, formula: Formula, kind: str) -> Span:
        pick = min if formula.operation.name == "min" else max
        a, b = (self.typed(value, kind) for value in formula.operands)
        low, high = pick(a.low, b.low), pick(a.high, b.high)
        free = (a.free and b.is_constant) or (b.free and a.is_constant)
        return clipped(self.math.join(a, b), low, high)._replace(free=free)

    def _magnitude(self, formula: Formula, kind: str) -> Span:
        span = self.typed(formula.operands[0], kind)
        return between(max(0, span.low, -span.high), max(span.high, -span.low))

    def _masked(self, formula: Formula, kind: str) -> Span:
        a, b = sorted((self.typed(v, "u" + kind[1:]) for v in formula.operands), key=lambda s: s.is_constant)
        if b.is_constant and not self._possible_bits(a) & ~b.low:
            return a
        bits = self._possible_bits(a) & self._possible_bits(b)
        is_field = b.is_constant and not (bits + (bits & -bits)) & bits
        return between(0, min(bits, a.high, b.high), bits & -bits, free=a.free and is_field)

    def _merged(self, formula: Formula, kind: str) -> Span:
        """or and xor. The bits of a known operand that the other cannot reach are just added."""
        a, b = sorted((self.typed(v, "u" + kind[1:]) for v in formula.operands), key=lambda s: s.choices == 1)
        if not self._possible_bits(a) & self._possible_bits(b):
            return self.math.add(a, b)
        known = next((value for value in formula.operands if not isinstance(value, Unknown)), None)
        bits = self._possible_bits(a) | (self._possible_bits(b) if known is None or b.choices > 1 else 0)
        rest = self.math.pool.apply(lambda value: value & (mask_of(64) ^ bits), known or 0)
        return self.math.add(self.span(rest, kind), between(0, bits, bits & -bits))

    def _possible_bits(self, span: Span) -> int:
        """Of a span with no negative value."""
        flat = self.math.flat(span)
        lowest = (flat.low | flat.step) & -(flat.low | flat.step)
        return flat.low if flat.is_constant else mask_of(flat.high.bit_length()) & -lowest

    def _field(self, formula: Formula, kind: str) -> Span | None:
        value, _, length = formula.operands
        if not isinstance(length, int) or not 0 < length < INTEGER_BITS[kind]:
            return None
        low = -(1 << length - 1) if kind[0] == "s" else 0
        return between(low, low + mask_of(length), free=self.span(value, kind).free)

    def _permuted(self, formula: Formula, kind: str) -> Span | None:
        *words, selector = formula.operands
        if not isinstance(selector, int) or formula.operation.modifiers:
            return None
        spans = [self.typed(word, "u32") for word in words]
        pair = self._possible_bits(spans[0]) | self._possible_bits(spans[1]) << 32
        choices = [selector >> 4 * index & 15 for index in range(4)]
        bytes_ = [0xFF if choice & 8 else pair >> 8 * choice & 0xFF for choice in choices]
        bits = int.from_bytes(bytes(bytes_), "little")
        return between(0, bits, bits & -bits, free=bits == 0xFF and any(span.free for span in spans))

    def _counted(self, formula: Formula, kind: str) -> Span:
        return between(-(formula.operation.name == "bfind"), INTEGER_BITS[kind])

    def _cast(self, formula: Formula, kind: str) -> Span:
        window = WINDOWS[formula.operation.space]
        if not window:
            return self.span(formula.operands[0], kind)
        offset = self.typed(formula.operands[0], "u32")
        return offset if formula.operation.has("to") else offset.shifted(window << WINDOW_SHIFT)


_Case = Callable[[Evaluation, Formula, str], Span | None]
_ANY_TYPE: dict[str, _Case] = {
    "selp": Evaluation._selected,
    "cvt": Evaluation._converted,
    formulas.GUARDED.name: Evaluation._guarded,
    formulas.ANY_THREADS.name: Evaluation._any_threads,
    formulas.STATED.name: Evaluation._stated,
}
_ON_INTEGERS: dict[str, _Case] = {
    **dict.fromkeys(("add", "sub"), Evaluation._sum),
    **dict.fromkeys(("mul", "mad"), Evaluation._product),
    **dict.fromkeys(("neg", "not"), Evaluation._negated),
    **dict.fromkeys(("shr", "div", "rem"), Evaluation._divided),
    **dict.fromkeys(("min", "max"), Evaluation._extreme),
    **dict.fromkeys(("or", "xor"), Evaluation._merged),
    **dict.fromkeys(("popc", "clz", "bfind"), Evaluation._counted),
    "shl": Evaluation._shifted_left,
    "dp4a": Evaluation._dot_product,
    "abs": Evaluation._magnitude,
    "and": Evaluation._masked,
    "bfe": Evaluation._field,
    "prmt": Evaluation._permuted,
    "cvta": Evaluation._cast,
}
