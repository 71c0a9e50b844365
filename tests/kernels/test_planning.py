"""How the tuned kernels are chosen and their parameters laid out."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from benchmarks.kernels.problems import FP8, k_grouped  # noqa: E402
from unrace import kernels  # noqa: E402
from unrace.kernels.hopper import delta_rule, gemm, launching, parameters, prenorm  # noqa: E402

sizes = st.integers(1, 2**20)


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1), st.integers(-1, 0))
def test_a_divisor_divides_exactly(divisor, value, nudge):
    for each in (value, max(0, value // divisor * divisor + nudge)):
        assert 4 * each * parameters.divisor(divisor).value >> 64 == each // divisor


@given(sizes, st.integers(1, 100), st.integers(0, 2000), st.integers(1, 64), st.integers(1, 160))
def test_every_prenorm_plan_fits_the_gpu(m, n, k_blocks, splits, sm_count):
    tiling, cluster = prenorm.choose_plan(m, n, 64 * k_blocks, splits, sm_count)
    assert cluster <= min(sm_count, 16 if sm_count >= 120 else 8)
    assert tiling.ctas_per_sm * (tiling.shared_bytes(cluster) + 1024) <= 228 * 1024


def test_few_rows_are_spread_over_clusters_and_many_are_not():
    assert [prenorm.choose_plan(m, 24, 28672, 1, 132)[1] for m in (13, 4096, 8192)] == [16, 2, 1]


def test_the_wide_tile_is_for_problems_that_fill_the_gpu():
    assert gemm.choose_tiling("half_gemm", 1, 8192, 8192, 132) == gemm.WIDE
    assert gemm.choose_tiling("half_gemm", 1, 16, 8192, 132) == gemm.NARROW
    assert gemm.choose_tiling("half_gemm", 1, 8192, 8192, 1) == gemm.NARROW


@pytest.mark.parametrize(
    ("sequences", "value_dim", "length", "plan"),
    [
        (1, 128, 16384, delta_rule.SINGLE),
        (4, 64, 67856, delta_rule.SINGLE),
        (4, 128, 67856, delta_rule.PAIRED),
        (4, 192, 67856, delta_rule.DOUBLE),
        (64, 128, 512, delta_rule.DOUBLE),
    ],
)
def test_the_recurrence_pairs_ctas_only_within_a_head_of_a_long_sequence(sequences, value_dim, length, plan):
    assert delta_rule.choose_plan(sequences, 32, value_dim, sequences * length, 132) == plan


def test_structs_are_padded_as_in_cpp():
    tensor = torch.zeros(4, 8)
    fields = [7, parameters.Int64(-2), None, tensor, parameters.Tiles(tensor, (8, 4), (8,), (8, 4)), 9]
    expected = struct.pack("<i4xqQQ32x128si60x", 7, -2, 0, tensor.data_ptr(), b"map", 9)
    assert parameters.to_bytes(fields, lambda _: b"map".ljust(128, b"\0")) == expected


@given(st.integers(1, 5), st.integers(1, 20), st.integers(0, 8), st.booleans())
def test_aligned_keeps_the_values_and_copies_only_if_it_must(rows, columns, offset, transposed):
    matrix = torch.arange(32 * 32).view(32, 32).half()[:, offset:]
    matrix = (matrix.T if transposed else matrix)[:rows, :columns]
    result = parameters.aligned(matrix)
    assert torch.equal(result, matrix) and parameters.is_aligned(result)
    assert (result is matrix) == (offset % 8 == 0 and not transposed)


def test_more_groups_than_one_launch_takes_go_on_where_it_stopped(monkeypatch):
    monkeypatch.setattr(launching, "ptx_of", lambda _: "")
    with kernels.record() as launches:
        k_grouped(8, 4, [128, 0] * 9, FP8, device="meta")()
    _, second = launches
    operands, output, _, a_scales, _ = second.args.values()
    assert operands.fields[0].buffer.offset == 8 * 8 * 128
    assert a_scales.fields[0].offset == 8 * 8 * 4
    assert (output.fields[128].buffer.offset, output.fields[128].shape) == (16 * 8 * 4 * 4, (4, 8, 2))
