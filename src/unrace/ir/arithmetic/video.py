"""The video instructions (PTX section 9.7.18)."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from unrace.ir.arithmetic.comparisons import INTEGER_RELATIONS
from unrace.ir.arithmetic.lanes import S64, U32, LaneFunction, Lanes, one_by_one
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


def video_function(operation: Operation) -> LaneFunction:
    stem = operation.name[1:].rstrip("24")
    signed = [type_name == "s32" for type_name in ("u32", *operation.types)[-3:]]
    if stem == "mad":
        return LaneFunction((U32,) * 3, partial(one_by_one, partial(_multiply_add, operation, signed), U32))
    primary = _PRIMARY.get(stem) or INTEGER_RELATIONS[operation.choice(*INTEGER_RELATIONS)]
    compute = partial(_packed if operation.name[-1] in "24" else _scalar, operation, primary, signed)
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
    target, from_a, from_b = map(_place, (*operation.selectors, "", "", "")[:3])
    a, b = _field(a, *from_a, signed[1]), _field(b, *from_b, signed[2])
    if mode := operation.choice("clamp", "wrap"):
        b = np.minimum(b, 32) if mode == "clamp" else b & 31
    result = _field(primary(a, b).astype(S64), 0, 34, True)
    if operation.has("sat"):
        result = _clamp(result, target[1], signed[0])
    if second := operation.choice("add", "min", "max"):
        return _PRIMARY[second](result, _field(c, 0, 32, signed[0]))
    return _merge(c, result, *target)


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


def _multiply_add(operation: Operation, signed: list[bool], a: int, b: int, c: int) -> int:
    _, from_a, from_b = map(_place, (*operation.selectors, "", "", "")[:3])
    is_signed = signed[1] or signed[2]
    total = _field(a, *from_a, signed[1]) * _field(b, *from_b, signed[2]) + _field(c, 0, 32, is_signed)
    total = total + (operation.has("po")) >> int(operation.choice("shr7", "shr15")[3:] or 0)
    if operation.has("sat"):
        low = -is_signed << 31
        total = max(low, min(total, low + 0xFFFFFFFF))
    return total & 0xFFFFFFFF
