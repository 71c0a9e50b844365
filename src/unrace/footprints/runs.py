"""Sets of bytes, as sorted runs that do not touch, and as the boxes that such runs fold into."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unrace.model.results import Box
from unrace.model.threads import Indices


class TooManyRuns(Exception):
    """The set is too scattered to hold."""


class Runs(NamedTuple):
    starts: Indices
    ends: Indices

    @classmethod
    def merging(cls, starts: Indices, ends: Indices) -> "Runs":
        """From pieces in any order, which may overlap."""
        if len(starts) < 2:
            return cls(starts, ends)
        # Starts and ends may be sorted apart: that changes no byte's count of the pieces over it.
        starts, ends = np.sort(starts), np.sort(ends)
        gaps = np.flatnonzero(starts[1:] > ends[:-1])
        return cls(np.concatenate([starts[:1], starts[gaps + 1]]), np.concatenate([ends[gaps], ends[-1:]]))

    @classmethod
    def union(cls, parts: Sequence["Runs"]) -> "Runs":
        return parts[0] if len(parts) == 1 else cls.merging(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def of_boxes(cls, boxes: Sequence[Box], limit: int) -> "Runs":
        if sum(box.count for box in boxes) > limit:
            raise TooManyRuns
        rows = [box.start + box.pitch * np.arange(box.count) for box in boxes]
        return cls.union([cls.merging(at, at + box.length) for at, box in zip(rows, boxes, strict=True)])

    def at_each(self, offsets: Indices, limit: int) -> "Runs":
        """The union of a copy at each of these sorted, distinct offsets."""
        if len(offsets) == 1:
            return Runs(self.starts + offsets[0], self.ends + offsets[0])
        # Offsets that are no further apart than the shortest run is long only stretch each run.
        reach = int((self.ends - self.starts).min())
        firsts, lasts = Runs.merging(offsets, offsets + reach)
        if len(firsts) * len(self.starts) > limit:
            raise TooManyRuns
        starts, ends = firsts[:, None] + self.starts, (lasts - reach)[:, None] + self.ends
        return Runs.merging(starts.ravel(), ends.ravel())

    def commonest_pitch(self) -> int:
        """The usual distance from one run to the next, or 0."""
        distances, counts = np.unique(np.diff(self.starts), return_counts=True)
        return int(distances[counts.argmax()]) if len(counts) else 0

    def folded(self, pitch: int) -> tuple[Indices, Indices, Indices]:
        """Starts, lengths and counts of boxes: runs of one length that follow one another at `pitch`."""
        starts, lengths = self.starts, self.ends - self.starts
        if not pitch:
            return starts, lengths, np.ones(len(starts), np.int64)
        order = np.lexsort((starts, lengths, starts % pitch))
        starts, lengths = starts[order], lengths[order]
        firsts = np.flatnonzero(np.r_[True, (np.diff(starts) != pitch) | (np.diff(lengths) != 0)])
        return starts[firsts], lengths[firsts], np.diff(np.r_[firsts, len(starts)])

    def boxes(self, limit: int) -> tuple[Box, ...]:
        if len(self.starts) == 1:
            return (Box(int(self.starts[0]), int(self.ends[0] - self.starts[0])),)
        pitch = self.commonest_pitch()
        starts, lengths, counts = self.folded(pitch)
        if len(starts) > limit:
            raise TooManyRuns
        found = zip(starts.tolist(), lengths.tolist(), counts.tolist(), strict=True)
        return tuple(sorted(Box(start, length, pitch * (count > 1), count) for start, length, count in found))

    def first_common(self, other: "Runs") -> int | None:
        """The lowest byte in both."""
        after = np.searchsorted(other.ends, self.starts, "right")
        meets = np.flatnonzero(np.r_[other.starts, np.iinfo(np.int64).max][after] < self.ends)
        return int(max(self.starts[meets[0]], other.starts[after[meets[0]]])) if len(meets) else None


def of_view(
    offset: int, shape: Sequence[int], strides_bytes: Sequence[int], item_bytes: int, limit: int
) -> Runs:
    """The bytes of a strided tensor that is not empty."""
    runs = Runs(np.array([offset]), np.array([offset + item_bytes]))
    for stride, size in sorted(zip(strides_bytes, shape, strict=True), key=lambda each: abs(each[0])):
        if abs(stride) <= int((runs.ends - runs.starts).min()):
            reach = stride * (size - 1)
            runs = Runs.merging(runs.starts + min(reach, 0), runs.ends + max(reach, 0))
        elif size > limit:
            raise TooManyRuns
        else:
            runs = runs.at_each(np.sort(np.arange(size) * stride), limit)
    return runs


def distinct_sorted(numbers: Indices) -> Indices:
    """`np.unique` hashes first, which is far slower on numbers that are nearly in order."""
    numbers = np.sort(numbers, kind="stable")
    return numbers[np.r_[True, numbers[1:] != numbers[:-1]][: len(numbers)]]
