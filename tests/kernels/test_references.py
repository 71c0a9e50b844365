"""The references and layouts, against statements of them that are simpler still."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from unrace import InputError, kernels  # noqa: E402
from unrace.kernels import blockscale_gemm, delta_rule, k_grouped_gemm, prenorm_gemm  # noqa: E402
from unrace.kernels.arguments import FP8  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@given(st.integers(1, 3), st.integers(1, 4), st.data())
def test_shuffle_weight_makes_each_tile_contiguous(row_tiles, k_pairs, data):
    n, k = 16 * row_tiles, 32 * k_pairs
    row, column = data.draw(st.integers(0, n - 1)), data.draw(st.integers(0, k - 1))
    weight = torch.zeros(n, k, dtype=torch.uint8)
    weight[row, column] = 1
    shuffled = kernels.shuffle_weight(weight, layout=(16, 16))
    tile = row // 16 * (k // 16) + column // 16
    assert shuffled.shape == (n, k)
    assert shuffled.flatten().nonzero().item() == 256 * tile + 16 * (row % 16) + column % 16


def test_shuffle_weight_takes_views_and_stacks():
    stack = torch.randint(100, (2, 32, 16), dtype=torch.int8).mT
    assert torch.equal(kernels.shuffle_weight(stack)[1], kernels.shuffle_weight(stack[1].contiguous()))


def test_shuffle_weight_refuses_other_layouts():
    with pytest.raises(InputError, match=r"layout must be \(16, 16\)"):
        kernels.shuffle_weight(torch.zeros(32, 32, dtype=torch.uint8), layout=(32, 16))


def test_blockscale_scales_cover_128_values_and_128_rows():
    ones = torch.ones(130, 200).to(FP8)
    product = blockscale_gemm.reference(
        ones[:1], ones, torch.tensor([[2.0, 3.0]]), torch.tensor([[1.0, 10.0], [5.0, 0.0]])
    )
    assert product[0, [0, 127, 128]].tolist() == [128 * 2 + 72 * 30] * 2 + [128 * 10]


def test_k_grouped_fp8_values_are_whole_matrices_back_to_back():
    first, second = torch.tensor([[1.0], [2.0]]).expand(2, 128), torch.tensor([[3.0], [4.0]]).expand(2, 256)
    a = torch.cat([first.flatten(), second.flatten()]).to(FP8), torch.tensor([[1.0, 1.0, 2.0]] * 2)
    b = torch.ones(384).to(FP8), torch.ones(1, 3)
    d = k_grouped_gemm.reference_fp8(a, b, [128, 0, 256], torch.ones(3, 2, 1))
    assert d[..., 0].tolist() == [[129, 257], [1, 1], [3 * 384 + 1, 4 * 384 + 1]]


def test_the_first_splits_take_the_spare_blocks():
    d, sqr_sum = prenorm_gemm.reference(torch.full((1, 300), 2.0), torch.ones(1, 300), 3)
    assert (d.flatten().tolist(), sqr_sum.flatten().tolist()) == ([256, 256, 88], [512, 512, 176])


def test_chunks_of_one_token_are_the_gated_delta_rule():
    """S <- a (S - b k k^T S) + b k v^T, for which w = a b k and u = b v."""
    k, v = torch.randn(2, 5, 4).double()
    decay, beta = torch.rand(2, 5, 1).double()
    state = torch.zeros(4, 4).double()
    for t in range(5):
        state = decay[t] * (state - beta[t] * torch.outer(k[t], k[t] @ state)) + beta[t] * torch.outer(
            k[t], v[t]
        )
    tokens = (each[None, :, None] for each in (k, decay * beta * k, beta * v))
    torch.testing.assert_close(
        delta_rule.reference(*tokens, decay.log2()[None], chunk_size=1)[2][0, 0], state
    )


def test_joined_sequences_are_independent():
    k, w, u = torch.randn(3, 1, 40, 2, 4) / 4
    g, initial = -torch.rand(1, 40, 2), torch.randn(2, 2, 4, 4)
    h, v_new, final = delta_rule.reference(k, w, u, g, None, initial, 16, torch.tensor([0, 17, 40]))
    alone = delta_rule.reference(k[:, 17:], w[:, 17:], u[:, 17:], g[:, 17:], None, initial[1:], 16)
    torch.testing.assert_close((h[:, 2:], v_new[:, 17:], final[1:]), alone)
