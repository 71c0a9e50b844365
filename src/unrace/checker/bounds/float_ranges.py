"""The range of a float that is clamped and scaled on its way to becoming an index."""

import math

import numpy as np

from unrace.checker.bounds.remainders import Range
from unrace.checker.values import Unknown, Value
from unrace.ir.integers import INTEGER_BITS
from unrace.ir.ops import Operation

_ANY = (-math.inf, math.inf)
_MAX_DEPTH = 8
_EXACT_INTEGERS = 1 << 24
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def rounded(ends: tuple[float, float], conversion: Operation) -> tuple[float, float]:
    low, high = _ROUNDINGS[conversion.choice(*_ROUNDINGS) or "rzi"](ends).tolist()
    return low, high


def float_range(value: Value, type_name: str, range_of: Range, depth: int = 0) -> tuple[float, float]:
    """A float with no bound on either side may also be NaN, which `min` and `max` pass over."""
    if type_name in INTEGER_BITS:
        low, high = range_of(value, type_name)
        return (low, high) if max(-low, high) < _EXACT_INTEGERS else _ANY
    if type_name != "f32" or depth > _MAX_DEPTH:
        return _ANY
    if isinstance(value, int):
        number = float(np.uint32(value & 0xFFFFFFFF).view(np.float32))
        return (number, number) if math.isfinite(number) else _ANY
    if not isinstance(value, Unknown) or not value.formula or value.formula.operation.types[:1] != ("f32",):
        return _ANY
    operation = value.formula.operation
    if operation.has("sat"):
        return 0.0, 1.0
    if operation.name == "cvt":
        ends = float_range(value.formula.operands[0], operation.types[1], range_of, depth + 1)
        return rounded(ends, operation) if operation.choice(*_ROUNDINGS) else ends
    if len(value.formula.operands) < 2 or not set(operation.modifiers) <= {"rn", "ftz"}:
        return _ANY
    ranges = [float_range(operand, type_name, range_of, depth + 1) for operand in value.formula.operands]
    lows, highs = zip(*ranges, strict=True)
    if operation.name in ("min", "max"):
        pick = min if operation.name == "min" else max
        return pick(lows), pick(highs)
    if operation.name not in ("add", "mul", "fma") or not all(map(math.isfinite, lows + highs)):
        return _ANY
    terms = [a + b if operation.name == "add" else a * b for a in ranges[0] for b in ranges[1]]
    with np.errstate(over="ignore"):
        low, high = np.array([min(terms) + sum(lows[2:]), max(terms) + sum(highs[2:])], np.float32).tolist()
    return low, high
