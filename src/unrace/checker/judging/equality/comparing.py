"""Compares the numbers of what two stores write, where they overlap."""

from enum import IntEnum

import numpy as np

from unrace.checker.judging.dataflow.domain import Array, Bytes
from unrace.checker.judging.dataflow.numbers import REAL, SAMPLE, STRICT
from unrace.checker.judging.equality.races import Pairs

_ROUNDING_ULPS = 256
_HALF = 1 << 16


class Likeness(IntEnum):
    """Over several comparisons, the greatest holds."""

    UNMET = 0  # nothing was compared
    SAME = 1
    MIRRORED = 2  # lanes that end a butterfly reduction with the same result, by mirrored steps
    UNKNOWN = 3
    DIFFERENT = 4


def compare_pairs(ours: Bytes, theirs: Bytes, pairs: Pairs, vague: Array | bool, mirrors: int) -> Likeness:
    """The data is by row, thread and byte. `vague` says for each pair whether some of it could not be
    followed."""
    start = max(pairs.distance, 0), max(-pairs.distance, 0)
    size = min(ours.shape[2] - start[0], theirs.shape[2] - start[1])
    if size <= 0:
        return Likeness.UNKNOWN
    ours, theirs = ours[:, :, start[0] :][:, :, :size], theirs[:, :, start[1] :][:, :, :size]
    beside = ours[:, pairs.ours // mirrors * mirrors + pairs.theirs % mirrors] if mirrors else None
    return compare(ours[:, pairs.ours], theirs[:, pairs.theirs], vague, beside)


def compare(ours: Bytes, theirs: Bytes, vague: Array | bool, beside: Bytes | None = None) -> Likeness:
    """`beside` is what the first's warp holds in the second's lane, if the lanes may mirror one another."""

    def agree(rows: slice, other: Bytes = ours) -> Array:
        return (other[rows] == theirs[rows]).all(axis=(0, 2))

    if not ours.size:
        return Likeness.UNMET
    open_ = ~agree(STRICT)
    if not open_.any():
        return Likeness.SAME
    if len(ours) < REAL.stop:
        return Likeness.UNKNOWN
    sampled = agree(SAMPLE) & agree(REAL)
    if beside is not None:
        open_ &= ~((sampled | _differ_by_rounding(ours, theirs)) & agree(STRICT, beside))
    if not open_.any():
        return Likeness.MIRRORED
    return Likeness.DIFFERENT if (open_ & ~sampled & ~np.asarray(vague)).any() else Likeness.UNKNOWN


def _differ_by_rounding(ours: Bytes, theirs: Bytes) -> Array:
    """Each word is the same, or is close in real arithmetic and far apart as a hash, which an integer is
    not."""
    size = min(4, ours.shape[2] & -ours.shape[2])
    a, b = (np.ascontiguousarray(each).view(f"u{size}").astype(np.int64) for each in (ours, theirs))
    gap = abs(a - b)
    in_halves = np.maximum(abs(a % _HALF - b % _HALF), abs(a // _HALF - b // _HALF)) <= 1
    is_close = ((gap <= _ROUNDING_ULPS * (size == 4)) | in_halves)[REAL].all(axis=0)
    is_float = (gap[SAMPLE] > _ROUNDING_ULPS).any(axis=0)
    words: Array = is_close & (is_float | ~gap[SAMPLE].any(axis=0))
    return np.asarray(words.all(axis=1))
