"""Arithmetic that rounds once where NumPy would round twice, or in a direction that NumPy has not."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from unrace.ir.arithmetic.formats import DOUBLE, SINGLE, exact_sum, odd_sum, rounds_inward
from unrace.ir.arithmetic.lanes import F32, F64, U32, U64, Lanes, one_by_one

# A float64 halfway between two float32 values has just the top one of its 29 extra bits set.
_EXTRA_BITS, _HALFWAY = np.uint64((1 << 29) - 1), np.uint64(1 << 28)
_SPLITTER = 2.0**27 + 1
_ROOT_BITS = 1200


def fma_single(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """The product is exact in float64. Rounding the sum twice matters only at a tie or a subnormal."""
    product = a.astype(F64) * b
    total = product + c
    ties = total.view(U64) & _EXTRA_BITS == _HALFWAY
    if np.count_nonzero(ties):
        if not total.ndim:
            return odd_sum(product, c.astype(F64)).astype(F32)
        at = np.flatnonzero(ties)
        parts = (
            each if each.shape == total.shape else np.broadcast_to(each, total.shape) for each in (product, c)
        )
        np.put(total, at, odd_sum(*(part.take(at).astype(F64) for part in parts)))
    try:
        return _narrow(total)
    except FloatingPointError:
        return odd_sum(product, c.astype(F64)).astype(F32)


@np.errstate(under="raise")
def _narrow(values: Lanes) -> Lanes:
    return values.astype(F32)


def fma_half(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """For f16 and bf16 values held in float32. The result is rounded to odd, to be rounded again."""
    try:
        return odd_sum(_exact_product(a, b), c)
    except FloatingPointError:
        wide = odd_sum(a.astype(F64) * b, c.astype(F64))
        inward = SINGLE.round(wide, "rz").astype(F32)
        return (inward.view(U32) | (np.abs(inward) < np.abs(wide))).view(F32)


@np.errstate(under="raise", over="raise")
def _exact_product(a: Lanes, b: Lanes) -> Lanes:
    return a * b


def fma_double(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Splits the product in two exact halves (Dekker), and adds the small parts rounded to odd."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product_lost = (a_high * b_high - product + a_high * b_low + a_low * b_high) + a_low * b_low
    total, lost = exact_sum(product, c)
    rest = odd_sum(lost, product_lost)
    is_plain = (a == 0) | (b == 0) | ~(np.isfinite(a) & np.isfinite(b))
    result = np.where(is_plain | (rest == 0), total, total + rest)
    is_extreme = ~is_plain & ~(np.isfinite(result) & (np.abs(product) > 2.0**-900))
    if np.count_nonzero(is_extreme):
        operands = (np.broadcast_to(each, result.shape)[is_extreme] for each in (a, b, c))
        result[is_extreme] = rational("fma", "rn")(*operands)
    return result


def _halves(value: Lanes) -> tuple[Lanes, Lanes]:
    scaled = value * _SPLITTER
    high = scaled - (scaled - value)
    return high, value - high


def _root(value: Fraction) -> Fraction:
    scaled = value.numerator * 4**_ROOT_BITS // value.denominator
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2 << _ROOT_BITS)


_RATIONAL: dict[str, tuple[Callable[..., Fraction], Callable[..., float]]] = {
    "add": (operator.add, np.add),
    "sub": (operator.sub, np.subtract),
    "mul": (operator.mul, np.multiply),
    "div": (operator.truediv, np.divide),
    "rcp": (lambda a: 1 / a, np.reciprocal),
    "sqrt": (_root, np.sqrt),
    "fma": (lambda a, b, c: a * b + c, lambda a, b, c: c if math.isinf(c) and _finite(a, b) else a * b + c),
}


def rational(name: str, mode: str) -> Callable[..., Lanes]:
    """A float64 operation in any rounding mode, through exact fractions."""
    exactly, natively = _RATIONAL[name]

    def compute(*operands: float) -> float:
        try:
            exact = exactly(*map(Fraction, operands))
        except (ArithmeticError, ValueError):  # an infinity or a NaN, going in or coming out
            return natively(*operands)
        if exact:
            return _round_fraction(exact, mode)
        if mode == "rm" and name in ("add", "sub", "fma"):  # only here do terms cancel to a negative zero
            return -natively(-operands[0], *operands[1:-1], -operands[-1])
        return natively(*operands)

    return partial(one_by_one, compute, F64)


def _finite(*values: float) -> bool:
    return all(map(math.isfinite, values))


def _round_fraction(exact: Fraction, mode: str) -> float:
    sign, magnitude, inward = -1 if exact < 0 else 1, abs(exact), rounds_inward(exact < 0, mode)
    try:
        nearest = float(magnitude)
    except OverflowError:
        return sign * (DOUBLE.largest if inward else math.inf)
    if mode != "rn" and nearest != magnitude and (nearest > magnitude) == inward:
        nearest = math.nextafter(nearest, 0 if inward else math.inf)
    return sign * nearest
