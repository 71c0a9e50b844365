"""Which owners share a byte, among very many copies of a few shapes.

A shape is folded into boxes over the row pitch, and only the rows at which some box begins or ends are kept.
A grid of tiles then costs one piece for each tile, however many bytes it holds. The pieces are sorted, and
the few that overlap are cut into cells.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unrace.footprints.runs import Runs, TooManyRuns, distinct_sorted
from unrace.model.threads import Indices

MAX_PIECES = 12_000_000
_RUNS_WORTH_FOLDING = 50_000


class Copies(NamedTuple):
    """`shape` at each of `bases`. Each copy has an owner; one owner's copies cannot conflict.

    Owners with the same `family` are paired with each other as well as with those of other families.
    """

    shape: Runs
    bases: Indices
    owners: Indices
    families: Indices
    kind: int


class Overlaps(NamedTuple):
    """Copy `first_rows[i]` of entry `first` shares a byte with copy `second_rows[i]` of entry `second`."""

    first: int
    second: int
    first_rows: Indices
    second_rows: Indices


class _Pieces(NamedTuple):
    start: Indices
    end: Indices
    copy: Indices  # numbered through all the entries

    def take(self, chosen: NDArray[np.bool_] | Indices) -> "_Pieces":
        return _Pieces(*(column[chosen] for column in self))


def overlaps(entries: Sequence[Copies], conflict: Callable[[int, int], bool]) -> Iterator[Overlaps]:
    """Pairs of copies whose kinds conflict: for each byte, enough to connect all that conflict there."""
    sizes = [len(entry.bases) for entry in entries]
    firsts, entry_of = np.cumsum([0, *sizes]), np.repeat(np.arange(len(entries)), sizes)
    owner, family = (np.concatenate([entry[column] for entry in entries]) for column in (2, 3))
    kind = np.array([entry.kind for entry in entries])[entry_of]
    kinds = sorted({entry.kind for entry in entries})
    conflicts = [(a, b) for a in kinds for b in kinds if conflict(a, b)]
    if not conflicts:
        return
    cells = _cut(_shared(_pieces(entries, firsts), owner))
    pairs = [_pairs(cells, kind, family, owner, *two) for two in conflicts] if len(cells.start) else []
    if not pairs:
        return
    a, b = (np.concatenate(side) for side in zip(*pairs, strict=True))
    a, b = np.divmod(distinct_sorted(np.minimum(a, b) * len(owner) + np.maximum(a, b)), len(owner))
    codes = entry_of[a] * len(entries) + entry_of[b]
    order = np.argsort(codes, kind="stable")
    found, begins = np.unique(codes[order], return_index=True)
    for code, chosen in zip(found.tolist(), np.split(order, begins[1:]), strict=False):
        first, second = divmod(code, len(entries))
        yield Overlaps(first, second, a[chosen] - firsts[first], b[chosen] - firsts[second])


def in_shared_runs(starts: Indices, ends: Indices, owners: Indices) -> NDArray[np.bool_]:
    """For pieces sorted by start: whether each lies in a chain of overlapping ones with several owners."""
    begins = np.r_[True, starts[1:] >= np.maximum.accumulate(ends)[:-1]]
    firsts = np.flatnonzero(begins)
    if len(firsts) >= len(starts):
        return np.zeros(len(starts), bool)
    several = np.minimum.reduceat(owners, firsts) != np.maximum.reduceat(owners, firsts)
    return several[np.cumsum(begins) - 1]


def expanded(firsts: Indices, counts: Indices) -> tuple[Indices, Indices]:
    """Each of `counts[i]` numbers from `firsts[i]` on, and the i that it comes from."""
    if counts.sum() > MAX_PIECES:
        raise TooManyRuns
    source = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(source)) + (firsts - (np.cumsum(counts) - counts))[source], source


def lowest_connected(count: int, pairs: Indices) -> Indices:
    """For each number below `count`, the lowest to which a chain of pairs leads."""
    leader = np.arange(count)
    while (leader[pairs[:, 0]] != leader[pairs[:, 1]]).any():
        ends = leader[pairs]
        np.minimum.at(leader, ends.max(axis=1), ends.min(axis=1))
        while (leader[leader] != leader).any():
            leader = leader[leader]
    return leader


def _pieces(entries: Sequence[Copies], firsts: Indices) -> _Pieces:
    runs = [len(entry.bases) * len(entry.shape.starts) for entry in entries]
    pitch = entries[int(np.argmax(runs))].shape.commonest_pitch() if sum(runs) > _RUNS_WORTH_FOLDING else 0
    boxes = [entry.shape.folded(pitch) for entry in entries]
    if sum(len(entry.bases) * len(box[0]) for entry, box in zip(entries, boxes, strict=True)) > MAX_PIECES:
        raise TooManyRuns
    columns = [
        (
            (entry.bases[:, None] + starts).ravel(),
            np.tile(lengths, len(entry.bases)),
            np.tile(counts, len(entry.bases)),
            np.repeat(np.arange(first, first + len(entry.bases)), len(starts)),
        )
        for entry, (starts, lengths, counts), first in zip(entries, boxes, firsts, strict=False)
    ]
    start, length, count, copy = map(np.concatenate, zip(*columns, strict=True))
    return _in_kept_rows(start, length, count, copy, pitch) if pitch else _Pieces(start, start + length, copy)


def _in_kept_rows(start: Indices, length: Indices, count: Indices, copy: Indices, pitch: int) -> _Pieces:
    """A box is a rectangle up to the end of its first row, one of whole rows, and one of the rest."""
    row, column = np.divmod(start, pitch)
    whole, rest = np.divmod(np.maximum(column + length - pitch, 0), pitch)
    zero = np.zeros_like(row)
    rectangles = (
        (row, row + count, column, np.minimum(column + length, pitch), copy),
        (row + 1, row + count + whole, zero, np.where(whole, pitch, 0), copy),
        (row + 1 + whole, row + 1 + whole + count, zero, rest, copy),
    )
    kept = [
        [each[right > left] for each in (top, end, left, right, who)]
        for top, end, left, right, who in rectangles
    ]
    top, end, left, right, copy = map(np.concatenate, zip(*kept, strict=True))
    edges = distinct_sorted(np.concatenate([top, end]))
    first = np.searchsorted(edges, top)
    rows, source = expanded(first, np.searchsorted(edges, end) - first)
    return _Pieces(rows * pitch + left[source], rows * pitch + right[source], copy[source])


def _shared(pieces: _Pieces, owner: Indices) -> _Pieces:
    pieces = pieces.take(np.argsort(pieces.start, kind="stable"))
    return pieces.take(in_shared_runs(pieces.start, pieces.end, owner[pieces.copy]))


def _cut(pieces: _Pieces) -> _Pieces:
    """Cuts at every piece's ends. A cell's `start` is then just its number."""
    edges = distinct_sorted(np.concatenate([pieces.start, pieces.end]))
    first = np.searchsorted(edges, pieces.start)
    cells, source = expanded(first, np.searchsorted(edges, pieces.end) - first)
    return _Pieces(cells, cells + 1, pieces.copy[source])


def _pairs(
    cells: _Pieces, kind: Indices, family: Indices, owner: Indices, ours: int, theirs: int
) -> tuple[Indices, Indices]:
    """Pairs each copy of one kind with the first and last of the other in its cell, and in its own family."""
    span = int(family.max()) + 1
    askers, others = (cells.take(kind[cells.copy] == each) for each in (ours, theirs))
    others = others.take(np.lexsort((owner[others.copy], family[others.copy], others.start)))
    keys, wanted = others.start * span + family[others.copy], askers.start * span
    firsts, seconds = [], []
    for low, high in (
        (wanted, wanted + span),
        (wanted + family[askers.copy], wanted + family[askers.copy] + 1),
    ):
        first, last = np.searchsorted(keys, low), np.searchsorted(keys, high) - 1
        for partner in (first, last):
            a, b = askers.copy[first <= last], others.copy[partner[first <= last]]
            firsts.append(a[owner[a] != owner[b]])
            seconds.append(b[owner[a] != owner[b]])
    return np.concatenate(firsts), np.concatenate(seconds)
