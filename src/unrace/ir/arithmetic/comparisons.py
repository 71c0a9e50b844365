"""Comparison and selection (PTX sections 9.7.3.1, 9.7.6 and 9.7.7)."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from unrace.ir.arithmetic.formats import FORMATS
from unrace.ir.arithmetic.lanes import (
    BOOL,
    U16,
    U32,
    UNSIGNED,
    LaneFunction,
    Lanes,
    integer_dtype,
    join,
    split,
)
from unrace.ir.ops import Operation

LOGIC: dict[str, Callable[[Any, Any], Any]] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
INTEGER_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
} | {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
FLOAT_RELATIONS = INTEGER_RELATIONS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_ONES = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}


def relation(name: str, type_name: str, *, flushes: bool = False) -> LaneFunction:
    """Whether two values of a type that is not packed stand in this relation."""
    number = FORMATS.get(type_name)
    if number is None:
        return LaneFunction((integer_dtype(type_name),) * 2, INTEGER_RELATIONS[name], 1)
    holds = FLOAT_RELATIONS[name]
    compare = (lambda a, b: holds(number.flush(a), number.flush(b))) if flushes else holds
    if number.bits == 16:
        return LaneFunction((U16, U16), lambda a, b: compare(number.decode(a), number.decode(b)))
    return LaneFunction((number.number,) * 2, compare)


def comparison(operation: Operation) -> LaneFunction:
    """setp and set."""
    source, logic = operation.types[-1], LOGIC.get(operation.choice(*LOGIC))
    is_pair = source.endswith("x2")
    single = relation(
        operation.choice(*FLOAT_RELATIONS), source.removesuffix("x2"), flushes=operation.has("ftz")
    )
    if operation.name == "setp" and not logic and operation.results == 1 and not is_pair:
        return single

    def flags(a: Lanes, b: Lanes, *third: Lanes) -> tuple[Lanes, ...]:
        if is_pair:
            both = tuple(map(single.compute, split(a, 2), split(b, 2)))
        else:
            both = (holds := single.compute(a, b), ~holds)
        return tuple(logic(flag, *third) for flag in both) if logic else both

    takes = (*((U32, U32) if is_pair else single.takes), BOOL)[: operation.arity]
    if operation.name == "setp":
        return LaneFunction(takes, flags if operation.results == 2 else lambda *each: flags(*each)[0])
    target = operation.types[0].removesuffix("x2")
    dtype = U16 if is_pair or target.endswith("16") else U32
    true = dtype.type(_ONES.get(target, np.iinfo(dtype).max))
    if is_pair:
        return LaneFunction(takes, lambda *each: join(*(flag * true for flag in flags(*each))))
    return LaneFunction(takes, lambda *each: flags(*each)[0] * true)


def selection(operation: Operation) -> LaneFunction:
    """selp and slct."""
    dtype = UNSIGNED[int(operation.types[0][1:]) // 8]
    if operation.name == "selp":
        return LaneFunction((dtype, dtype, BOOL), lambda a, b, chosen: np.where(chosen, a, b))
    test = relation("ge", operation.types[1], flushes=operation.has("ftz"))
    zero = test.takes[0].type(0)
    return LaneFunction((dtype, dtype, test.takes[0]), lambda a, b, c: np.where(test.compute(c, zero), a, b))


def classification(operation: Operation) -> LaneFunction:
    """testp. Zero counts as normal."""
    number = FORMATS[operation.types[0]]

    def is_subnormal(a: Lanes) -> Lanes:
        return (a != 0) & (np.abs(a) < 2.0**number.least_exponent)

    tests: dict[str, Callable[[Lanes], Lanes]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: a == a,
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ~is_subnormal(a),
        "subnormal": is_subnormal,
    }
    return LaneFunction((number.number,), tests[operation.choice(*tests)])
