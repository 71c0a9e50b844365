"""Recognises `x % d` as compilers write it: `x - (x * m >> s) * d` (Granlund and Montgomery, 1994)."""

from collections.abc import Callable

from unrace.checker.values import Formula, Unknown, Value
from unrace.ir.integers import INTEGER_BITS, mask_of, to_signed

Range = Callable[[Value, str], tuple[int, ...]]


def remainder_of(formula: Formula, range_of: Range) -> int:
    """The divisor, or 0. `range_of` gives the least and the greatest that a value can be as a type."""
    kind = formula.operation.types[-1]
    match formula:
        case Formula(("sub", *_), (x, Unknown(formula=Formula(("mul", _, ("lo",), *_), (quotient, int(d)))))):
            divisor = d & mask_of(INTEGER_BITS[kind])
        case Formula(("mad", _, ("lo",), *_), (quotient, int(d), x)):
            divisor = -to_signed(d, INTEGER_BITS[kind])
        case _:
            return 0
    subject, multiplier, shift = _scaled(quotient, range_of)
    low, high = range_of(subject, "u" + kind[1:])
    excess = multiplier * divisor - (1 << shift)
    is_exact = divisor > 0 and low >= 0 and excess >= 0 and excess * high < 1 << shift
    return divisor if is_exact and _plain(subject, range_of) is _plain(x, range_of) else 0


def _scaled(value: Value, range_of: Range) -> tuple[Value, int, int]:
    """x, m and s such that the value is `x * m >> s`."""
    value = _plain(value, range_of)
    match value:
        case Unknown(formula=Formula(("shr", (kind,), *_), (inner, int(amount)))) if kind[0] != "s":
            subject, multiplier, shift = _scaled(inner, range_of)
            return subject, multiplier, shift + amount
        case Unknown(formula=Formula(("mul", (kind,), (half,), *_), (x, int(m)))) if kind in INTEGER_BITS:
            bits = INTEGER_BITS[kind]
            m, (low, high) = m & mask_of(bits), range_of(x, kind)
            is_whole = high * m < 1 << bits if half == "lo" else kind[0] == "u" or m < 1 << bits - 1
            if low >= 0 and is_whole:
                return x, m, bits * (half == "hi")
    return value, 1, 0


def _plain(value: Value, range_of: Range) -> Value:
    """Without the conversions that leave it as it is."""
    match value:
        case Unknown(formula=Formula(("cvt", (to, kind), (), *_), (inner,))) if {to, kind} <= {*INTEGER_BITS}:
            if range_of(value, to) == range_of(inner, kind):
                return _plain(inner, range_of)
    return value
