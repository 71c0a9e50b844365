"""What a warm call does and does not do, against a stand-in for the driver."""

import ctypes
import struct

import pytest

torch = pytest.importorskip("torch")

from benchmarks.kernels.problems import blockscale, matmul, prenorm  # noqa: E402
from unrace import InputError, ToolError, kernels  # noqa: E402
from unrace.kernels import blockscale_gemm, dense_gemm, operators, prenorm_gemm  # noqa: E402
from unrace.kernels.hopper import driver  # noqa: E402
from unrace.kernels.target import Target  # noqa: E402

CONTEXT = 7


class FakeDriver:
    """A tensor map holds only its address. A launch is kept as its stream and its parameters' first bytes."""

    def __init__(self):
        self.contexts, self.stream, self.status = [CONTEXT], 1, 0
        self.encoded, self.launches = 0, []

    def cuCtxGetCurrent(self, context):
        context._obj.value = self.contexts[-1]

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context.value)

    def cuCtxPopCurrent_v2(self, _):
        self.contexts.pop()

    def cuGetErrorString(self, _, text):
        text._obj.value = b"out of resources"

    def cuTensorMapEncodeTiled(self, target, _type, _rank, address, *_):
        self.encoded += 1
        self.cuTensorMapReplaceAddress(target, address)

    def cuTensorMapReplaceAddress(self, target, address):
        ctypes.c_uint64.from_address(target.value).value = address.value

    def cuLaunchKernelEx(self, config, _function, parameters, _extra):
        assert self.contexts[-1] == CONTEXT
        first_words = [struct.unpack("<Q", ctypes.string_at(each, 8))[0] for each in parameters]
        self.launches.append((config._obj.stream, first_words))
        return self.status


@pytest.fixture
def gpu(monkeypatch):
    fake = FakeDriver()
    monkeypatch.setattr(driver, "library", lambda: fake)
    monkeypatch.setattr(driver, "primary_context", lambda _: ctypes.c_void_p(CONTEXT))
    monkeypatch.setattr(driver, "function", lambda *_: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: fake.stream, raising=False)
    for module in (dense_gemm, blockscale_gemm, prenorm_gemm):
        monkeypatch.setattr(module, "target_of", lambda _: Target("sm_90", 132))
    yield fake
    operators.forget_plans()


def test_it_follows_its_tensors_and_the_stream_without_planning_or_encoding(gpu, monkeypatch):
    first, second = (blockscale(16, 256, 256, shuffled=False, device="cpu") for _ in range(2))
    results, encoded = [first()[0]], gpu.encoded
    monkeypatch.setattr(blockscale_gemm, "target_of", None)
    gpu.stream = 2
    results += [second()[0], first()[0]]
    assert gpu.encoded == encoded > 0
    for (stream, words), problem, result, expected_stream in zip(
        gpu.launches, (first, second, first), results, (1, 2, 2), strict=True
    ):
        _, w, x_scale, w_scale, _ = problem.arguments
        assert stream == expected_stream
        assert words == [each.data_ptr() for each in (w, result, x_scale, w_scale)]


def test_other_strides_or_alignment_get_a_plan_of_their_own(gpu):
    a, b = matmul(16, 256, 264, layout="nt", device="cpu").arguments
    for weight in (b[:256], b[:256].contiguous(), b[1:257]):
        kernels.matmul(a[:, :256], weight)
    first, _, copied, from_copy = (words[0] for _, words in gpu.launches)
    assert (first, copied, from_copy % 16) == (b.data_ptr(), b[1:].data_ptr(), 0)
    assert sum(map(len, operators._plans.values())) == 3


def test_calls_that_differ_only_in_type_or_shape_keep_their_own_plans(gpu, monkeypatch):
    sizes = [(16, 256, 256, torch.float16), (16, 256, 256, torch.bfloat16), (32, 512, 128, torch.float16)]
    calls = [matmul(*each, device="cpu") for each in sizes]
    for call in calls:
        call()
    monkeypatch.setattr(dense_gemm, "target_of", None)
    assert [(*call()[0].shape, call()[0].dtype) for call in calls] == [
        (m, n, kind) for m, n, _, kind in sizes
    ]


def test_one_tensor_given_twice_stays_warm(gpu, monkeypatch):
    a, b = matmul(64, 64, 64, device="cpu").arguments
    kernels.matmul(a, a)
    monkeypatch.setattr(dense_gemm, "target_of", None)
    kernels.matmul(a, a), kernels.matmul(a, b)
    assert len(gpu.launches) == 3


def test_it_still_refuses_wrong_arguments(gpu):
    a, b, d, sqr_sum, _ = prenorm(64, 24, 128, device="cpu").arguments
    kernels.tf32_hc_prenorm_gemm(a, b, d, sqr_sum)
    with pytest.raises(InputError, match="d overlaps sqr_sum"):
        kernels.tf32_hc_prenorm_gemm(a, b, d, d.view(-1)[:64])
    with pytest.raises(InputError, match=r"b must be torch\.float32"):
        kernels.tf32_hc_prenorm_gemm(a, b.int(), d, sqr_sum)
    assert len(gpu.launches) == 1


def test_it_leaves_another_context_current_even_if_the_launch_fails(gpu):
    problem = matmul(16, 256, 256, device="cpu")
    problem()
    gpu.contexts, gpu.status = [3], 701
    with pytest.raises(ToolError, match="cuLaunchKernelEx: out of resources"):
        problem()
    assert gpu.contexts == [3]


def test_only_so_many_plans_are_kept(gpu, monkeypatch):
    monkeypatch.setattr(operators, "MAX_PLANS", 3)
    for m in range(1, 9):
        matmul(m, 64, 64, device="cpu")()
    assert len(gpu.launches) == 8 and 0 < len(operators._plans) <= 3
