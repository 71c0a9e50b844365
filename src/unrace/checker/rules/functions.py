"""The lane functions on the check's values. Each takes and gives bits: ints or uint64 arrays."""

from functools import cache
from typing import Any

import numpy as np

from unrace.ir.arithmetic import lane_function
from unrace.ir.arithmetic.comparisons import FLOAT_RELATIONS, relation
from unrace.ir.arithmetic.lanes import BOOL, U64, UNSIGNED, DType, LaneFunction, Lanes, constant, read_as
from unrace.ir.integers import INTEGER_BITS, Function, mask_of
from unrace.ir.ops import Operation


@cache
def any_function(operation: Operation) -> Function | None:
    """For an operation with one result. An approximate one may differ from the GPU's in its last bits."""
    function = lane_function(operation) if operation.results == 1 else None
    return function and _on_bits(function, extends=operation.name == "cvt")


def integer_function(operation: Operation) -> Function | None:
    """None if this is not plain integer arithmetic."""
    is_integer = all(name.removesuffix("x2") in INTEGER_BITS for name in operation.types)
    return any_function(operation) if is_integer else None


def float_function(operation: Operation) -> Function | None:
    """None for what is approximate."""
    return None if operation.choice("approx", "full") else any_function(operation)


@cache
def carry_function(operation: Operation) -> Function:
    """Takes the operands, and then whether to give the new carry in place of the result."""
    function = lane_function(operation._replace(modifiers=(*operation.modifiers, "cc")))
    assert function
    parts = [
        _on_bits(LaneFunction(function.takes, lambda *each, part=part: function.compute(*each)[part]))
        for part in (0, 1)
    ]
    return lambda *operands: parts[operands[-1]](*operands[:-1])


@cache
def comparison_function(operation: Operation) -> Function | None:
    """The comparison of a `setp`, without its third operand. None for packed halves."""
    if operation.types[-1].endswith("x2"):
        return None
    name = operation.choice(*FLOAT_RELATIONS)
    return _on_bits(relation(name, operation.types[-1], flushes=operation.has("ftz")))


def _on_bits(function: LaneFunction, *, extends: bool = False) -> Function:
    """With `extends`, a signed result fills all 64 bits, as it would a wider register."""
    takes, compute, integer_bits = function

    @np.errstate(all="ignore")
    def in_numpy(*operands: Any) -> Any:
        result = compute(*(_typed(*pair) for pair in zip(operands, takes, strict=True)))
        bits = result if extends and result.dtype.kind == "i" else read_as(result, UNSIGNED[result.itemsize])
        return bits.astype(U64, copy=False) if bits.ndim else int(bits) & mask_of(64)

    if not integer_bits:
        return in_numpy
    width = 1 if takes[0] is BOOL else 8 * takes[0].itemsize
    mask, operand_mask, sign = mask_of(integer_bits), mask_of(width), (takes[0].kind == "i") << width - 1

    def of_two(a: Any, b: Any) -> Any:
        if type(a) is int and type(b) is int:
            return compute((a & operand_mask ^ sign) - sign, (b & operand_mask ^ sign) - sign) & mask
        return in_numpy(a, b)

    def of_any(*operands: Any) -> Any:
        are_ints = all(type(operand) is int for operand in operands)
        return compute(*operands) & mask if are_ints else in_numpy(*operands)

    return of_two if len(takes) == 2 else of_any


def _typed(bits: Any, dtype: DType) -> Lanes:
    if not isinstance(bits, np.ndarray):
        return constant(int(bits), dtype)
    return read_as(bits & 1 if dtype is BOOL else bits, dtype)
