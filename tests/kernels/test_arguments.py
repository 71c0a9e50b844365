"""A wrong argument is named before anything is launched."""

import re

import pytest

torch = pytest.importorskip("torch")

from benchmarks.kernels.problems import FP8, blockscale, k_grouped, matmul, prenorm, recurrence  # noqa: E402
from unrace import InputError, kernels  # noqa: E402

VALID = {
    "matmul": lambda: matmul(4, 8, 16, device="cpu"),
    "blockscale": lambda: blockscale(4, 16, 256, device="cpu"),
    "bf16": lambda: k_grouped(8, 16, [3, 5], device="cpu"),
    "fp8": lambda: k_grouped(8, 16, [128, 256], FP8, device="cpu"),
    "prenorm": lambda: prenorm(4, 24, 128, 2, device="cpu"),
    "recurrence": lambda: recurrence(1, [3, 7], 2, device="cpu"),
}


def gappy(tensor):
    return torch.empty(*tensor.shape, 2, dtype=tensor.dtype)[..., 0]


# The call, the position of the argument to spoil, how to spoil it, and what the error says.
MISTAKES = [
    ("matmul", 0, lambda a: a.float(), "a must be torch.float16 or torch.bfloat16, not torch.float32"),
    ("matmul", 0, lambda a: a.tolist(), "a must be a dense torch.Tensor, not list"),
    ("matmul", 0, lambda a: a.to_sparse(), "a must be a dense torch.Tensor, not torch.sparse_coo"),
    ("matmul", 0, lambda a: a[0], "a must have shape [M, K], not [16]"),
    ("matmul", 0, lambda a: a[:1].expand(2**31, 16), "no dimension may exceed"),
    ("matmul", 1, lambda b: b.bfloat16(), "b must be torch.float16, not torch.bfloat16"),
    ("matmul", 1, lambda b: b[1:], "b must have shape [16, N], not [15, 8]"),
    ("matmul", 1, lambda b: b.to("meta"), "b is on meta, but a is on cpu"),
    ("blockscale", 0, lambda x: x.half(), "XQ must be torch.float8_e4m3fn"),
    ("blockscale", 1, lambda w: w[:8], "N a multiple of 16 and K of 32, not [8, 256]"),
    ("blockscale", 1, gappy, "WQ must be contiguous"),
    ("blockscale", 2, lambda scales: scales.T, "x_scale must have shape [4, 2], not [2, 4]"),
    ("blockscale", 2, gappy, "x_scale must be dense in [K/128, M] order"),
    ("blockscale", 3, lambda scales: scales.half(), "w_scale must be torch.float32"),
    ("blockscale", 4, lambda _: torch.float32, "dtype must be torch.float16 or torch.bfloat16"),
    ("bf16", 0, gappy, "a must be contiguous"),
    ("bf16", 2, lambda d: d.bfloat16(), "d must be torch.float32"),
    ("bf16", 3, lambda _: [3, 4], "a must have shape [7, 8], not [8, 8]"),
    ("bf16", 3, lambda _: [9, -1], "ks must be a list of non-negative integers"),
    ("bf16", 3, torch.tensor, "ks must be a list of non-negative integers"),
    ("bf16", 3, lambda _: [8], "d must have shape [1, M, N], not [2, 8, 16]"),
    ("bf16", 4, lambda layout: layout.long(), "grouped_layout must be torch.int32"),
    ("bf16", 5, lambda c: c[:1], "c must have shape [2, 8, 16], not [1, 8, 16]"),
    ("fp8", 0, lambda a: a[0], "a must be a pair of tensors"),
    ("fp8", 0, lambda a: (a[0][1:], a[1]), "a[0] must hold 8 x 384 values, not 3071"),
    ("fp8", 1, lambda b: (b[0], b[1].T), "b[1] must have shape [16, 3], not [3, 16]"),
    ("fp8", 3, lambda _: [100, 284], "multiple of 128"),
    ("prenorm", 0, gappy, "a must have stride 1 in its last dimension"),
    ("prenorm", 1, lambda b: b.bfloat16(), "b must be torch.float32"),
    ("prenorm", 1, lambda b: b[:0], "b must have from 1 to 65535 rows, not 0"),
    ("prenorm", 2, lambda d: d[:1].expand(2, 4, 24), "d has elements that share memory"),
    ("prenorm", 3, gappy, "sqr_sum must be contiguous"),
    ("prenorm", 4, lambda _: None, "d must have shape [4, 24], not [2, 4, 24]"),
    ("prenorm", 4, lambda _: 0, "num_splits must be None or an integer from 1"),
    ("recurrence", 0, lambda k: k.repeat(1, 1, 2, 1), "u's 2 heads must be a multiple of k's 4"),
    ("recurrence", 1, gappy, "w must be contiguous"),
    ("recurrence", 2, lambda u: u.half(), "u must be torch.bfloat16"),
    ("recurrence", 3, lambda g: g[:, 1:], "g must have shape [1, 10, 2]"),
    ("recurrence", 5, lambda state: state[:1], "initial_state must have shape [2, 2, 128, 128]"),
    ("recurrence", 7, lambda _: 48, "chunk_size must be one of (16, 32, 64), not 48"),
    ("recurrence", 10, lambda bounds: bounds.float(), "cu_seqlens must be torch.int32 or torch.int64"),
    ("recurrence", 11, lambda bounds: bounds.flip(0), "cu_seqlens must never decrease"),
    ("recurrence", 11, lambda bounds: bounds + 1, "between 0 and k's 10 tokens"),
]


def assert_refused(call, message, arch="sm_90"):
    with kernels.record(arch) as launches, pytest.raises(InputError, match=re.escape(message)):
        call()
    assert not launches


@pytest.mark.parametrize(("name", "position", "spoil", "message"), MISTAKES, ids=[row[3] for row in MISTAKES])
def test_names_the_mistake(name, position, spoil, message):
    problem = VALID[name]()
    arguments = list(problem.arguments)
    arguments[position] = spoil(arguments[position])
    assert_refused(lambda: problem.function(*arguments), message)


@pytest.mark.parametrize("name", VALID)
def test_refuses_tensors_that_are_not_on_a_gpu(name):
    with pytest.raises(InputError, match="must be on a GPU, not on cpu"):
        VALID[name]()()


@pytest.mark.parametrize("name", ["blockscale", "fp8"])
def test_refuses_fp8_where_there_is_none(name):
    assert_refused(VALID[name](), "sm_80 has no float8_e4m3fn arithmetic", "sm_80")


def test_refuses_a_c_that_is_partly_d():
    a, b, _, ks, *_ = VALID["bf16"]().arguments
    both = torch.zeros(3, 8, 16)
    assert_refused(
        lambda: kernels.k_grouped_bf16_gemm_tn_contiguous(a, b, both[1:], ks, c=both[:2]), "d overlaps c"
    )


@pytest.mark.parametrize(
    ("option", "message"),
    [({"recipe": (1, 1, 32)}, "recipe must be"), ({"use_psum_layout": True}, "not supported")],
)
def test_refuses_the_layouts_of_other_architectures(option, message):
    assert_refused(
        lambda: kernels.k_grouped_fp8_gemm_nt_contiguous(*VALID["fp8"]().arguments, **option), message
    )


def test_empty_problems_launch_nothing():
    with kernels.record() as launches:
        assert torch.equal(matmul(3, 5, 0, device="cpu")()[0], torch.zeros(3, 5, dtype=torch.float16))
        assert blockscale(0, 16, 128, device="cpu")()[0].shape == (0, 16)
        assert k_grouped(8, 8, [], device="cpu")()[0].shape == (0, 8, 8)
        assert prenorm(0, 24, 64, device="cpu")()[0].shape == (0, 24)
        assert not any(each.any() for each in prenorm(3, 24, 0, device="cpu")())
        assert recurrence(0, 64, 2, device="cpu")()[0].shape == (0, 1, 2, 128, 128)
    assert not launches
