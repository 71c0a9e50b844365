"""Results on a GPU, through the tuned and the portable kernels."""

import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch.utils._pytree import tree_leaves  # noqa: E402

from benchmarks.kernels import problems  # noqa: E402
from benchmarks.kernels.problems import FP8, blockscale, k_grouped, matmul, prenorm, recurrence  # noqa: E402
from tests.kernels import variants  # noqa: E402
from unrace import InputError, kernels  # noqa: E402
from unrace.kernels import operators  # noqa: E402
from unrace.kernels.hopper import build, driver  # noqa: E402

pytestmark = pytest.mark.gpu
FP16, BF16 = torch.float16, torch.bfloat16

TYPICAL = {
    "matmul": partial(matmul, 2048, 4096, 1032),
    "matmul_split": partial(matmul, 21, 520, 4104, BF16, "nt"),
    "matmul_segments": partial(matmul, 600, 776, 12000, BF16, "nn"),
    "matmul_copied": partial(matmul, 777, 1001, 1003, BF16, "nt"),
    "blockscale": partial(blockscale, 8192, 512, 4096),
    "blockscale_swapped": partial(blockscale, 3, 2112, 1504),
    "k_grouped_bf16": partial(k_grouped, 1408, 1408, [384, 256]),
    "k_grouped_fp8": partial(k_grouped, 192, 3072, [128, 256], FP8),
    "prenorm": partial(prenorm, 137, 24, 7168),
    "prenorm_split": partial(prenorm, 4096, 24, 7680, 16),
    "recurrence": partial(recurrence, 4, 1000, 32),
    "recurrence_long": partial(recurrence, 1, [20000, 0, 4700], 24, 32),
    "recurrence_joined": partial(recurrence, 1, [70, 0, 1, 128, 333], 4, key_heads=2),
}
ODD = [
    partial(matmul, 1, 1, 1),
    partial(matmul, 129, 257, 67, BF16, "tt"),
    partial(matmul, 2000, 4104, 520, BF16, "nt"),
    partial(matmul, 3, 5, 0),
    partial(matmul, 1, 4099, 1, BF16, "nt"),
    partial(matmul, 8, 1001, 7000, FP16, "tt"),
    partial(matmul, 1000, 3001, 520, BF16, "tn"),
    partial(matmul, 5000, 8, 4096, BF16, "nn"),
    partial(blockscale, 1, 16, 32, FP16),
    partial(blockscale, 2100, 4112, 416),
    partial(blockscale, 77, 131, 200, shuffled=False),
    partial(k_grouped, 8, 4, [1]),
    partial(k_grouped, 136, 264, [3, 0, 70, 64, 1] * 14, c="none"),
    partial(k_grouped, 136, 264, [128, 0, 256] * 12, FP8),
    partial(k_grouped, 131, 67, [70, 0, 33], c="d"),
    partial(k_grouped, 768, 2048, [128, 0, 200, 64] * 5, c="d"),
    partial(k_grouped, 768, 2048, [128, 0, 384, 128] * 5, FP8, c="d"),
    partial(k_grouped, 1, 4, [0, 128], FP8, c="none"),
    partial(k_grouped, 1408, 1412, [0, 384, 256], FP8),
    partial(prenorm, 1, 1, 64),
    partial(prenorm, 33, 50, 1000, 3),
    partial(prenorm, 1001, 32, 320, 7),
    partial(recurrence, 1, 1, 1, 64, 64, FP16, gates=(), states=False),
    partial(recurrence, 20, 200, 8, 96, 200, FP16),
    partial(recurrence, 1, [3, 65] * 20, 4),
    partial(recurrence, 1, [index * 37 % 211 for index in range(70)], 2),
    partial(recurrence, 2, 100, 2, 256, 40, gates=("g", "gk"), chunk_size=32, v_first=True),
    partial(recurrence, 1, [33, 0, 16], 2, 60, 100, FP16, gates=("gk",), chunk_size=16, v_first=True),
    partial(recurrence, 2, 70, 3, 100, 7),
    partial(recurrence, 1, [130, 64], 2, 136, 72, gates=("g", "gk"), gate_dtype=BF16),
    partial(recurrence, 1, 130, 2, 8, 8, FP16, gates=("g", "gk"), gate_dtype=FP16, v_first=True),
]
# What the tuned kernels treat differently. The portable ones would only repeat themselves.
REPORTED = [
    partial(matmul, 8192, 8192, 8200),
    partial(k_grouped, 192, 3072, [128, 256]),
    partial(k_grouped, 1408, 1408, [384, 256], FP8),
    partial(k_grouped, 768, 2048, [128] * 8),
    *(
        partial(k_grouped, m, n, [8192, 6016, 0, 9856], dtype)
        for m, n in [(4096, 7168), (7168, 2048)]
        for dtype in (BF16, FP8)
    ),
    *(partial(blockscale, 8192, 512, k) for k in (384, 640, 3968, 4224)),
    *(
        partial(prenorm, m, 24, k, splits)
        for m in (13, 137, 4096, 8192)
        for k in (7168, 7680, 28672)
        for splits in (None, 16)
    ),
    partial(recurrence, 1, 16384, 32),
    partial(recurrence, 3, 8200, 12, 96, 200, FP16, key_heads=4),
]


def label(make):
    return "-".join(map(str, [make.func.__name__, *make.args, *make.keywords.values()])).replace(" ", "")[:70]


@pytest.fixture(autouse=True)
def _poisoned_quick_allocations(monkeypatch):
    guards = torch._C._dynamo.guards
    allocate = guards._empty_strided_cuda

    def poisoned(*arguments):
        tensor = allocate(*arguments)
        return tensor.fill_(torch.nan) if torch.are_deterministic_algorithms_enabled() else tensor

    monkeypatch.setattr(guards, "_empty_strided_cuda", poisoned)


@contextmanager
def poisoned_allocations():
    """In its deterministic mode torch fills every new tensor with NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_correct(problem):
    with poisoned_allocations():
        results = problem()
    for result, expected, tolerance in zip(results, problem.expected(), problem.tolerances, strict=True):
        assert (result is None) == (expected is None)
        if result is not None:
            assert result.shape == expected.shape
            assert problems.relative_error(result, expected) <= tolerance


def assert_same_bits(results, expected):
    assert all(torch.equal(*pair) for pair in zip(results, expected, strict=True))


def digest(results):
    return hashlib.sha256(
        b"".join(each.view(torch.uint8).cpu().numpy().tobytes() for each in results)
    ).hexdigest()


@pytest.mark.parametrize("make", [*TYPICAL.values(), *ODD], ids=label)
def test_matches_the_reference(make, path):
    assert_correct(make())


@pytest.mark.parametrize("make", REPORTED, ids=label)
def test_matches_the_reference_at_reported_sizes(make):
    assert_correct(make())


@pytest.mark.parametrize("variant", variants.ALL, ids=str)
def test_every_variant_matches_the_reference(variant, monkeypatch):
    variant.force(monkeypatch)
    assert_correct(variant.make())


@pytest.mark.parametrize("name", TYPICAL)
def test_a_warm_call_follows_its_tensors_and_its_thread(name):
    """The second problem has the first one's plan, other addresses and other values."""
    first, second = TYPICAL[name](), TYPICAL[name]()
    tree_leaves(first.arguments)[0].view(torch.uint8).zero_()
    first()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_correct, second).result()


def test_a_warm_call_plans_and_encodes_nothing(monkeypatch):
    calls = [make() for make in TYPICAL.values()]
    held = [call() for call in calls]
    monkeypatch.setattr(driver, "encode", None)
    monkeypatch.setattr(operators, "_remember", None)
    assert all(digest(call()) == digest(first) for call, first in zip(calls, held, strict=True))


def test_a_warm_call_still_refuses_overlapping_outputs():
    a, b, d, sqr_sum, _ = prenorm(64, 24, 128).arguments
    kernels.tf32_hc_prenorm_gemm(a, b, d, sqr_sum)
    with pytest.raises(InputError, match="d overlaps sqr_sum"):
        kernels.tf32_hc_prenorm_gemm(a, b, d, d.view(-1)[:64])


def test_builds_with_nvrtc_and_the_driver_where_there_is_no_toolkit(monkeypatch):
    pytest.importorskip("cuda.bindings")
    expected = {name: digest(make()()) for name, make in TYPICAL.items()}
    monkeypatch.setattr("unrace.binaries.tools.candidates", lambda _: [])
    monkeypatch.setattr(build, "ptx_of", build.ptx_of.__wrapped__)
    monkeypatch.setattr(driver, "function", driver.function.__wrapped__)
    operators.forget_plans()
    assert {name: digest(make()()) for name, make in TYPICAL.items()} == expected


def test_views_give_the_bits_of_their_copies(path):
    a, b = matmul(300, 264, 200).arguments
    for left, right in [
        (a[1:, 3:], b[3:, 5:]),
        (a[:1].expand(9, 200), b[:, ::2]),
        (a.T[:, :200], b[:, :1].expand(200, 8)),
    ]:
        assert torch.equal(kernels.matmul(left, right), kernels.matmul(left.clone(), right.contiguous()))
    problem = prenorm(5000, 24, 1024)
    a, b, d, sqr_sum, _ = problem.arguments
    wide = torch.zeros(5000, 40, device="cuda")
    for left in (a[:, 512:], a[:1, 512:].expand(5000, 512)):
        problem.function(left.contiguous(), b[:, 512:].contiguous(), d, sqr_sum, None)
        problem.function(left, b[:, 512:], wide[:, 3:27], sqr_sum, None)
        assert torch.equal(wide, torch.nn.functional.pad(d, (3, 13)))


@pytest.mark.parametrize("name", TYPICAL)
def test_a_thousand_launches_give_the_same_bits_on_any_stream(name, path):
    problem = TYPICAL[name]()
    first = [each.clone() for each in problem()]
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            differs = torch.zeros((), dtype=torch.bool, device="cuda")
            for _ in range(1000):
                for result, expected in zip(problem(), first, strict=True):
                    differs |= (result != expected).any()
                    result.fill_(torch.nan)
            assert not differs


def test_a_new_process_gives_the_same_bits(root):
    script = f"import runpy; t = runpy.run_path({__file__!r})\n"
    script += "print(*(t['digest'](make()()) for make in t['TYPICAL'].values()))"
    child = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, check=True
    )
    assert child.stdout.split() == [digest(make()()) for make in TYPICAL.values()]


@pytest.mark.parametrize(("n", "k"), [(2048, 1024), (256, 7168), (1280, 8192), (7168, 2080), (784, 12000)])
def test_a_row_has_the_same_bits_in_any_batch(n, k, path):
    a, b = matmul(4096, n, k, BF16, "nt").arguments
    x, w, x_scale, w_scale, _ = blockscale(4096, n, k, shuffled=False).arguments
    product, scaled = kernels.matmul(a, b), kernels.gemm_a8w8_blockscale(x, w, x_scale, w_scale)
    for rows in (slice(0, 1), slice(777, 790), slice(8, 72), slice(1000, 1300), slice(3000, 4000)):
        assert digest([kernels.matmul(a[rows], b)]) == digest([product[rows]])
        assert torch.equal(kernels.gemm_a8w8_blockscale(x[rows], w, x_scale[rows], w_scale), scaled[rows])
        shuffled = kernels.shuffle_weight(w), x_scale[rows].T.contiguous().T
        assert torch.equal(
            kernels.gemm_a8w8_blockscale_bpreshuffle(x[rows], *shuffled, w_scale), scaled[rows]
        )


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_a_group_has_the_same_bits_beside_any_others(dtype, path):
    problem = k_grouped(512, 1024, [256] * 12, dtype)
    a, b, d, _, _, c = problem.arguments
    a, b = ((x[0][: len(x[1]) * 256], x[1][:, :2]) if dtype == FP8 else x[:256] for x in (a, b))
    (alone,) = problem.function(a, b, torch.empty_like(d[:1]), [256], None, c[:1])
    assert torch.equal(alone, problem()[0][:1])


def test_a_ragged_group_is_untouched_by_infinities_in_its_neighbours(path):
    problem = k_grouped(136, 264, [70, 33, 100])
    before = problem()[0][1].clone()
    for operand in problem.arguments[:2]:
        operand[:70], operand[103:] = torch.inf, torch.inf
    assert torch.equal(problem()[0][1], before)


def test_misaligned_operands_give_the_bits_of_aligned_ones():
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    for problem in (
        blockscale(40, 272, 416),
        blockscale(40, 272, 416, shuffled=False),
        k_grouped(72, 136, [70, 9]),
    ):
        a, b, *rest = problem.arguments
        expected = [each.clone() for each in problem()]
        assert_same_bits(problem.function(shifted(a), shifted(b), *rest), expected)
    problem = k_grouped(72, 136, [128, 256], FP8)
    a, b, *rest = problem.arguments
    expected = [each.clone() for each in problem()]
    assert_same_bits(problem.function((shifted(a[0]), a[1]), (shifted(b[0]), b[1]), *rest), expected)


def test_a_sequence_has_the_same_bits_in_any_batch(path):
    problem = recurrence(8, 200, 32)
    k, w, u, g, _, initial = problem.arguments[:6]
    alone = kernels.chunk_gated_delta_rule_fwd_h(k[5:6], w[5:6], u[5:6], g[5:6], None, initial[5:6], True)
    assert_same_bits(alone, [each[5:6] for each in problem()])


def test_a_sequence_is_untouched_by_infinities_in_the_next(path):
    problem = recurrence(1, [70, 64], 2)
    before = problem()
    for tensor in problem.arguments[:4]:
        tensor[:, 70:] = torch.inf
    h, v_new, final = problem()
    assert_same_bits((h[:, :2], v_new[:, :70], final[0]), (before[0][:, :2], before[1][:, :70], before[2][0]))


@pytest.mark.parametrize("splits", [None, 16])
def test_dependent_launches_wait_for_the_kernel_before(splits, path):
    """Each launch reads, as its b, the d that the one before it wrote."""
    a = [prenorm(1024, 1, k).arguments[0] for k in (7168, 64)]
    b = prenorm(1, 64, 7168).arguments[1]

    def chain(dependent):
        d = torch.full((splits or 1, 1024, 64), torch.nan, device="cuda")
        out, sums = torch.empty(1024, 24, device="cuda"), torch.empty(d.shape[:2], device="cuda")
        graph = torch.cuda.CUDAGraph()
        kernels.set_pdl(dependent)
        try:
            with torch.cuda.graph(graph):
                kernels.tf32_hc_prenorm_gemm(a[0], b, d, sums, splits or 1)
                kernels.tf32_hc_prenorm_gemm(a[1], d[-1, -24:], out, sums[0])
        finally:
            kernels.set_pdl(False)
        graph.replay()
        return out, sums

    assert_same_bits(chain(True), chain(False))


@pytest.mark.parametrize("name", TYPICAL)
def test_replays_in_a_cuda_graph(name, path):
    problem = TYPICAL[name]()
    expected = [each.clone() for each in problem()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = problem()
    for each in results:
        each.fill_(torch.nan)
    graph.replay()
    assert_same_bits(results, expected)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_cuda_graph_needs_the_number_of_chunks():
    arguments = TYPICAL["recurrence_joined"]().arguments[:-1]
    with (
        pytest.raises(InputError, match="pass chunk_indices or cu_seqlens_cpu"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        kernels.chunk_gated_delta_rule_fwd_h(*arguments)


def test_compiles_whole_with_inductor():
    makers = [*TYPICAL.values(), partial(k_grouped, 256, 256, [128, 64], c="d")]
    cases = [make() for make in makers]
    compiled = torch.compile(lambda calls: [function(*given) for function, given in calls], fullgraph=True)
    for results, make in zip(
        compiled([(case.function, case.arguments) for case in cases]), makers, strict=True
    ):
        assert_same_bits(results, make()())
