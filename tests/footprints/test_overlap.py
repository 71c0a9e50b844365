"""The footprint algebra against sets of bytes."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unrace.footprints import overlap
from unrace.footprints.overlap import Copies, overlaps
from unrace.footprints.runs import Runs, of_view

LIMIT = 1 << 20
pieces = st.lists(st.tuples(st.integers(0, 300), st.integers(1, 30)), min_size=1, max_size=8)
tiles = st.builds(
    lambda start, length, pitch, count: [(start + row * pitch, length) for row in range(count)],
    st.integers(0, 40),
    st.integers(1, 20),
    st.sampled_from([16, 24, 64]),
    st.integers(1, 6),
)
offsets = st.lists(st.integers(0, 600), min_size=1, max_size=6)


def runs_of(found):
    starts, lengths = np.array(found).T
    return Runs.merging(starts, starts + lengths)


def bytes_of(runs, base=0):
    return {base + byte for start, end in zip(*runs, strict=True) for byte in range(start, end)}


@given(pieces | tiles, offsets)
def test_copies_and_boxes_hold_the_same_bytes(found, bases):
    expected = {base + start + byte for base in bases for start, length in found for byte in range(length)}
    runs = runs_of(found).at_each(np.unique(bases), LIMIT)

    assert bytes_of(runs) == expected == bytes_of(Runs.of_boxes(runs.boxes(LIMIT), LIMIT))
    assert (runs.starts[1:] > runs.ends[:-1]).all()


@given(pieces | tiles, pieces | tiles)
def test_the_first_common_byte(a, b):
    common = bytes_of(runs_of(a)) & bytes_of(runs_of(b))

    assert runs_of(a).first_common(runs_of(b)) == min(common, default=None)


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(-12, 40)), max_size=3))
def test_a_strided_view(dimensions):
    starts = [500]
    for size, stride in dimensions:
        starts = [start + index * stride for start in starts for index in range(size)]
    view = of_view(500, [size for size, _ in dimensions], [stride for _, stride in dimensions], 4, LIMIT)

    assert bytes_of(view) == {start + byte for start in starts for byte in range(4)}


@pytest.mark.parametrize("folds", [False, True])
@settings(max_examples=150)
@given(st.lists(st.tuples(pieces | tiles, offsets, st.booleans()), min_size=1, max_size=3))
def test_every_conflict_is_represented_and_none_invented(monkeypatch, folds, drawn):
    monkeypatch.setattr(overlap, "_RUNS_WORTH_FOLDING", 0 if folds else LIMIT)
    owners = [np.arange(len(bases)) for _, bases, _ in drawn]
    entries = [
        Copies(runs_of(found), np.array(bases), mine, mine // 2, int(writes))
        for (found, bases, writes), mine in zip(drawn, owners, strict=True)
    ]
    held = {
        (at, row): bytes_of(e.shape, base) for at, e in enumerate(entries) for row, base in enumerate(e.bases)
    }
    real = {
        (a, b)
        for a, b in combinations(held, 2)
        if a[1] != b[1] and held[a] & held[b] and (entries[a[0]].kind or entries[b[0]].kind)
    }
    found = {
        ((each.first, a), (each.second, b))
        for each in overlaps(entries, lambda a, b: bool(a or b))
        for a, b in zip(each.first_rows.tolist(), each.second_rows.tolist(), strict=True)
    }

    def described(pairs):
        """Each copy that conflicts, with the other's kind, and whether that is in its own family."""
        both = [pair for a, b in pairs for pair in ((a, b), (b, a))]
        return {(a, entries[b[0]].kind, a[1] // 2 == b[1] // 2) for a, b in both}

    assert found <= real
    assert described(found) == described(real)
