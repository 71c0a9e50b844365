"""Float arithmetic with no rounding: each float is a fraction, taken modulo a prime."""

from functools import cache
from typing import Any

import numpy as np

from unrace.checker.values import Array
from unrace.ir import ops

_PRIME = 65521
_FORMATS = {("f32",): (np.float32, np.uint32), ("f64",): (np.float64, np.uint64)}
_LEAST_EXPONENT = -1130
_FUNCTIONS: dict[str, Any] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "fma": lambda a, b, c: a * b + c,
    "neg": lambda a: -a,
    "div": lambda a, b: a * _inverse(b),
    "rcp": lambda a: _inverse(a),
}


def in_field(operation: ops.Operation, operands: list[Array]) -> list[Array]:
    """The result, as the bits of a whole number below the prime; or nothing, for other operations."""
    if operation.types not in _FORMATS or operation.name not in _FUNCTIONS or operation.has("sat"):
        return []
    number, bits = _FORMATS[operation.types]
    with np.errstate(invalid="ignore"):
        elements = [_element(operand.astype(bits).view(number).astype(np.float64)) for operand in operands]
    return [(_FUNCTIONS[operation.name](*elements) % _PRIME).astype(number).view(bits).astype(np.uint64)]


def _inverse(elements: Array) -> Array:
    return _inverses()[elements]


def _element(floats: Array) -> Array:
    fraction, exponent = np.frexp(np.where(np.isfinite(floats), floats, np.pi))
    whole = (fraction * 2.0**53).astype(np.int64)
    return whole % _PRIME * _powers_of_two()[exponent - 53 - _LEAST_EXPONENT] % _PRIME


@cache
def _powers_of_two() -> Array:
    return np.array([pow(2, exponent, _PRIME) for exponent in range(_LEAST_EXPONENT, 1024)])


@cache
def _inverses() -> Array:
    """Zero's is zero."""
    inverses = [0, 1]
    for number in range(2, _PRIME):
        inverses.append(-(_PRIME // number) * inverses[_PRIME % number] % _PRIME)
    return np.array(inverses)
