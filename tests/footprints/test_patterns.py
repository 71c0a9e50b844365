import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from unrace.footprints.patterns import Patterns
from unrace.hardware.matrix_descriptors import Descriptor, decode, operand_chunks

PIECES = st.tuples(
    st.lists(st.integers(0, 40), min_size=1, max_size=12),
    st.sampled_from([1, 2, 4, 8, 12, 16]),
    st.booleans(),
)


def place(slots, size, aligned):
    addresses = np.array(slots) * (size if aligned else 3)
    return *Patterns().place(np.arange(len(slots)), addresses, size), [
        set(range(a, a + size)) for a in addresses
    ]


@given(PIECES, PIECES)
def test_overlaps_agree_with_sets_of_bytes(one, other):
    (first, low, ours), (second, high, theirs) = place(*one), place(*other)
    assert first.common_bytes(second, high - low).bit_count() == len(set.union(*ours) & set.union(*theirs))
    expected = {(i, j) for i, a in enumerate(ours) for j, b in enumerate(theirs) if a & b}
    assert set(zip(*first.overlapping_pieces(second, high - low), strict=True)) == expected


def test_the_k_slices_of_a_swizzled_tile_interleave_without_overlap():
    slices = [operand_chunks(Descriptor(32 * k, 0, 1024, 128), range(64), 32, 2, False) for k in range(4)]
    assert sorted(np.concatenate(slices)) == list(range(0, 64 * 128, 16))
    assert list(slices[1][2:4]) == [128 + 48, 128 + 32]


def test_a_row_of_48_bytes_goes_on_at_the_absolute_leading_address():
    bits = 2 << 61 | 1 << 52 | (1024 >> 4) << 32 | (8192 >> 4) << 16 | (2048 + 96) >> 4
    chunks = operand_chunks(decode(bits, tcgen05=True), range(2), 48, 1, False)
    assert chunks.tolist() == [2144, 2160, 8192, 2272 ^ 16, 2288 ^ 16, 8320 ^ 16]
