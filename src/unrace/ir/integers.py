"""Integer instructions. Each function takes Python integers or uint64 arrays, and gives the result's bits."""

import operator
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from unrace.checker.values import MASK64, where

Function = Callable[..., Any]

INTEGER_BITS = {kind + str(bits): bits for kind in "bsu" for bits in (8, 16, 32, 64)} | {"pred": 1}
COMPARISONS: dict[str, Function] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
} | {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
LOGIC: dict[str, Function] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
_FLOAT_TYPE = re.compile(r"\.(?:[bt]?f\d\d|u?e\dm\d)")


def mask_of(bits: int) -> int:
    return (1 << bits) - 1


def extend(value: Any, bits: int, signed: bool) -> Any:
    """The low `bits` of a value, as 64 bits."""
    if not signed:
        return value & mask_of(bits)
    sign = 1 << bits - 1
    return ((value & mask_of(bits) ^ sign) - sign) & MASK64


def to_signed(value: int, bits: int) -> int:
    sign = 1 << bits - 1
    return (value & mask_of(bits) ^ sign) - sign


def as_bits(flag: Any) -> Any:
    return flag.astype(np.uint64) if isinstance(flag, np.ndarray) else int(flag)


def comparison(name: str, type_name: str) -> Function:
    compare, mask = COMPARISONS[name], mask_of(INTEGER_BITS[type_name])
    # Flipping the sign bit turns a signed order into an unsigned one.
    bias = (mask + 1) >> 1 if type_name[0] == "s" else 0
    return lambda a, b: as_bits(compare(a & mask ^ bias, b & mask ^ bias))


@cache
def integer_operation(opcode: str) -> Function | None:
    """None if this is not plain integer arithmetic."""
    name, *modifiers = opcode.split(".")
    types = [part for part in modifiers if part in INTEGER_BITS]
    if not types or _FLOAT_TYPE.search(opcode) or "cc" in modifiers:
        return None
    if name == "cvt":
        return _convert(types, modifiers)
    if name == "set":
        compare, ones = comparison(modifiers[0], types[-1]), mask_of(INTEGER_BITS[types[0]])
        return None if modifiers[1] in LOGIC else lambda a, b: compare(a, b) * ones
    bits, signed = INTEGER_BITS[types[-1]], types[-1][0] == "s"
    if "sat" in modifiers or "relu" in modifiers:
        return _clamped(name, bits, modifiers)
    return _vector(name, bits, signed, modifiers) or _scalar(name, bits, signed, modifiers)


@cache
def with_carry(opcode: str) -> Function:
    """add.cc, addc and their kin. Takes the operands, the carry, and whether to give the new carry."""
    name, *modifiers = opcode.split(".")
    bits = INTEGER_BITS[modifiers[-1]]
    product, mask = _multiply("mul", bits, modifiers[-1][0] == "s", modifiers), mask_of(bits)

    def compute(*operands: int) -> int:
        *factors, last, carry, wants_carry = operands
        first = product(*factors) if name.startswith("mad") else factors[0] & mask
        total = first - (last & mask) - carry if name.startswith("sub") else first + (last & mask) + carry
        return total >> bits & 1 if wants_carry else total & mask

    return _each(compute)


def _vector(name: str, bits: int, signed: bool, modifiers: list[str]) -> Function | None:
    mask, sign = mask_of(bits), 1 << bits - 1 if signed else 0

    def magnitude(a: Any) -> Any:
        return where(a & sign, (0 - a) & mask, a & mask)

    def quotient(a: Any, b: Any) -> Any:
        whole = magnitude(a) // where(b & mask, magnitude(b), 1)
        return where(b & mask, where((a ^ b) & sign, (0 - whole) & mask, whole), mask)

    def limited(amount: Any, limit: int) -> Any:
        return where((amount & 0xFFFFFFFF) < limit, amount & 0xFFFFFFFF, limit)

    def shift_right(a: Any, amount: Any) -> Any:
        amount = limited(amount, bits - signed)
        return (((a & mask ^ sign) >> amount) - (sign >> amount)) & mask

    def extract(a: Any, position: Any, length: Any) -> Any:
        length = limited(length & 0xFF, bits)
        field = shift_right(a, position & 0xFF) & ((1 << length) - 1 & MASK64)
        top = where(length, 1 << (length - 1 & 63), 0) if signed else 0
        return ((field ^ top) - top) & mask

    def insert(a: Any, b: Any, position: Any, length: Any) -> Any:
        position = limited(position & 0xFF, bits)
        field = ((1 << limited(length & 0xFF, bits)) - 1 & MASK64) << position & mask
        return b & (field ^ mask) | a << position & field

    def funnel(a: Any, b: Any, amount: Any) -> Any:
        amount = limited(amount, 32) if "clamp" in modifiers else amount & 31
        pair = (b & mask) << 32 | a & mask
        return (pair >> 32 - amount if "l" in modifiers else pair >> amount) & mask

    if name in ("mul", "mad"):
        return _multiply(name, bits, signed, modifiers)
    if name in LOGIC:
        return lambda a, b: LOGIC[name](a, b) & mask
    functions: dict[str, Function] = {
        "mov": lambda a: a & mask,
        "add": lambda a, b: (a + b) & mask,
        "sub": lambda a, b: (a - b) & mask,
        "neg": lambda a: (0 - a) & mask,
        "not": lambda a: a & mask ^ mask,
        "cnot": lambda a: as_bits(a & mask == 0),
        "abs": magnitude,
        "min": lambda a, b: where((a & mask ^ sign) < (b & mask ^ sign), a, b) & mask,
        "max": lambda a, b: where((a & mask ^ sign) > (b & mask ^ sign), a, b) & mask,
        "div": quotient,
        "rem": lambda a, b: where(b & mask, ((a & mask) - (quotient(a, b) * (b & mask) & mask)) & mask, mask),
        "shl": lambda a, amount: a << limited(amount, bits) & mask,
        "shr": shift_right,
        "bfe": extract,
        "bfi": insert,
        "popc": lambda a: as_bits(np.bitwise_count(a & mask)),
        "shf": funnel,
        "slct": lambda a, b, c: where(c & 0x80000000, b, a),
        "lop3": _look_up,
    }
    return None if name == "lop3" and LOGIC.keys() & modifiers else functions.get(name)


def _multiply(name: str, bits: int, signed: bool, modifiers: list[str]) -> Function:
    mask = mask_of(bits * 2 if "wide" in modifiers else bits)
    shift = bits if "hi" in modifiers else 0
    if shift == 64:
        number = (lambda a: to_signed(a, 64)) if signed else int
        return _each(lambda a, b, c=0: ((number(a) * number(b) >> 64) + c) & mask)
    if "wide" in modifiers or shift:
        return lambda a, b, c=0: (
            (((extend(a, bits, signed) * extend(b, bits, signed) & MASK64) >> shift) + c) & mask
        )
    return lambda a, b, c=0: ((a * b & mask) + c) & mask


def _look_up(a: Any, b: Any, c: Any, table: int) -> Any:
    ones, result = 0xFFFFFFFF, a & 0
    for row in range(8):
        if table >> row & 1:
            result = result | (a ^ ones * (~row >> 2 & 1)) & (b ^ ones * (~row >> 1 & 1)) & (
                c ^ ones * (~row & 1)
            )
    return result & ones


def _convert(types: list[str], modifiers: list[str]) -> Function | None:
    if len(types) != 2 or "pack" in modifiers:
        return None
    (to_bits, to_is_signed), (bits, signed) = ((INTEGER_BITS[name], name[0] == "s") for name in types)
    if "sat" not in modifiers:
        return lambda a: extend(extend(a, bits, signed), to_bits, to_is_signed)
    low, high = (-1 << to_bits - 1, mask_of(to_bits - 1)) if to_is_signed else (0, mask_of(to_bits))
    return _each(lambda a: max(low, min(high, to_signed(a, bits) if signed else a & mask_of(bits))) & MASK64)


def _clamped(name: str, bits: int, modifiers: list[str]) -> Function | None:
    functions: dict[str, Function] = {"add": operator.add, "sub": operator.sub, "min": min, "max": max}
    combine = functions.get(name)
    if combine is None:
        return None
    low, high = 0 if "relu" in modifiers else -1 << bits - 1, mask_of(bits - 1)
    return _each(
        lambda a, b: max(low, min(high, combine(to_signed(a, bits), to_signed(b, bits)))) & mask_of(bits)
    )


def _scalar(name: str, bits: int, signed: bool, modifiers: list[str]) -> Function | None:
    """The rare instructions, once for each distinct set of operands."""
    mask = mask_of(bits)

    def number(a: int, width: int = bits) -> int:
        return to_signed(a, width) if signed else a & mask_of(width)

    def find_top(a: int) -> int:
        top = (~number(a) if number(a) < 0 else number(a)).bit_length() - 1
        return 0xFFFFFFFF if top < 0 else bits - 1 - top if "shiftamt" in modifiers else top

    def product24(a: int, b: int, c: int = 0) -> int:
        return ((number(a, 24) * number(b, 24) >> 16 * ("hi" in modifiers)) + c) & mask

    def dot_product(a: int, b: int, c: int) -> int:
        size, skipped = 8 if name == "dp4a" else 16, 16 * ("hi" in modifiers)
        a_signed, b_signed = (kind[0] == "s" for kind in modifiers[-2:])
        terms = (
            extend(a >> size * i, size, a_signed) * extend(b >> skipped + 8 * i, 8, b_signed)
            for i in range(32 // size)
        )
        return (sum(terms) + c) & mask

    def width(count: int) -> int:
        return min(count & mask, 32) if "clamp" in modifiers else count & 31

    functions: dict[str, Function] = {
        "clz": lambda a: bits - (a & mask).bit_length(),
        "bfind": find_top,
        "brev": lambda a: int(f"{a & mask:0{bits}b}"[::-1], 2),
        "sad": lambda a, b, c: (abs(number(a) - number(b)) + c) & mask,
        "mul24": product24,
        "mad24": product24,
        "bmsk": lambda a, b: mask_of(width(b)) << width(a) & mask,
        "szext": lambda a, b: number(a, width(b)) & mask if width(b) else 0,
        "fns": _nth_set_bit,
        "prmt": lambda a, b, c: _permute(
            a, b, _PERMUTE_MODES[modifiers[-1]][c & 3] if len(modifiers) > 1 else c
        ),
        "dp4a": dot_product,
        "dp2a": dot_product,
    }
    return _each(functions[name]) if name in functions else None


def _permute(a: int, b: int, selector: int) -> int:
    pair, result = (b & 0xFFFFFFFF) << 32 | a & 0xFFFFFFFF, 0
    for index in range(4):
        choice = selector >> 4 * index
        byte = pair >> 8 * (choice & 7) & 0xFF
        result |= (0xFF * (byte >> 7) if choice & 8 else byte) << 8 * index
    return result


def _nth_set_bit(bits: int, base: int, offset: int) -> int:
    offset, base = to_signed(offset, 32), base & 31
    positions = range(base, 32) if offset > 0 else range(base, -1, -1) if offset else [base]
    found = [position for position in positions if bits >> position & 1]
    return found[max(abs(offset), 1) - 1] if len(found) >= max(abs(offset), 1) else 0xFFFFFFFF


def _each(function: Function) -> Function:
    def apply(*operands: Any) -> Any:
        if not any(isinstance(operand, np.ndarray) for operand in operands):
            return function(*operands)
        arrays = np.broadcast_arrays(*(np.asarray(operand, np.uint64) for operand in operands))
        keys = np.stack(arrays, axis=-1).reshape(-1, len(arrays))
        _, firsts, which = np.unique(keys.view(f"V{8 * len(arrays)}"), return_index=True, return_inverse=True)
        results = np.array([function(*key) for key in keys[firsts].tolist()], np.uint64)
        return results[which].reshape(arrays[0].shape)

    return apply
