"""What a lane function takes and gives: NumPy arrays or scalars, one element for each thread.

A value's dtype says how it widens: a signed one is sign-extended into a wider register, any other
zero-extended. A float32 value is the result of arithmetic, whose NaN has one bit pattern on the GPU and many
on a CPU, so it is made canonical when it is read as bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Lanes = Any  # an array or a NumPy scalar; NumPy's stubs cannot follow dtypes that are chosen at run time
DType = np.dtype[Any]

BOOL, F32, F64 = np.dtype(np.bool_), np.dtype(np.float32), np.dtype(np.float64)
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
S8, S16, S32, S64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
UNSIGNED = {1: U8, 2: U16, 4: U32, 8: U64}
SIGNED = {1: S8, 2: S16, 4: S32, 8: S64}
_CANONICAL_NAN = np.uint32(0x7FFFFFFF)


class LaneFunction(NamedTuple):
    """`compute` takes one value of each dtype in `takes`, and gives a tuple if there are several results.

    If `integer_bits` is not 0, it also works on Python integers, and that many low bits are the result.
    """

    takes: tuple[DType, ...]
    compute: Callable[..., Any]
    integer_bits: int = 0


def integer_dtype(type_name: str) -> DType:
    """int32 for s32, uint16 for b16, bool for pred."""
    if type_name == "pred":
        return BOOL
    return (SIGNED if type_name[0] == "s" else UNSIGNED)[int(type_name[1:]) // 8]


def read_as(value: Lanes, dtype: DType) -> Lanes:
    """The bits of a register, as an instruction of this type reads them."""
    held = value.dtype
    if held is dtype:
        return value
    if held is F32:
        is_nan = value != value
        value, held = value.view(U32), U32
        if np.count_nonzero(is_nan):
            value = np.where(is_nan, _CANONICAL_NAN, value)
    elif held is F64:
        value, held = value.view(U64), U64
    if dtype is BOOL or held is BOOL:
        return value.astype(dtype)
    if held.itemsize != dtype.itemsize:
        value = value.astype(UNSIGNED[dtype.itemsize])
    return value if value.dtype is dtype else value.view(dtype)


def constant(bits: int, dtype: DType) -> Lanes:
    if dtype is BOOL:
        return np.bool_(bits & 1)
    width = 8 * dtype.itemsize
    bits &= (1 << width) - 1
    if dtype.kind == "f":
        return UNSIGNED[dtype.itemsize].type(bits).view(dtype)
    return dtype.type(bits - (bits >> width - 1 << width) if dtype.kind == "i" else bits)


def select(condition: Lanes, chosen: Lanes, other: Lanes) -> Lanes:
    """Chooses between the contents of two registers, whatever their dtypes."""
    if chosen.dtype is not other.dtype:
        first, second = chosen.dtype, other.dtype
        is_extended = first.kind == "i" or second.kind == "i"
        common = U64 if is_extended else UNSIGNED[max(first.itemsize, second.itemsize)]
        chosen, other = read_as(chosen, common), read_as(other, common)
    return np.where(condition, chosen, other)


def split(packed: Lanes, pieces: int) -> list[Lanes]:
    """The equal parts of an unsigned value, lowest first."""
    size = packed.dtype.itemsize // pieces
    part = UNSIGNED[size]
    return [(packed >> 8 * size * index if index else packed).astype(part) for index in range(pieces)]


def join(*pieces: Lanes) -> Lanes:
    """The inverse of `split`."""
    size = pieces[0].dtype.itemsize
    whole = UNSIGNED[size * len(pieces)]
    packed = pieces[0].astype(whole)
    for index, piece in enumerate(pieces[1:], 1):
        packed = packed | piece.astype(whole) << 8 * size * index
    return packed


def in_pairs(single: LaneFunction) -> LaneFunction:
    """The same function on both halves of registers that are twice as wide."""
    takes, compute = single.takes, single.compute
    half = UNSIGNED[takes[0].itemsize]

    def both(*packed: Lanes) -> Lanes:
        halves = zip(*(split(each, 2) for each in packed), strict=True)
        return join(*(read_as(compute(*map(read_as, operands, takes)), half) for operands in halves))

    return LaneFunction((UNSIGNED[2 * half.itemsize],) * len(takes), both)


def one_by_one(function: Callable[..., Any], result: DType, *operands: Lanes) -> Lanes:
    """For what is too rare to need arrays: `function` takes Python numbers."""
    arrays = np.broadcast_arrays(*operands)
    results = [function(*each) for each in zip(*(array.ravel().tolist() for array in arrays), strict=True)]
    return np.array(results, result).reshape(arrays[0].shape)[()]
