"""Integer arithmetic (PTX sections 9.7.1 and 9.7.2). Division by zero gives all ones, as the GPU's does."""

import operator
from collections.abc import Callable

import numpy as np

from unrace.ir.arithmetic.lanes import (
    BOOL,
    S32,
    S64,
    SIGNED,
    U32,
    U64,
    UNSIGNED,
    DType,
    LaneFunction,
    Lanes,
    in_pairs,
    integer_dtype,
    split,
)
from unrace.ir.ops import Operation

# The same on signed and unsigned values, since they wrap.
_WRAPPING: dict[str, Callable[..., Lanes]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
}


def integer_function(operation: Operation) -> LaneFunction:
    name, type_name = operation.name, operation.types[0]
    dtype = integer_dtype(type_name.removesuffix("x2"))
    if operation.has("cc") or name in ("addc", "subc", "madc"):
        return _with_carry(operation, dtype)
    if name in ("dp2a", "dp4a"):
        return _dot_product(operation)
    if name in ("mul24", "mad24") or operation.choice("hi", "wide"):
        return _product(operation, dtype)
    if operation.has("sat"):
        return LaneFunction((S32, S32), lambda a, b: _clamped(_WRAPPING[name](a.astype(S64), b)))
    bits = UNSIGNED[dtype.itemsize]
    if name in _WRAPPING:
        single = LaneFunction((bits,) * operation.arity, _WRAPPING[name], 8 * dtype.itemsize)
    else:
        compute = _ORDERED[name]
        if operation.has("relu"):
            single = LaneFunction((dtype, dtype), lambda a, b: np.maximum(compute(a, b), 0))
        else:
            single = LaneFunction((dtype,) * operation.arity, compute)
    return in_pairs(single) if type_name.endswith("x2") else single


def _clamped(wide: Lanes) -> Lanes:
    return np.clip(wide, -1 << 31, (1 << 31) - 1).astype(U32)


def _quotient(a: Lanes, b: Lanes) -> Lanes:
    bits = UNSIGNED[a.dtype.itemsize]
    if a.dtype is not bits and np.count_nonzero((a | b) < 0):
        magnitude = (np.abs(a).view(bits) // np.abs(b).view(bits)).view(a.dtype)
        whole = np.where((a ^ b) < 0, -magnitude, magnitude)
    else:
        whole = a // b
    return whole if np.count_nonzero(b) == b.size else np.where(b == 0, ~b, whole)


def _remainder(a: Lanes, b: Lanes) -> Lanes:
    rest = a - _quotient(a, b) * b
    return rest if np.count_nonzero(b) == b.size else np.where(b == 0, ~b, rest)


_ORDERED: dict[str, Callable[..., Lanes]] = {
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "div": _quotient,
    "rem": _remainder,
    "sad": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
}


def _high_half(a: Lanes, b: Lanes) -> Lanes:
    size = a.dtype.itemsize
    if size < 8:
        wide = (SIGNED if a.dtype.kind == "i" else UNSIGNED)[2 * size]
        return (a.astype(wide) * b >> 8 * size).astype(UNSIGNED[size])
    (a_low, a_high), (b_low, b_high) = ([half.astype(U64) for half in split(x.view(U64), 2)] for x in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    high = a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)
    return high - ((a >> 63 & b) + (b >> 63 & a)).view(U64) if a.dtype is S64 else high


def _product(operation: Operation, dtype: DType) -> LaneFunction:
    result = UNSIGNED[dtype.itemsize * (2 if operation.has("wide") else 1)]

    def of_24_bits(a: Lanes, b: Lanes) -> Lanes:
        return ((a << 8 >> 8).astype(S64) * (b << 8 >> 8) >> (16 if operation.has("hi") else 0)).astype(U32)

    def wide(a: Lanes, b: Lanes) -> Lanes:
        return a.astype(result) * b.astype(result)

    multiply = of_24_bits if operation.name.endswith("24") else wide if operation.has("wide") else _high_half
    if operation.arity == 2:
        return LaneFunction((dtype, dtype), multiply)
    if operation.has("sat"):
        return LaneFunction((S32,) * 3, lambda a, b, c: _clamped(multiply(a, b).view(S32) + c.astype(S64)))
    return LaneFunction((dtype, dtype, result), lambda a, b, c: multiply(a, b) + c)


def _with_carry(operation: Operation, dtype: DType) -> LaneFunction:
    """The carry is the last operand of addc, subc and madc, and the second result with .cc."""
    name, bits = operation.name, UNSIGNED[dtype.itemsize]
    takes_carry = name.endswith("c")

    def compute(*operands: Lanes) -> Lanes:
        *factors, last, carry = operands if takes_carry else (*operands, np.False_)
        if name.startswith("mad"):
            first = _high_half(*factors) if operation.has("hi") else (factors[0] * factors[1]).view(bits)
        else:
            first = factors[0].view(bits)
        if name.startswith("sub"):
            total, carries = first - last - carry, (first < last) | (first == last) & carry
        else:
            total = first + last + carry
            carries = (total < first) | (total == first) & carry
        return (total, carries) if operation.has("cc") else total

    factors = (dtype,) * (2 if name.startswith("mad") else 1)
    return LaneFunction((*factors, bits, *[BOOL] * takes_carry), compute)


def _dot_product(operation: Operation) -> LaneFunction:
    count, skipped = 4 if operation.name == "dp4a" else 2, 2 * (operation.has("hi"))

    def elements(packed: Lanes, pieces: int, type_name: str) -> list[Lanes]:
        dtype = integer_dtype(f"{type_name[0]}{32 // pieces}")
        return [piece.view(dtype).astype(U32) for piece in split(packed, pieces)]

    def compute(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        left, right = elements(a, count, operation.types[0]), elements(b, 4, operation.types[1])
        return sum(map(operator.mul, left, right[skipped:]), c)

    return LaneFunction((U32,) * 3, compute)
