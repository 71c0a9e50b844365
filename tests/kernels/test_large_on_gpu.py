"""Tensors of over 2^31 elements. Their last rows are compared with a call on those alone."""

import pytest

torch = pytest.importorskip("torch")

from benchmarks.kernels import problems  # noqa: E402
from benchmarks.kernels.problems import FP8, blockscale, k_grouped, matmul, prenorm, recurrence  # noqa: E402
from unrace import kernels  # noqa: E402

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _needs_memory():
    if torch.cuda.get_device_properties().total_memory < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    yield
    torch.cuda.empty_cache()


def test_matmul(path):
    a, b = matmul(2**22 + 300, 512, 512).arguments
    assert problems.relative_error(kernels.matmul(a, b)[-500:], a[-500:].double() @ b.double()) < 5e-4
    assert problems.relative_error(kernels.matmul(b, a.T)[:, -500:], b.double() @ a[-500:].double().T) < 5e-4


def test_blockscale(path):
    x, w, x_scale, w_scale, _ = blockscale(2**22 + 256, 512, 512, shuffled=False).arguments
    tail = kernels.gemm_a8w8_blockscale(x[-512:], w, x_scale[-512:], w_scale)
    assert torch.equal(kernels.gemm_a8w8_blockscale(x, w, x_scale, w_scale)[-512:], tail)
    scales = x_scale[:512].T.contiguous().T, x_scale[: len(x) // 128]
    tail = kernels.gemm_a8w8_blockscale(w, x[-512:], scales[0], scales[1][-4:])
    assert torch.equal(
        kernels.gemm_a8w8_blockscale_bpreshuffle(w, kernels.shuffle_weight(x), *scales)[:, -512:], tail
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_k_grouped(dtype, path):
    m, n, ks = 2**22 + 256, 256, [512, 128]
    problem = k_grouped(m, n, ks, dtype, c="d")
    a, b, d = problem.arguments[:3]
    if dtype == FP8:
        a, b = (a[0][-512 * 128 :], a[1][-512:, -1:]), (b[0][-n * 128 :], b[1][:, -1:])
    else:
        a, b = a[-128:, -512:].contiguous(), b[-128:]
    tail = d[-1:, -512:].clone()
    problem.function(a, b, tail, [128], None, tail)
    assert torch.equal(problem()[0][-1:, -512:], tail)


def test_prenorm(path):
    problem = prenorm(2**16 + 100, 24, 2**15)
    a, b = problem.arguments[:2]
    d, sqr_sum = problem()
    assert problems.relative_error(d[-200:], a[-200:].double() @ b.double().T) < problems.TF32_PRODUCTS
    assert problems.relative_error(sqr_sum[-200:], a[-200:].double().square().sum(1)) < problems.FP32_SUMS


def test_recurrence(path):
    problem = recurrence(65, 8200, 32)
    k, w, u, g, _, initial = problem.arguments[:6]
    alone = kernels.chunk_gated_delta_rule_fwd_h(k[-1:], w[-1:], u[-1:], g[-1:], None, initial[-1:], True)
    assert all(torch.equal(whole[-1:], last) for whole, last in zip(problem(), alone, strict=True))
