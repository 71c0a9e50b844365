"""Logic, shifts and bit fields (PTX sections 9.7.1.14 to 9.7.1.22, 9.7.8 and 9.7.9.7).

NumPy shifts by a type's width or more as PTX does: all the bits go.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from unrace.ir.arithmetic.comparisons import LOGIC
from unrace.ir.arithmetic.lanes import (
    BOOL,
    S32,
    U32,
    U64,
    UNSIGNED,
    DType,
    LaneFunction,
    Lanes,
    integer_dtype,
    join,
    one_by_one,
)
from unrace.ir.ops import Operation

_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
_NOT_FOUND = 0xFFFFFFFF


def bit_function(operation: Operation) -> LaneFunction:
    name, dtype = operation.name, integer_dtype(operation.types[0])
    bits = 1 if dtype is BOOL else 8 * dtype.itemsize
    if name in LOGIC:
        return LaneFunction((dtype, dtype), LOGIC[name], bits)
    if name == "lop3":
        return _three_way(operation)
    clamps = operation.has("clamp")
    functions: dict[str, tuple[tuple[DType, ...], Callable[..., Lanes]]] = {
        "not": ((dtype,), operator.invert),
        "cnot": ((dtype,), lambda a: (a == 0).astype(dtype)),
        "shl": ((dtype, U32), lambda a, amount: a << _amount(amount, dtype)),
        "shr": ((dtype, U32), lambda a, amount: a >> _amount(amount, dtype)),
        "shf": ((U32,) * 3, partial(_funnel, operation.has("l"), clamps)),
        "popc": ((dtype,), lambda a: np.bitwise_count(a).astype(U32)),
        "clz": ((dtype,), lambda a: bits - _length(a)),
        "bfind": ((dtype,), partial(_find_top, operation.has("shiftamt"))),
        "brev": ((dtype,), _reverse),
        "bfe": ((dtype, U32, U32), _extract),
        "bfi": ((dtype, dtype, U32, U32), _insert),
        "bmsk": ((U32, U32), lambda at, width: _ones(_width(width, clamps), U32) << _width(at, clamps)),
        "szext": ((dtype, U32), lambda a, width: _extract(a, np.uint32(0), _width(width, clamps))),
        "fns": ((U32, U32, S32), partial(one_by_one, _nth_set_bit, U32)),
        "prmt": ((U32,) * 3, partial(_permute, operation.choice(*_PERMUTE_MODES))),
    }
    return LaneFunction(*functions[name])


def _amount(amount: Lanes, dtype: DType) -> Lanes:
    if not amount.ndim:
        return dtype.type(min(int(amount), 64))
    return amount if dtype is U32 else np.minimum(amount, 64).astype(dtype)


def _width(count: Lanes, clamps: bool) -> Lanes:
    return np.minimum(count, 32) if clamps else count & 31


def _ones(count: Lanes, dtype: DType) -> Lanes:
    return ~(~dtype.type(0) << _amount(count, dtype))


def _funnel(leftward: bool, clamps: bool, low: Lanes, high: Lanes, amount: Lanes) -> Lanes:
    amount = _width(amount, clamps)
    return high << amount | low >> 32 - amount if leftward else high << 32 - amount | low >> amount


def _length(value: Lanes) -> Lanes:
    """The position of the highest set bit, plus one."""
    for shift in (1, 2, 4, 8, 16, 32):
        value = value | value >> shift
    return np.bitwise_count(value).astype(U32)


def _find_top(as_shift: bool, value: Lanes) -> Lanes:
    length = _length(np.where(value < 0, ~value, value))
    position = 8 * value.dtype.itemsize - length if as_shift else length - np.uint32(1)
    return np.where(length == 0, np.uint32(_NOT_FOUND), position)


def _reverse(value: Lanes) -> Lanes:
    everything = (1 << 8 * value.dtype.itemsize) - 1
    for shift in (1, 2, 4):
        lower = everything // ((1 << shift) + 1)
        value = value >> shift & lower | (value & lower) << shift
    return value.byteswap()


def _field_operand(operand: Lanes, value: Lanes) -> Lanes:
    """The manual takes the low 8 bits. On 64-bit values an H200 takes them all."""
    return operand if value.itemsize == 8 else operand & 0xFF


def _extract(value: Lanes, position: Lanes, length: Lanes) -> Lanes:
    dtype, length = value.dtype, _field_operand(length, value)
    shifted = value >> _amount(_field_operand(position, value), dtype)
    if dtype.kind == "u":
        return shifted & _ones(length, dtype)
    spare = np.maximum(8 * dtype.itemsize - _amount(length, dtype), 0)
    return (shifted << spare >> spare).view(UNSIGNED[dtype.itemsize])


def _insert(field: Lanes, into: Lanes, position: Lanes, length: Lanes) -> Lanes:
    position = _amount(_field_operand(position, into), into.dtype)
    covered = _ones(_field_operand(length, into), into.dtype) << position
    return into & ~covered | field << position & covered


def _nth_set_bit(bits: int, base: int, offset: int) -> int:
    if offset == -1 << 31:  # as on an H200
        return 0
    base &= 31
    positions = range(base, 32) if offset > 0 else range(base, -1, -1) if offset else [base]
    found = [position for position in positions if bits >> position & 1]
    return found[max(abs(offset), 1) - 1] if len(found) >= max(abs(offset), 1) else _NOT_FOUND


def _permute(mode: str, a: Lanes, b: Lanes, selector: Lanes) -> Lanes:
    if mode:
        selector = np.array(_PERMUTE_MODES[mode], U32)[selector & 3]
    if not selector.ndim and not selector & 0x8888:
        return _move_bytes(a, b, int(selector))
    pair, bytes_out = join(a, b), []
    for index in range(4):
        choice = selector >> 4 * index
        byte = (pair >> (8 * (choice & 7)).astype(U64)).astype(np.uint8)
        bytes_out.append(np.where(choice & 8, (byte >> 7) * np.uint8(0xFF), byte))
    return join(*bytes_out)


def _move_bytes(a: Lanes, b: Lanes, selector: int) -> Lanes:
    """Bytes that move the same distance from the same register move together."""
    masks: dict[tuple[int, int], int] = {}
    for index in range(4):
        register, place = divmod(selector >> 4 * index & 7, 4)
        move = register, 8 * (index - place)
        masks[move] = masks.get(move, 0) | 0xFF << 8 * index
    return reduce(
        operator.or_,
        (
            ((a, b)[register] << shift if shift > 0 else (a, b)[register] >> -shift) & mask
            for (register, shift), mask in masks.items()
        ),
    )


def _three_way(operation: Operation) -> LaneFunction:
    def look_up(a: Lanes, b: Lanes, c: Lanes, table: Lanes) -> Lanes:
        by_c = (np.uint32(0), ~c, c, ~np.uint32(0))
        rows = [by_c[int(table) >> 2 * index & 3] for index in range(4)]
        return a & (b & rows[3] | ~b & rows[2]) | ~a & (b & rows[1] | ~b & rows[0])

    logic = LOGIC.get(operation.choice(*LOGIC))
    if logic is None:
        return LaneFunction((U32,) * 4, look_up)
    return LaneFunction(
        (*[U32] * 4, BOOL), lambda *each: (result := look_up(*each[:4]), logic(result != 0, each[4]))
    )
