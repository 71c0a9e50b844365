"""cvt (PTX sections 9.7.9.21 and 9.7.9.22)."""

import re
from collections.abc import Callable

import numpy as np

from unrace.ir.arithmetic.floats import rectify, saturate
from unrace.ir.arithmetic.formats import (
    BF16,
    DOUBLE,
    FORMATS,
    SINGLE,
    TF32,
    TO_INTEGER,
    UE8M0,
    Format,
    exact_sum,
    odd_sum,
    rounds_inward,
)
from unrace.ir.arithmetic.lanes import (
    F32,
    F64,
    S8,
    S32,
    S64,
    U8,
    U16,
    U32,
    UNSIGNED,
    DType,
    LaneFunction,
    Lanes,
    integer_dtype,
    join,
    split,
)
from unrace.ir.ops import Operation

Step = Callable[[Lanes], Lanes]
_FIXED_POINT_ONE = 64


def conversion(operation: Operation) -> LaneFunction | None:
    """None for stochastic rounding to 8 bits and fewer, whose random bits the manual assigns only in a
    figure.
    """
    target, source = operation.types[:2]
    if operation.has("pack"):
        return _pack(target, operation.arity)
    if "s2f6x2" in operation.types:
        return _fixed_point(operation)
    if operation.has("rs"):
        return _stochastic(operation) if target.endswith("x2") else None
    if target.endswith("x2"):
        return _pair(operation)
    if operation.has("rna"):
        return LaneFunction((U32,), lambda bits: _tf32_away(bits, operation.has("satfinite")))
    if _is_integer(source):
        dtype = integer_dtype(source)
        if _is_integer(target):
            return _between_integers(dtype, integer_dtype(target), operation.has("sat"))
        return LaneFunction(
            (dtype,), _chain(_integer_to_float(operation, dtype), *_finish(operation, target))
        )
    number = FORMATS[source]
    if (target, source) == ("f32", "bf16") and not operation.choice("ftz", "rni", "rzi", "rmi", "rpi"):
        return LaneFunction((U16,), lambda codes: codes.astype(U32) << 16)
    if target == source == "f32" and not operation.modifiers:
        return LaneFunction((U32,), lambda bits: bits)
    last = (
        [_float_to_integer(integer_dtype(target), number)]
        if _is_integer(target)
        else _finish(operation, target)
    )
    return LaneFunction(
        (number.number if number.bits > 16 else U16,), _chain(*_start(operation, source), *last)
    )


def _is_integer(type_name: str) -> bool:
    return bool(re.fullmatch(r"[su]\d+", type_name))


def _chain(*steps: Step) -> Step:
    def run(value: Lanes) -> Lanes:
        for step in steps:
            value = step(value)
        return value

    return steps[0] if len(steps) == 1 else run


def _start(operation: Operation, source: str) -> list[Step]:
    """From the operand to a float32 or float64 value."""
    number = FORMATS[source]
    steps: list[Step] = [number.decode] if number.bits <= 16 else []
    if operation.has("ftz") and number is SINGLE and operation.types[0] != "f16":  # as on an H200
        steps.append(number.flush)
    if mode := operation.choice("rni", "rzi", "rmi", "rpi"):
        steps.append(TO_INTEGER[mode[:2]])
    return steps


def _finish(operation: Operation, target: str) -> list[Step]:
    """From a float32 or float64 value to the result."""
    number, mode = FORMATS[target], operation.choice("rz", "rm", "rp") or "rn"
    steps: list[Step] = [saturate] if operation.has("sat") else [rectify] if operation.has("relu") else []
    if number is DOUBLE:
        return [*steps, lambda values: values.astype(F64)]
    if number is UE8M0:
        steps.append(lambda values: np.maximum(np.abs(values), np.float32(2.0**-127)))
    if operation.has("satfinite"):
        steps.append(lambda values: np.minimum(np.maximum(values, -number.largest), number.largest))

    def narrow(values: Lanes) -> Lanes:
        if mode == "rn" and number is not TF32 and (values.dtype is F32 or number is SINGLE):
            return values.astype(F32, copy=False)  # `encode` rounds the rest of the way
        return number.round(values.astype(F64), mode).astype(F32)

    steps.append(narrow)
    if number is TF32:
        steps.append(lambda values: np.where(values != values, np.uint32(TF32.nan), values.view(U32)))
    elif number is not SINGLE:
        steps.append(number.encode)
    elif operation.has("ftz"):
        steps.append(number.flush)
    return steps


def _tf32_away(bits: Lanes, saturates: bool) -> Lanes:
    exponent = np.uint32(0x7F800000)
    rounded = np.where(bits & exponent == exponent, bits, bits + 0x1000) & 0xFFFFE000
    return rounded - (rounded & exponent == exponent) * np.uint32(0x2000) if saturates else rounded


def _between_integers(source: DType, target: DType, saturates: bool) -> LaneFunction:
    if not saturates:
        if target.itemsize == 8:
            target = UNSIGNED[8]  # no register is wider, and addresses are unsigned
        return LaneFunction((source,), lambda a: a.astype(target))
    low, high = (
        max(np.iinfo(source).min, np.iinfo(target).min),
        min(np.iinfo(source).max, np.iinfo(target).max),
    )
    return LaneFunction((source,), lambda a: np.minimum(np.maximum(a, low), high).astype(target))


def _integer_to_float(operation: Operation, source: DType) -> Step:
    mode = operation.choice("rz", "rm", "rp") or "rn"

    def from_64_bits(value: Lanes) -> Lanes:
        high, low = (value >> 32 << 32).astype(F64), (value & 0xFFFFFFFF).astype(F64)
        if operation.types[0] != "f64":
            return odd_sum(high, low)
        total, lost = exact_sum(high, low)
        inward = rounds_inward(total < 0, mode)
        moves = (lost != 0) & (mode != "rn") & ((lost * total < 0) == inward)
        return np.where(moves, np.nextafter(total, np.where(inward, 0, 2 * total)), total)

    return from_64_bits if source.itemsize == 8 else lambda value: value.astype(F64)


def _float_to_integer(target: DType, source: Format) -> Step:
    limits = np.iinfo(target)
    for_nan = 1 << limits.bits - 1 if source is DOUBLE or limits.bits == 64 else 0
    for_nan = -for_nan if limits.min else for_nan

    def convert(values: Lanes) -> Lanes:
        result = values.astype(target)
        fits = (values >= float(limits.min)) & (values < float(limits.max + 1))
        if np.count_nonzero(fits) == fits.size:
            return result
        outside = np.where(values > 0, target.type(limits.max), target.type(limits.min))
        return np.where(fits, result, np.where(values != values, target.type(for_nan), outside))

    return convert


def _halves(packed: Lanes) -> list[Lanes]:
    return [packed & 0xF, packed >> 4] if packed.dtype is U8 else split(packed, 2)


def _pair_dtype(number: Format) -> DType:
    return U8 if number.bits == 4 else UNSIGNED[2 * number.codes.itemsize]


def _pair(operation: Operation) -> LaneFunction:
    target, source = (name.removesuffix("x2") for name in operation.types)
    convert = _chain(*_start(operation, source), *_finish(operation, target))
    pack = (lambda low, high: low | high << 4) if FORMATS[target].bits == 4 else join
    if source == "f32":
        return LaneFunction((F32, F32), lambda high, low: pack(convert(low), convert(high)))
    return LaneFunction((_pair_dtype(FORMATS[source]),), lambda both: pack(*map(convert, _halves(both))))


def _stochastic(operation: Operation) -> LaneFunction:
    """Rounds away from zero if the random bits carry out of the bits that are dropped."""
    target = operation.types[0].removesuffix("x2")
    number, finish = FORMATS[target], _chain(*_finish(operation, target))
    dropped = 23 - number.fraction_bits

    def convert(value: Lanes, random: Lanes) -> Lanes:
        step = np.maximum(np.frexp(value)[1] - 1, number.least_exponent) - number.fraction_bits
        scaled = np.ldexp(np.abs(value).astype(F64), -step) + (random & (1 << dropped) - 1) / 2.0**dropped
        return finish(np.copysign(np.ldexp(np.floor(scaled), step), value))

    return LaneFunction(
        (F32, F32, U32), lambda high, low, random: join(*map(convert, (low, high), split(random, 2)))
    )


def _fixed_point(operation: Operation) -> LaneFunction:
    """s2f6 is a signed byte that counts 64ths, with an optional power-of-two scale."""
    target, source = operation.types
    takes = {"f32": (F32, F32), "bf16x2": (U32,), "s2f6x2": (U16,)}[source]

    def down(value: Lanes, scale: Lanes) -> Lanes:
        value = (rectify(value) if operation.has("relu") else value).astype(F64) / scale * _FIXED_POINT_ONE
        return np.where(value != value, 127, np.clip(np.rint(value), -128, 127)).astype(S8).view(U8)

    def up(code: Lanes, scale: Lanes) -> Lanes:
        return _chain(*_finish(operation, "bf16"))(code.view(S8).astype(F64) * scale / _FIXED_POINT_ONE)

    def convert(*operands: Lanes) -> Lanes:
        scales = split(operands[len(takes)] if len(operands) > len(takes) else np.uint16(0x7F7F), 2)
        values = operands[1::-1] if source == "f32" else split(operands[0], 2)
        values = list(map(BF16.decode, values)) if source == "bf16x2" else values
        return join(*map(down if target == "s2f6x2" else up, values, map(UE8M0.decode, scales)))

    return LaneFunction((*takes, U16)[: operation.arity], convert)


def _pack(target: str, arity: int) -> LaneFunction:
    bits = int(target[1:])
    low = -1 << bits - 1 if target[0] == "s" else 0

    def pack(a: Lanes, b: Lanes, rest: Lanes = None) -> Lanes:
        a, b = (np.clip(each, low, low + (1 << bits) - 1).astype(S64) & (1 << bits) - 1 for each in (a, b))
        return (a << bits | b | (0 if rest is None else rest.astype(S64) << 2 * bits)).astype(U32)

    return LaneFunction((S32, S32, U32)[:arity], pack)
