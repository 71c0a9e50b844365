"""Numbers that stand for unknown values, so that two values can be compared: value numbering, thread by
thread.

A known value stands for itself. An unknown one has several rows, each one way of reading the unknown:

- STRICT rows hash how it was computed. Equal hashes prove equal values, short of a collision.
- SAMPLE rows also run comparisons and selects on the hashes as if they were data. A difference there shows
  that some data makes the values differ, but for identities of float arithmetic.
- REAL rows hold floats near 1, and compute with them. Values that are close there differ only by rounding.
"""

import zlib
from functools import cache, reduce
from itertools import combinations
from typing import Any

import numpy as np

from unrace.checker.rules.functions import any_function, comparison_function
from unrace.checker.values import Array
from unrace.ir import ops
from unrace.ir.integers import INTEGER_BITS, mask_of

STRICT, SAMPLE, REAL = slice(0, 2), slice(2, 6), slice(6, 8)
_COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "xor")
_KEEP_APART = ("add", "sub", "neg", "not", "xor")
_MOVE_BITS = ("and", "or", "shl", "shr", "shf", "bfe", "bfi", "prmt", "lop3", "cvt")
_DECIDE = ("setp", "min", "max")
_ON_ADDRESSES = ("cvta", "mapa")
_FEWEST_BITS = 6  # a hash that keeps fewer would collide too often
_MANTISSAS, _NEAR_ONE = (
    0x00FF_00FF_00FF_00FF,
    0x3F00_3F00_3F00_3F00,
)  # in every float format of 16 bits or more
# As arrays, which NumPy need not convert at each use. With only the kept bits, no float is a NaN.
_FIRST_SHIFT, _LAST_SHIFT, _FACTOR, _ADDEND, _KEPT_BITS = (
    np.array(each, np.uint64)
    for each in (31, 29, 0x9E3779B97F4A7C15, 0x632BE59BD9B4E019, 0xBFFF_BFFF_BFFF_BFFF)
)


class Numbers:
    """With `strict_only` it is four times as fast, and can only prove values equal."""

    def __init__(self, *, strict_only: bool = False) -> None:
        self.rows = STRICT.stop if strict_only else REAL.stop
        self._salts = mix(np.arange(self.rows, dtype=np.uint64))[:, None]

    def constant(self, values: Array) -> Array:
        return values

    def input(self, names: Array) -> Array:
        return self.combine(names)

    def combine(self, *arrays: Array, salt: int | Array = 0) -> Array:
        first, *others = arrays
        digest = mix(first + self._salts.reshape(-1, *[1] * (first.ndim - 1)), *others, salt)
        if self.rows > REAL.start:
            digest[REAL] = digest[REAL] & _MANTISSAS | _NEAR_ONE
        return digest

    def fold(self, array: Array) -> Array:
        places = mix(np.arange(array.shape[-1], dtype=np.uint64))
        return mix(array.astype(np.uint64, copy=False) + places).sum(axis=-1, dtype=np.uint64)

    def loosen(self, array: Array) -> Array:
        return array

    def choose(self, condition: Array, chosen: Array, other: Array) -> Array:
        real = np.where(condition & 1, chosen, other)
        if len(condition) == 1:
            return real
        is_settled = _is_known(condition) | (chosen == other)[STRICT].all(axis=0)
        real[STRICT] = np.where(is_settled, real[STRICT], self.combine(condition, chosen, other)[STRICT])
        return real

    def compute(
        self, operation: ops.Operation, operands: list[Array], known: list[Array | None]
    ) -> list[Array]:
        name = operation.name
        if name == "selp":
            bits = mask_of(_width(operation.types[-1]))
            return [self.choose(operands[2], operands[0] & bits, operands[1] & bits) & bits]
        if name == "cvta" and operation.space in ("global", "const"):
            return operands
        function = _function(operation)
        if function and all(len(operand) == 1 for operand in operands):
            return [_run(function, operation, operands)]
        if name == "fma" and set(operation.modifiers) <= {"rn", "ftz"}:
            # A compiler fuses the one product of a replicated sum in one lane, and the other in the next.
            product = self.compute(operation._replace(name="mul", arity=2), operands[:2], known)
            return self.compute(operation._replace(name="add", arity=2), [*product, operands[2]], known)
        if name in ("min", "max") and len(operands) == 2 and operands[0] is operands[1]:
            return operands[:1]  # how AMD's compiler quiets a NaN
        if not function:
            digest = self._digest(operation, operands)
            return [digest] if operation.results == 1 else self._several(operation, digest)
        if _is_integer(operation) and _keeps_apart(operation, operands):
            return [_run(function, operation, operands)]
        return [self._interpret(operation, function, operands)]

    def _interpret(self, operation: ops.Operation, function: Any, operands: list[Array]) -> Array:
        name, is_logic = operation.name, operation.types == ("pred",)
        digest, is_real = self._digest(operation, operands), reduce(np.logical_and, map(_is_known, operands))
        moves_bits = _is_integer(operation) and name in _MOVE_BITS and not is_logic
        decides = is_logic or (name in _DECIDE and all(len(operand) > 1 for operand in operands))
        if self.rows > REAL.start and not (_is_integer(operation) or name == "setp"):
            digest[REAL] = _run(function, operation, [each[-2:] for each in operands])
        if not (moves_bits or is_logic or (decides and self.rows > SAMPLE.start) or is_real.any()):
            return digest
        real = np.broadcast_to(_run(function, operation, operands), digest.shape)
        if moves_bits:
            is_real = is_real | self._keeps_bits(operation, function, operands)
        if is_logic and name in ("and", "or"):
            for flag, other in (operands, operands[::-1]):
                is_neutral = _is_known(flag) & (flag[0] == (name == "and"))
                digest, is_real = np.where(is_neutral, other, digest), is_real | _is_known(flag) & ~is_neutral
        elif is_logic:
            digest = reduce(np.bitwise_xor, operands) ^ (name == "not")
        if moves_bits and name in ("and", "or", "lop3"):  # Hashes that overlap would wear each other down.
            varying = combinations([each[0] ^ each[1 % len(each)] for each in operands], 2)
            real = np.where(reduce(np.bitwise_or, (a & b for a, b in varying)), digest, real)
        if decides or moves_bits:
            digest[SAMPLE.start :] = real[SAMPLE.start :]
        return np.where(is_real, real, digest)

    def _keeps_bits(self, operation: ops.Operation, function: Any, operands: list[Array]) -> Array:
        """Where the result takes a byte's worth of the unknown operands' bits, or none."""
        probes = [each[:1] if len(each) == 1 else each[:1] ^ _PROBES * ~_is_known(each) for each in operands]
        results = _run(function, operation, probes)
        changed = np.bitwise_count(np.bitwise_or.reduce(results ^ results[0]))
        keeps: Array = (changed >= _FEWEST_BITS) | (changed == 0)
        return keeps & _is_known(operands[-1]) if operation.name[:2] == "sh" else keeps

    def _digest(self, operation: ops.Operation, operands: list[Array]) -> Array:
        """Packed arithmetic works on each half alone, and gives what the plain instruction would."""
        name, kinds = operation.name, operation.types or ("b64",)
        single = tuple(kind.removesuffix("x2") for kind in kinds)
        modifiers = [each for each in operation.modifiers if each != "rn"]
        salt = zlib.crc32(repr((name, single, modifiers, operation.selectors)).encode())
        width, taken = (
            _width(single[0]) << operation.has("wide"),
            mask_of(max(map(_width, single)) << operation.has("wide")),
        )
        if name in _ON_ADDRESSES or not operation.types:
            return self.combine(*operands, salt=salt)
        if name == "setp" or kinds == ("pred",):
            ordered = _ordered(name, [operand & taken for operand in operands])
            return self._flag(self.combine(*ordered, salt=salt))
        if single[0] == kinds[0]:
            taken = mask_of(64) if name == "cvt" and kinds != single else taken
            return self.combine(*_ordered(name, [each & taken for each in operands]), salt=salt) & mask_of(
                width
            )
        if name == "cvt" and kinds[1] == "f32":
            halves = [[operand & mask_of(32)] for operand in operands[1::-1]]
        else:
            source = _width(single[-1])
            halves = [[operand >> shift & mask_of(source) for operand in operands] for shift in (0, source)]
        low, high = (self.combine(*_ordered(name, half), salt=salt) & mask_of(width) for half in halves)
        return low | high << width

    def _flag(self, digest: Array) -> Array:
        digest[SAMPLE.start :] = digest[SAMPLE.start :] >> 7 & 1
        return digest

    def _several(self, operation: ops.Operation, digest: Array) -> list[Array]:
        results = [self.combine(digest, salt=index) for index in range(operation.results)]
        return [self._flag(each) for each in results] if operation.name == "setp" else results


_PROBES = np.array([[0], [mask_of(64)], [0x5555_5555_5555_5555], [0x3C3C_C3C3_0F0F_F0F0]], np.uint64)


def mix(first: Array, *others: Any) -> Array:
    digest = _stir(first)
    for other in others:
        digest = _stir(digest + other)
    digest &= _KEPT_BITS
    return digest


def _stir(bits: Array) -> Array:
    stirred = bits >> _FIRST_SHIFT
    stirred ^= bits
    stirred *= _FACTOR
    stirred += _ADDEND
    stirred ^= stirred >> _LAST_SHIFT
    return stirred


def _keeps_apart(operation: ops.Operation, operands: list[Array]) -> bool:
    """Whether the real result on hashes is as good as a hash. A long product of them would tend to zero."""
    if operation.name in ("mul", "mad"):
        return min(map(len, operands[:2])) == 1
    return operation.name in _KEEP_APART and operation.types != ("pred",)


def _is_known(number: Array) -> Array:
    """For each thread."""
    return (number == number[0]).all(axis=0)


def _is_integer(operation: ops.Operation) -> bool:
    return INTEGER_BITS.keys() >= set(operation.types) and not operation.has("sat")


def _ordered(name: str, operands: list[Array]) -> list[Array]:
    if name in _COMMUTATIVE and len(operands) == 2:
        return [np.minimum(*operands), np.maximum(*operands)]
    return operands


@cache
def _width(type_name: str) -> int:
    digits = type_name.lstrip("bsuft")
    return 64 if type_name == "pred" else int(digits) if digits.isdigit() else 8


@cache
def _function(operation: ops.Operation) -> Any:
    if operation.name == "setp":
        return comparison_function(operation) if (operation.arity, operation.results) == (2, 1) else None
    return any_function(operation) if operation.types and not operation.name.startswith("<") else None


def _run(function: Any, operation: ops.Operation, operands: list[Array]) -> Array:
    """An operand that is one constant goes in as an integer, as a table or a selector must."""
    first, *others = operands
    rest = (int(each[0, 0]) if len(each) == 1 and (each == each[0, 0]).all() else each for each in others)
    return np.asarray(function(first, *rest), np.uint64)
