"""The video instructions (PTX section 9.7.18)."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from unrace.ir.arithmetic.comparisons import INTEGER_RELATIONS
from unrace.ir.arithmetic.lanes import S64, U32, LaneFunction, Lanes
from unrace.ir.ops import Operation

_PRIMARY: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "add": operator.add,
    "sub": operator.sub,
    "absdiff": lambda a, b: np.abs(a - b),
    "avrg": lambda a, b: a + b + (a + b >= 0) >> 1,
    "min": np.minimum,
    "max": np.maximum,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
_WHOLE = {2: ("h10", "h10", "h32"), 4: ("b3210", "b3210", "b7654")}


def video_function(operation: Operation) -> LaneFunction | None:
    """None for the scalar forms in which an H200 does not do what the manual says."""
    stem, is_packed = operation.name[1:].rstrip("24"), operation.name[-1] in "24"
    merges = any(operation.selectors[:1])
    if not is_packed and (stem == "mad" or merges or operation.choice("sat", "min", "max")):
        return None
    signed = [type_name == "s32" for type_name in ("u32", *operation.types)[-3:]]
    primary = _PRIMARY.get(stem) or INTEGER_RELATIONS[operation.choice(*INTEGER_RELATIONS)]
    compute = partial(_packed if is_packed else _scalar, operation, primary, signed)
    return LaneFunction(
        (U32,) * operation.arity, lambda *each: compute(*(value.astype(S64) for value in each)).astype(U32)
    )


def _place(selector: str) -> tuple[int, int]:
    """The first bit and the width of the part that a selector names."""
    width = {"b": 8, "h": 16}[selector[0]] if selector else 32
    return width * int(selector[1:] or 0), width


def _field(value: Lanes, first: int, width: int, signed: bool) -> Lanes:
    sign = signed << width - 1
    return (value >> first & (1 << width) - 1 ^ sign) - sign


def _clamp(value: Lanes, width: int, signed: bool) -> Lanes:
    low = -signed << width - 1
    return np.clip(value, low, low + (1 << width) - 1)


def _merge(into: Lanes, value: Lanes, first: int, width: int) -> Lanes:
    covered = (1 << width) - 1 << first
    return into & ~covered | value << first & covered


def _scalar(
    operation: Operation, primary: Callable[..., Lanes], signed: list[bool], a: Lanes, b: Lanes, c: Lanes = 0
) -> Lanes:
    _, from_a, from_b = map(_place, (*operation.selectors, "", "", "")[:3])
    a, b = _field(a, *from_a, signed[1]), _field(b, *from_b, signed[2])
    if mode := operation.choice("clamp", "wrap"):
        b = np.minimum(b, 32) if mode == "clamp" else b & 31
    return primary(a, b).astype(S64) + (c if operation.has("add") else 0)


def _packed(
    operation: Operation, primary: Callable[..., Lanes], signed: list[bool], a: Lanes, b: Lanes, c: Lanes
) -> Lanes:
    count = int(operation.name[-1])
    width, pair = 32 // count, b << 32 | a
    given = (*operation.selectors, "", "", "")
    written, from_a, from_b = (given[index] or _WHOLE[count][index] for index in range(3))
    for index in map(int, written[1:]):
        left = _field(pair, width * int(from_a[-1 - index]), width, signed[1])
        right = _field(pair, width * int(from_b[-1 - index]), width, signed[2])
        result = primary(left, right).astype(S64)
        if operation.has("sat"):
            result = _clamp(result, width, signed[0])
        c = c + result if operation.has("add") else _merge(c, result, width * index, width)
    return c
