"""Marks on the bytes that come from some source: taint tracking, thread by thread.

A byte's mark is 0, or the number of its source. SURE is set where the byte does depend on the source, and
clear where it only may. Where several meet, the greatest stays.
"""

from functools import reduce

import numpy as np

from unrace.checker.rules.functions import any_function
from unrace.checker.values import Array
from unrace.ir import ops
from unrace.ir.integers import INTEGER_BITS, mask_of

SURE = 0x80
EVERY_BYTE = 0x0101_0101_0101_0101
_BYTE_AMOUNTS = {"shl": slice(1, 2), "shr": slice(1, 2), "bfe": slice(1, 3), "bfi": slice(2, 4)}


class Marks:
    rows = 1

    def constant(self, values: Array) -> Array:
        return np.zeros_like(values[:1])

    input = constant

    def combine(self, *arrays: Array, salt: int | Array = 0) -> Array:
        return reduce(np.maximum, map(greatest, arrays), np.zeros_like(salt, np.uint64)) * EVERY_BYTE

    def fold(self, array: Array) -> Array:
        return (array if array.dtype == np.uint8 else greatest(array)).max(axis=-1).astype(
            np.uint64
        ) * EVERY_BYTE

    def loosen(self, array: Array) -> Array:
        return array & (SURE - 1 if array.dtype == np.uint8 else (SURE - 1) * EVERY_BYTE)

    def choose(self, condition: Array, chosen: Array, other: Array) -> Array:
        """Data may be what keeps a marked side from being chosen."""
        either = _bytewise(np.maximum, self.loosen(chosen), self.loosen(other))
        return _bytewise(np.maximum, self.combine(condition), either, _bytewise(np.minimum, chosen, other))

    def compute(
        self, operation: ops.Operation, operands: list[Array], known: list[Array | None]
    ) -> list[Array]:
        name, kind = operation.name, (*operation.types[-1:], "")[0]
        if name == "selp":
            return [self.choose(operands[2], *operands[:2])]
        if name in ("and", "or") and (kept := _kept_bytes(name, kind, known)) is not None:
            return [_bytewise(np.maximum, *operands) & kept]
        if name in ("and", "or", "xor", "not", "lop3") and kind != "pred":
            return [_bytewise(np.maximum, *operands)] * operation.results
        if (moved := _moved(operation, operands, known)) is not None:
            return [moved]
        if name == "cvt" and operation.types[0].endswith("16x2") and len(operands) == 2:
            high, low = (self.combine(each & mask_of(32)) & mask_of(16) for each in operands)
            return [low | high << 16]
        if kind.endswith("16x2") and name not in ("cvt", "setp"):
            low, high = (
                self.combine(*(each & half for each in operands)) & half for half in (0xFFFF, 0xFFFF0000)
            )
            return [low | high]
        width = mask_of(INTEGER_BITS.get("b" + kind.lstrip("bsuf"), 64) if name in ("cvt", "setp") else 64)
        return [self.combine(*(each & width for each in operands))] * operation.results


def greatest(marks: Array) -> Array:
    """Of each word's bytes."""
    return _split(marks).max(axis=-1).astype(np.uint64)


def _split(marks: Array) -> Array:
    return np.ascontiguousarray(marks)[..., None].view(np.uint8)


def _bytewise(function: np.ufunc, *arrays: Array) -> Array:
    return reduce(function, map(_split, np.broadcast_arrays(*arrays))).view(np.uint64)[..., 0]


def _kept_bytes(name: str, kind: str, known: list[Array | None]) -> Array | None:
    """Those that a known operand of `and` or `or` does not settle by itself."""
    mask = next((each for each in known if each is not None), None)
    if mask is None:
        return None
    if kind == "pred":
        return ((mask & 1) == (name == "and")).astype(np.uint64) * mask_of(64)
    return ((_split(mask) != (0 if name == "and" else 0xFF)) * np.uint8(0xFF)).view(np.uint64)[..., 0]


def _moved(operation: ops.Operation, operands: list[Array], known: list[Array | None]) -> Array | None:
    """An operation that moves whole bytes moves their marks alike."""
    name, amounts = operation.name, _BYTE_AMOUNTS.get(operation.name, slice(2, 3))
    given = known[amounts]
    if name not in (*_BYTE_AMOUNTS, "prmt") or operation.types[0][0] == "s" or any(a is None for a in given):
        return None
    numbers = [each for each in given if each is not None]
    if any((each & (0x8888 if name == "prmt" else 7)).any() for each in numbers):
        return None
    function = any_function(operation)
    return function and np.asarray(function(*operands[: amounts.start], *numbers), np.uint64)
