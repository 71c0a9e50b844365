"""How two outputs that should be equal differ: by how much, where, and what that looks like."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from unrace.model.errors import InputError

POISONS = (0xFF, 0x7E)  # as floats, each is a NaN or huge
_MAP_ROWS, _MAP_COLUMNS = 16, 64
_SCALE_SAMPLES = 1 << 16

Cause = Literal["summation order", "corruption", "unwritten"]


@dataclass(frozen=True)
class Elements:
    """A type of element. `decode` turns its bits into float64; an integer has no `epsilon`."""

    name: str
    size_bytes: int
    decode: Callable[[np.ndarray], np.ndarray]
    epsilon: float | None = None


@dataclass(frozen=True)
class Difference:
    """`tile_map` has a character for each tile of `tile` elements: `#` if all differ, `x` if some, else `.`.

    `max_abs` is infinite where one side is not a number. `max_ulps` is None for integers.
    """

    output: str
    dtype: str
    shape: tuple[int, ...]
    differing: int
    max_abs: float
    max_ulps: int | None
    cause: Cause
    tile: tuple[int, int]
    tile_map: tuple[str, ...]

    @property
    def share(self) -> float:
        return self.differing / math.prod(self.shape)


def _viewed(kind: str) -> Callable[[np.ndarray], np.ndarray]:
    return lambda bits: bits.view(kind).astype(np.float64)


_ELEMENTS = (
    Elements("f16", 2, _viewed("<f2"), 2**-10),
    Elements("bf16", 2, lambda bits: _viewed("<f4")(bits.astype("<u4") << 16), 2**-7),
    Elements("f32", 4, _viewed("<f4"), 2**-23),
    Elements("f64", 8, _viewed("<f8"), 2**-52),
    *(
        Elements(f"{sign}{8 * size}", size, _viewed(f"<{sign}{size}"))
        for sign in "iu"
        for size in (1, 2, 4, 8)
    ),
)


def elements_named(name: str) -> Elements:
    for elements in _ELEMENTS:
        if elements.name == name:
            return elements
    raise InputError(
        f"there is no element type {name!r}; choose from {', '.join(each.name for each in _ELEMENTS)}"
    )


def compare(
    output: str,
    expected: np.ndarray,
    actual: np.ndarray,
    elements: Elements,
    tile: tuple[int, int] | None = None,
) -> Difference:
    """The arrays hold the elements' bits as unsigned integers, in the output's shape, and are not equal."""
    unequal = expected != actual
    old, new = expected[unequal], actual[unequal]
    with np.errstate(all="ignore"):
        old_values, new_values = elements.decode(old), elements.decode(new)
        gaps = np.nan_to_num(np.abs(old_values - new_values), nan=np.inf, posinf=np.inf)
        cause: Cause = "corruption"
        if (_is_poison(old) & _is_poison(new)).any():
            cause = "unwritten"
        elif np.isfinite(gaps).all() and elements.epsilon:
            sizes = np.maximum(
                np.maximum(abs(old_values), abs(new_values)), _typical_size(expected, elements)
            )
            cause = "summation order" if (gaps <= _rounding(elements.epsilon) * sizes).all() else cause
    tile, rows = _tile_map(unequal, tile)
    ulps = _max_ulps(old, new) if elements.epsilon else None
    return Difference(
        output, elements.name, expected.shape, len(old), float(gaps.max()), ulps, cause, tile, rows
    )


def _rounding(epsilon: float) -> float:
    """A narrow type is summed in FP32 and rounded once; a wide one gathers its own rounding errors."""
    return 2 * epsilon if epsilon > 2**-16 else 128 * epsilon


def _typical_size(bits: np.ndarray, elements: Elements) -> float:
    """Terms that cancel leave an error as large as that of the terms, however small the sum."""
    values = elements.decode(np.ascontiguousarray(bits.reshape(-1)[:: bits.size // _SCALE_SAMPLES | 1]))
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0


def _is_poison(bits: np.ndarray) -> np.ndarray:
    return np.isin(
        bits, np.array([int.from_bytes(bytes([each]) * bits.itemsize) for each in POISONS], bits.dtype)
    )


def _max_ulps(old: np.ndarray, new: np.ndarray) -> int:
    sign = np.uint64(1 << 8 * old.itemsize - 1)
    a, b = old.astype(np.uint64), new.astype(np.uint64)
    same_sign = (a ^ b) < sign
    a, b = a % sign, b % sign
    return int(np.where(same_sign, np.maximum(a, b) - np.minimum(a, b), a + b).max())


def _tile_map(unequal: np.ndarray, tile: tuple[int, int] | None) -> tuple[tuple[int, int], tuple[str, ...]]:
    """The leading dimensions are stacked as rows. Tiles double in size until the map fits."""
    matrix = unequal.reshape(-1, unequal.shape[-1] if unequal.ndim else 1)
    sides = list(tile or (1, 1))
    for axis, limit in enumerate((_MAP_ROWS, _MAP_COLUMNS)):
        while math.ceil(matrix.shape[axis] / sides[axis]) > limit:
            sides[axis] *= 2
    some = every = matrix
    for axis, side in enumerate(sides):
        starts = np.arange(0, matrix.shape[axis], side)
        some, every = np.logical_or.reduceat(some, starts, axis), np.logical_and.reduceat(every, starts, axis)
    marks = np.where(every, "#", np.where(some, "x", "."))
    return (sides[0], sides[1]), tuple("".join(row) for row in marks)
