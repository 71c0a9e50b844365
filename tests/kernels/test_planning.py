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
from unrace.kernels.hopper import gemm_choice, launching, operands, parameters, prenorm  # noqa: E402
from unrace.kernels.hopper.gemm_costs import Product  # noqa: E402
from unrace.kernels.hopper.persistent import Tiling  # noqa: E402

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
        *(m, n, k_blocks, gemm_choice.segment_blocks(n, k_blocks, is_fp8), is_fp8),
        *list(variants.LAYOUTS[is_fp8].values())[turn % (2 if is_fp8 else 4)],
        misalignment,
    ),
    *(st.integers(0, 24).flatmap(lambda bits: st.integers(1, 2**bits)) for _ in range(3)),
    st.booleans(),
    st.integers(0, 3),
    st.sampled_from([0, 0.875]),
)


@given(products, st.sampled_from([1, 2, 7, 114, 132]))
def test_every_gemm_plan_fits_the_gpu_and_keeps_the_order_of_the_sum(p, sm_count):
    assert p.segment_blocks % 4 == 0 and p.segments <= gemm_choice.MAX_CLUSTER
    for plan in gemm_choice.candidates(p, sm_count):
        if isinstance(plan, Tiling):
            assert plan.cluster_m <= sm_count and (p.segments == 1 or plan.block_n <= 192)
            continue
        _, y, splits = plan.grid(p.m, p.n)
        assert y % plan.sharers == 0 and y <= 65535
        assert splits in (1, p.segments)
        assert plan.sharers * splits <= min(8, sm_count)
        assert plan.shared_bytes(p.is_fp8) <= parameters.MAX_SHARED_BYTES
    assert gemm_choice.choose(p, sm_count) in gemm_choice.candidates(p, sm_count)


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
    assert gemm_choice.choose_grouped(False, [128] * 4, 4096, 7168, 132) == Tiling(256, 2)
    assert gemm_choice.choose_grouped(False, [64, 16, 32, 6, 128], 512, 1024, 132).block_n == 128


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


@given(st.integers(2, 5), st.integers(2, 20), st.integers(0, 8), st.booleans())
def test_an_operand_is_copied_only_if_tma_cannot_read_it(rows, columns, offset, transposed):
    matrix = torch.arange(32 * 32).view(32, 32).half()[:, offset:]
    matrix = (matrix.T if transposed else matrix)[:rows, :columns]
    operand, copy = operands.in_place(matrix, 0), operands.aligned_copy(matrix)
    assert (operand and operand.layout) == (None if offset % 8 else "MN_MAJOR" if transposed else "K_MAJOR")
    assert torch.equal(copy, matrix) and operands.in_place(copy, 0).layout == "K_MAJOR"


@pytest.mark.parametrize(("c", "launches_and_last_groups"), [("d", (2, 1)), ("apart", (3, 2))])
def test_groups_go_sixteen_to_a_launch_and_empty_ones_are_skipped_in_place(c, launches_and_last_groups):
    with kernels.record() as launches:
        k_grouped(8, 4, [128, 0] * 17, FP8, c, device="meta")()
    assert (len(launches), launches[-1].grid[0] // launches[-1].cluster[0]) == launches_and_last_groups
    assert launches[1].args[0].fields[0].buffer.offset == 16 * 8 * 128
