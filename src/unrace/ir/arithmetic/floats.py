"""Floating-point arithmetic (PTX sections 9.7.3 to 9.7.5).

An instruction with an IEEE rounding gives the GPU's bits. An approximate one gives the true value, rounded,
which is as far from the GPU's as the manual lets the GPU be from the truth.
"""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from unrace.ir.arithmetic.formats import DOUBLE, FORMATS, SINGLE, Format, odd_sum
from unrace.ir.arithmetic.fused import fma_double, fma_half, fma_single, rational
from unrace.ir.arithmetic.lanes import F32, F64, U16, U64, UNSIGNED, LaneFunction, Lanes, in_pairs
from unrace.ir.ops import Operation

Compute = Callable[..., Lanes]

OUT_OF_BOUNDS_NAN = 0x7FF7
_NEAREST: dict[str, Compute] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "neg": operator.neg,
    "abs": np.abs,
    "rsqrt": lambda a: (1 / np.sqrt(a.astype(F64))).astype(a.dtype),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}
_HIGH_WORD = np.uint64(0xFFFFFFFF << 32)


def float_function(operation: Operation) -> LaneFunction:
    name, type_name = operation.name, operation.types[0]
    number = FORMATS[type_name.removesuffix("x2")]
    if name == "copysign":
        sign = number.codes.type(1 << number.bits - 1)
        return LaneFunction((number.codes,) * 2, lambda a, b: a & sign | b & ~sign)
    compute = _limited(_computation(operation, number), operation, number)
    if len(operation.types) == 2:  # all but the last operand are 16 bits wide
        narrow = FORMATS[operation.types[1]]
        takes = (*[U16] * (operation.arity - 1), F32)
        return LaneFunction(takes, lambda *each: compute(*map(narrow.decode, each[:-1]), each[-1]))
    if number.bits == 16:
        single = LaneFunction((U16,) * operation.arity, _on_codes(compute, number, operation.has("oob")))
    else:
        single = LaneFunction((number.number,) * operation.arity, compute)
    return in_pairs(single) if type_name.endswith("x2") else single


def saturate(values: Lanes) -> Lanes:
    return np.where(values > 0, np.minimum(values, 1), 0)


def rectify(values: Lanes) -> Lanes:
    return np.where(values <= 0, 0, values)


def _on_codes(compute: Compute, number: Format, clears_padding: bool) -> Compute:
    def apply(*codes: Lanes) -> Lanes:
        result = number.encode(compute(*map(number.decode, codes)))
        if clears_padding:
            is_padding = (codes[0] & 0x7FFF == OUT_OF_BOUNDS_NAN) | (codes[1] & 0x7FFF == OUT_OF_BOUNDS_NAN)
            return np.where(is_padding, 0, result)
        return result

    return apply


def _limited(compute: Compute, operation: Operation, number: Format) -> Compute:
    """Adds .ftz, .sat and .relu."""
    flush = number.flush

    def flushed(*operands: Lanes) -> Lanes:
        operands = operands if operation.name == "ex2" else tuple(map(flush, operands))
        result = flush(compute(*operands))
        if can_round_up and np.count_nonzero(np.abs(result) == least):
            doubled = compute(2 * operands[0], operands[1], *(2 * each for each in operands[2:]))
            return result * ~(np.abs(doubled) < 2 * least)
        return result

    # A result that only the coarse steps of subnormals round up to the least normal number is flushed too.
    can_round_up = number is SINGLE and operation.name in ("mul", "fma", "mad", "div")
    least = 2.0**number.least_exponent
    inner = flushed if operation.has("ftz") and (number is not DOUBLE or operation.has("approx")) else compute
    clamp = saturate if operation.has("sat") else rectify if operation.has("relu") else None
    return (lambda *operands: clamp(inner(*operands))) if clamp else inner


def _computation(operation: Operation, number: Format) -> Compute:
    """On float64 for f64, and on float32 for the rest."""
    name, mode = operation.name.replace("mad", "fma"), operation.choice("rz", "rm", "rp") or "rn"
    if name in ("min", "max"):
        return _extremum(operation)
    if number is DOUBLE:
        if operation.has("approx") and operation.has("ftz"):  # only the high word goes in, and comes out
            return lambda a: _high_word(_NEAREST[name](_high_word(a)))
        return rational(name, mode) if mode != "rn" else _NEAREST.get(name, fma_double)
    if name == "div" and operation.has("approx"):
        return lambda a, b: np.where(np.abs(b) > 2.0**126, a * np.copysign(np.float32(0), b), a / b)
    if mode == "rn" and name != "fma":
        return _NEAREST[name]
    if mode == "rn":
        return fma_single if number is SINGLE else fma_half
    wide = _without_rounding(name, mode)
    return lambda *operands: number.round(wide(*(each.astype(F64) for each in operands)), mode).astype(F32)


def _without_rounding(name: str, mode: str) -> Compute:
    """On float64 values that came from float32: close enough that any later rounding is right."""
    add: Compute = (lambda a, b: -odd_sum(-a, -b)) if mode == "rm" else odd_sum
    sums: dict[str, Compute] = {
        "add": add,
        "sub": lambda a, b: add(a, -b),
        "fma": lambda a, b, c: add(a * b, c),
    }
    return sums.get(name) or _NEAREST[name]


def _high_word(value: Lanes) -> Lanes:
    return (value.view(U64) & _HIGH_WORD).view(F64)


def _extremum(operation: Operation) -> Compute:
    is_max, keeps_nan = operation.name == "max", operation.has("NaN")
    pick = np.maximum if is_max else np.minimum
    pick_sign = operator.and_ if is_max else operator.or_

    def of_two(a: Lanes, b: Lanes) -> Lanes:
        result = pick(a, b)
        if np.count_nonzero(np.abs(result) > 0) == result.size:
            return result
        bits = UNSIGNED[a.dtype.itemsize]
        result = np.where(a == b, pick_sign(a.view(bits), b.view(bits)).view(a.dtype), result)  # -0 < +0
        return result if keeps_nan else np.where(a != a, b, np.where(b != b, a, result))

    if operation.has("xorsign"):
        return lambda a, b: (
            np.where(np.signbit(a) ^ np.signbit(b), -1, 1).astype(F32) * of_two(abs(a), abs(b))
        )
    if operation.has("abs"):
        return lambda *operands: reduce(of_two, map(np.abs, operands))
    return of_two if operation.arity == 2 else lambda *operands: reduce(of_two, operands)
