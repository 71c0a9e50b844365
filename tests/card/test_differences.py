import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unrace.card.differences import compare, elements_named


def difference(old, new, dtype="f32", **options):
    kind = {"f32": np.float32, "f16": np.float16, "i32": np.int32}[dtype]
    old, new = (np.array(each, kind).view(f"u{kind().itemsize}") for each in (old, new))
    return compare("out", old, new, elements_named(dtype), **options)


@pytest.mark.parametrize(
    ("old", "new", "dtype", "cause", "max_abs", "ulps"),
    [
        ([1, 2], [1, np.nextafter(np.float32(2), 3, dtype=np.float32)], "f32", "summation order", 2**-22, 1),
        ([1, 2**-30], [1, -(2**-30)], "f32", "summation order", 2**-29, 2 * (97 << 23)),
        ([1, 2], [1, 2.5], "f16", "corruption", 0.5, 256),
        ([1, 2], [1, np.inf], "f16", "corruption", np.inf, 15360),
        ([1, 2], [1, 3], "i32", "corruption", 1, None),
        ([1, -1], [1, 0x7E7E7E7E], "i32", "unwritten", 0x7E7E7E7F, None),
    ],
)
def test_size_and_cause(old, new, dtype, cause, max_abs, ulps):
    found = difference(old, new, dtype)
    assert (found.cause, found.max_abs, found.max_ulps, found.share) == (cause, max_abs, ulps, 0.5)


@given(st.integers(1, 300), st.integers(1, 300), st.data())
def test_the_map_fits_and_marks_the_one_tile_that_differs(rows, columns, data):
    row, column = data.draw(st.integers(0, rows - 1)), data.draw(st.integers(0, columns - 1))
    new = np.zeros((rows, columns))
    new[row, column] = 1
    found = difference(np.zeros_like(new), new, tile=(3, 2))
    marked = [(y, x) for y, line in enumerate(found.tile_map) for x, mark in enumerate(line) if mark != "."]
    assert marked == [(row // found.tile[0], column // found.tile[1])]
    assert len(found.tile_map) <= 16 and len(found.tile_map[0]) <= 64
