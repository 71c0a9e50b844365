"""Arithmetic on hashes that stand for unknown values."""

import zlib
from functools import reduce
from typing import Any

import numpy as np

from unrace.checker.rules.functions import comparison_function, integer_function
from unrace.checker.values import Array
from unrace.ir import ops
from unrace.ir.integers import INTEGER_BITS, mask_of

_COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "xor")
_CHANGE_TYPE = ("setp", "selp", "cvt")
_NEVER_NAN = 0xBFFF_BFFF_BFFF_BFFF


def moved(op: ops.Move, arrays: list[Array]) -> list[Array]:
    count = len(op.destinations)
    if len(arrays) == count:
        return arrays
    width = op.bits // max(count, len(arrays))
    if count == 1:
        return [reduce(np.bitwise_or, ((a & mask_of(width)) << at * width for at, a in enumerate(arrays)))]
    return [arrays[0] >> index * width & mask_of(width) for index in range(count)]


def compute(op: ops.Compute, arrays: list[Array], exact: bool) -> list[Array] | None:
    """The real results, where those keep the numbers apart. An integer comparison of hashes would not."""
    name, types, *_ = operation = op.operation
    if name == "cvta":
        return arrays
    flags = arrays[2:] if name == "selp" else arrays if types == ("pred",) else []
    if len(op.destinations) > 1 or any(flag.max() > 1 for flag in flags):
        return None
    if name == "selp":
        return [np.where(arrays[2], arrays[0], arrays[1])]
    if name != "setp":
        function = integer_function(operation)
    else:
        keeps_apart = len(arrays) == 2 and (exact or types[-1] not in INTEGER_BITS)
        function = comparison_function(operation) if keeps_apart else None
    return [np.asarray(function(*arrays), np.uint64).reshape(-1) + arrays[0] * 0] if function else None


def digest_of(operation: ops.Operation, arrays: list[Array]) -> Array:
    """Packed arithmetic works on each half alone, and gives what the plain instruction would."""
    name, kind = operation.name, (*operation.types[-1:], "")[0]
    is_packed, is_float = kind.endswith("x2") and name != "cvt", "f" in kind and name not in _CHANGE_TYPE
    width = int(kind.lstrip("bf").removesuffix("x2")) if is_float and kind.lstrip("bf")[:2].isdigit() else 64
    salt = zlib.crc32(
        repr((name, operation.modifiers, operation.types[:-1], kind.removesuffix("x2"))).encode()
    )
    halves = []
    for shift in (0, width)[: 1 + is_packed]:
        operands = [array >> shift & mask_of(width) for array in arrays]
        if name in _COMMUTATIVE and len(operands) == 2:
            operands = [np.minimum(*operands), np.maximum(*operands)]
        halves.append((mix(*operands, salt) & mask_of(width)) << shift)
    return reduce(np.bitwise_or, halves)


def mix(first: Array, *others: Any) -> Array:
    def stir(bits: Array) -> Array:
        bits = (bits ^ bits >> 31) * 0x9E3779B97F4A7C15 + 0x632BE59BD9B4E019
        return bits ^ bits >> 29

    return reduce(lambda digest, other: stir(digest + other), others, stir(first)) & _NEVER_NAN
