"""Float instructions with an exactly specified result, for the kernels that compute an index with them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from unrace.ir.integers import COMPARISONS, INTEGER_BITS, Function, extend

_FLOATS = {"f16": (np.float16, np.uint16), "f64": (np.float64, np.uint64)}
_FLOATS |= dict.fromkeys(("f32", "bf16"), (np.float32, np.uint32))
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_EXACT: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
}


@cache
def float_operation(opcode: str) -> Function | None:
    """None for what is approximate, or rounds other than to nearest."""
    name, *modifiers = opcode.split(".")
    if not modifiers or not set(modifiers) <= {"rn", "ftz", *_FLOATS, *_ROUNDINGS, *INTEGER_BITS}:
        return None
    source = modifiers[-1]
    if name == "cvt":
        rounding: Function = next((_ROUNDINGS[part] for part in modifiers if part in _ROUNDINGS), np.asarray)
        return _on_bits(rounding, source, modifiers[-2])
    if source not in _FLOATS:
        return None
    if name == "fma" and source == "f32":
        return _on_bits(lambda a, b, c: a.astype(np.float64) * b + c, source, source)
    return _on_bits(_EXACT[name], source, source) if name in _EXACT else None


def float_comparison(name: str, type_name: str) -> Function | None:
    if type_name not in _FLOATS or name.removesuffix("u") not in ("nan", "num", *COMPARISONS):
        return None

    def compare(a: Any, b: Any) -> Any:
        ordered = COMPARISONS[name[:2]](a, b) if name[:2] in COMPARISONS else name == "num"
        return np.where(np.isnan(a) | np.isnan(b), name.endswith(("u", "nan")), ordered)

    return _on_bits(compare, type_name, "u32")


def _on_bits(function: Callable[..., Any], source: str, result: str) -> Function | None:
    if not {source, result} <= {*_FLOATS, *INTEGER_BITS}:
        return None

    def apply(*operands: Any) -> Any:
        with np.errstate(all="ignore"):
            bits = _to_bits(function(*(_from_bits(operand, source) for operand in operands)), result)
        return bits if bits.size > 1 else int(bits[0, 0])

    return apply


def _from_bits(bits: Any, type_name: str) -> Any:
    array = np.atleast_2d(np.asarray(bits, np.uint64))
    if type_name in _FLOATS:
        number, raw = _FLOATS[type_name]
        return (array << 16 if type_name == "bf16" else array).astype(raw).view(number)
    signed = type_name[0] == "s"
    return extend(array, INTEGER_BITS[type_name], signed).view(np.int64 if signed else np.uint64)


def _to_bits(numbers: Any, type_name: str) -> Any:
    if type_name in _FLOATS:
        number, raw = _FLOATS[type_name]
        bits = numbers.astype(number).view(raw).astype(np.uint64)
        if type_name == "bf16":  # to nearest, ties to even
            return np.where(np.isnan(numbers), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16)
        return bits
    limits = np.iinfo(("int" if type_name[0] == "s" else "uint") + type_name[1:])
    high = min(limits.max, (1 << 63) - 1024)
    return (
        np.clip(np.nan_to_num(numbers.astype(np.float64)), limits.min, high).astype(np.int64).view(np.uint64)
    )
