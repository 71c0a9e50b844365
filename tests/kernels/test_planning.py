"""How the tuned kernels are chosen and their parameters laid out."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from benchmarks.kernels.problems import FP8, k_grouped, matmul, recurrence  # noqa: E402
from tests.kernels import variants  # noqa: E402
from unrace import kernels  # noqa: E402
from unrace.kernels.hook import diverting  # noqa: E402
from unrace.kernels.hopper import copying, launching, parameters, prenorm  # noqa: E402
from unrace.kernels.hopper.gemm import choice  # noqa: E402
from unrace.kernels.hopper.gemm.costs import Product  # noqa: E402
from unrace.kernels.hopper.gemm.persistent import Tiling  # noqa: E402

sizes = st.integers(1, 2**20)


@pytest.fixture(autouse=True, scope="module")
def _compiles_nothing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launching, "ptx_of", lambda _: "")
        yield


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


products = st.builds(
    lambda m, n, k_blocks, is_fp8, turn, misalignment: Product(
        *(m, n, k_blocks, choice.segment_blocks(n, k_blocks, is_fp8), is_fp8),
        *list(variants.LAYOUTS[is_fp8].values())[turn % (2 if is_fp8 else 4)],
        misalignment,
    ),
    *(st.integers(0, 24).flatmap(lambda bits: st.integers(1, 2**bits)) for _ in range(3)),
    st.booleans(),
    st.integers(0, 3),
    st.sampled_from([0, 0.875]),
)


def assert_fits(tiling, p, sm_count):
    assert tiling.clusters_at_once(sm_count) > 0 and tiling.splits in (1, p.segments)
    assert tiling.splits == p.segments or tiling.area <= 128 * 192
    assert tiling.block_n in choice.shapes(p.is_fp8, p.a_layout, p.b_layout)[tiling.block_m]
    if tiling.cluster == 4:
        assert not p.is_fp8 and -(-p.m // tiling.block_m) % 2 == -(-p.n // tiling.block_n) % 2 == 0


@given(products, st.sampled_from([1, 2, 4, 7, 114, 132]))
def test_every_gemm_plan_fits_the_gpu_and_keeps_the_order_of_the_sum(p, sm_count):
    assert p.segment_blocks % 4 == 0 and p.segments <= choice.MAX_CLUSTER
    for plan in choice.candidates(p, sm_count):
        if isinstance(plan, Tiling):
            assert_fits(plan, p.transposed() if plan.swaps else p, sm_count)
            continue
        _, y, splits = plan.grid(p.m, p.n)
        assert y % plan.sharers == 0 and y <= 65535
        assert splits in (1, p.segments)
        assert plan.sharers * splits <= min(8, sm_count)
        assert plan.shared_bytes(p.is_fp8) <= parameters.MAX_SHARED_BYTES
    assert choice.choose(p, sm_count) in choice.candidates(p, sm_count)


def launch_of(problem):
    with kernels.record() as launches:
        problem()
    (launch,) = launches
    return launch


def test_few_rows_swap_the_operands_and_long_sums_of_few_columns_are_split():
    def summary(*sizes):
        launch = launch_of(matmul(*sizes, layout="nt", device="meta"))
        return launch.kernel, launch.cluster[2] > 1

    assert summary(1, 7168, 4096) == ("swapped_gemm", False)
    assert summary(16, 256, 7168) == ("swapped_gemm", True)
    assert summary(8192, 8192, 8192) == ("half_gemm", False)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("m", [16, 4096])
def test_transposed_operands_are_read_in_place(layout, m):
    problem, seen = matmul(m, 1024, 512, layout=layout, device="meta"), []
    with diverting(lambda _, tensors: seen.extend(tensors.values()), "sm_90", 132):
        problem()
    assert all(any(operand is each for each in seen) for operand in problem.arguments)


def test_the_grouped_tile_is_narrow_where_one_deep_group_would_keep_the_rest_waiting():
    assert choice.choose_grouped(False, [128] * 4, 4096, 7168, 132) == Tiling(256, 2)
    assert choice.choose_grouped(False, [64, 16, 32, 6, 128], 512, 1024, 132).block_n == 128


@pytest.mark.parametrize(
    ("batch", "length", "size", "expected"),
    [
        (1, 16384, 128, (1, 0)),
        (4, 67856, 64, (1, 0)),
        (4, 67856, 128, (1, 1)),
        (64, 512, 128, (2, 0)),
        (4, 67856, 256, (1, 0)),
    ],
)
def test_the_recurrence_pairs_ctas_only_within_a_head_of_a_long_sequence(batch, length, size, expected):
    config = launch_of(recurrence(batch, length, 32, size, size, device="meta")).config
    assert (config["WARPGROUPS"], config["PAIRED"]) == expected


@given(st.integers(1, 256), st.integers(1, 300), st.sampled_from([16, 32, 64]), st.booleans(), st.booleans())
def test_every_option_of_the_recurrence_is_tuned(key_dim, value_dim, chunk_size, v_first, is_per_channel):
    options = {"chunk_size": chunk_size, "v_first": v_first, "gates": ["gk" if is_per_channel else "g"]}
    problem = recurrence(2, 70, 2, key_dim, value_dim, **options, device="meta")
    with kernels.record() as launches:
        h, v_new, final_state = problem()
    assert [each.kernel for each in launches] == ["delta_rule"]
    assert launches[0].smem <= parameters.MAX_SHARED_BYTES
    assert h.shape[2:] == final_state.shape[1:] == problem.arguments[5].shape[1:]
    assert v_new.shape == problem.arguments[2].shape
    assert h.is_contiguous() and v_new.is_contiguous() and final_state.is_contiguous()


def test_structs_are_padded_as_in_cpp():
    pointer = parameters.Pointer(0, 16)
    tiles = parameters.Tiles(pointer, 4, (8, 4), (8,), (8, 4))
    data, blanks = parameters.pack([7, parameters.Int64(-2), None, pointer, tiles, True])
    assert data == struct.pack("<i4xq16x32x128xi60x", 7, -2, 1)
    assert blanks == {24: pointer, 64: tiles}


@given(st.integers(2, 90), st.integers(2, 90), st.integers(0, 8), st.booleans())
def test_an_operand_is_copied_only_if_tma_cannot_read_it(rows, columns, offset, transposed):
    matrix = torch.arange(104 * 104).view(104, 104).short()[:, offset:]
    matrix = (matrix.T if transposed else matrix)[:rows, :columns]
    operand, copy = copying.readable(matrix, 0)
    assert (operand.rows, operand.k, copy is None) == (rows, columns, offset % 8 == 0)
    if copy is None:
        assert operand.layout == ("MN_MAJOR" if transposed else "K_MAJOR")
        return
    lines = matrix.as_strided((copy.lines, copy.length), copy.strides)
    assert torch.equal(lines.T if operand.layout == "MN_MAJOR" else lines, matrix)
    assert operand.pitch == copy.pitch >= copy.length and copy.pitch % (64 if copy.length >= 64 else 8) == 0


def test_both_operands_are_copied_in_one_launch():
    with kernels.record() as launches:
        matmul(16, 64, 1003, layout="nt", device="meta")()
    assert [each.kernel for each in launches] == ["strided_copy", "swapped_gemm"]


@pytest.mark.parametrize(
    ("dtype", "c", "launches_and_last_groups"),
    [(FP8, "d", (2, 1)), (FP8, "apart", (3, 2)), (torch.bfloat16, "apart", (2, 2))],
)
def test_many_groups_go_to_a_launch_and_empty_ones_are_skipped_in_place(dtype, c, launches_and_last_groups):
    with kernels.record() as launches:
        k_grouped(8, 8, [128, 0] * 33, dtype, c, device="meta")()
    assert (len(launches), launches[-1].grid[0] // launches[-1].cluster[0]) == launches_and_last_groups
    if dtype == FP8:
        assert launches[1].args[0].fields[0].buffer.offset == 32 * 8 * 128


@pytest.mark.parametrize(("lengths", "warpgroups"), [([5000, 30, 900, 2000, 100], 1), ([256] * 64, 2)])
def test_joined_sequences_keep_the_quickest_step_unless_they_are_short(lengths, warpgroups):
    assert launch_of(recurrence(1, lengths, 16, 128, 128, device="meta")).config["WARPGROUPS"] == warpgroups
