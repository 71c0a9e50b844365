"""Arithmetic on hashes that stand for unknown values."""

import zlib
from functools import reduce
from typing import Any

import numpy as np

from unrace.checker.values import Array
from unrace.ir import integers as arithmetic
from unrace.ir.floats import float_comparison
from unrace.ir.ops import Op
from unrace.isa.ptx.declarations import type_bytes

_COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "xor")
_NEVER_NAN = 0xBFFF_BFFF_BFFF_BFFF


def compute(instruction: Op, arrays: list[Array], count: int, exact: bool) -> list[Array] | None:
    """The real results, where those keep the numbers apart. An integer comparison of hashes would not."""
    name, parts = instruction.parts[0], instruction.parts
    if name in ("mov", "cvta") and len(arrays) == count:
        return arrays
    if name == "mov":
        width = 8 * type_bytes(parts[-1]) // max(count, len(arrays))
        pieces = [(array & arithmetic.mask_of(width)) << index * width for index, array in enumerate(arrays)]
        whole = reduce(np.bitwise_or, pieces) if count == 1 else arrays[0]
        return (
            [whole]
            if count == 1
            else [whole >> index * width & arithmetic.mask_of(width) for index in range(count)]
        )
    flags = arrays[2:] if name == "selp" else arrays if parts[-1] == "pred" else []
    if count > 1 or any(flag.max() > 1 for flag in flags):
        return None
    if name == "selp":
        return [np.where(arrays[2], arrays[0], arrays[1])]
    if name != "setp":
        function = arithmetic.integer_operation(instruction.opcode)
    elif parts[2] in arithmetic.INTEGER_BITS:
        function = arithmetic.comparison(parts[1], parts[2]) if exact else None
    else:
        function = float_comparison(parts[1], parts[-1]) if len(arrays) == 2 else None
    return [np.asarray(function(*arrays), np.uint64).reshape(-1) + arrays[0] * 0] if function else None


def digest_of(instruction: Op, arrays: list[Array]) -> Array:
    """Packed arithmetic works on each half alone, and gives what the plain instruction would."""
    name, kind = instruction.parts[0], instruction.parts[-1]
    is_packed, is_float = (
        kind.endswith("x2") and name != "cvt",
        "f" in kind and name not in ("setp", "selp", "cvt"),
    )
    width = int(kind.lstrip("bf").removesuffix("x2")) if is_float and kind.lstrip("bf")[:2].isdigit() else 64
    halves = []
    for shift in (0, width)[: 1 + is_packed]:
        operands = [array >> shift & arithmetic.mask_of(width) for array in arrays]
        if name in _COMMUTATIVE and len(operands) == 2:
            operands = [np.minimum(*operands), np.maximum(*operands)]
        digest = mix(*operands, zlib.crc32(instruction.opcode.removesuffix("x2").encode()))
        halves.append((digest & arithmetic.mask_of(width)) << shift)
    return reduce(np.bitwise_or, halves)


def mix(first: Array, *others: Any) -> Array:
    def stir(bits: Array) -> Array:
        bits = (bits ^ bits >> 31) * 0x9E3779B97F4A7C15 + 0x632BE59BD9B4E019
        return bits ^ bits >> 29

    return reduce(lambda digest, other: stir(digest + other), others, stir(first)) & _NEVER_NAN
