"""d = a b^T in TF32 and each row's sum of squares. Grid: (row blocks, splits, column blocks)."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from unrace.kernels.portable import launch

ROWS, COLUMNS = tl.constexpr(32), tl.constexpr(32)


def run(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor, split_k: int, dependent: bool
) -> None:
    splits, m, n = d.shape
    grid = (triton.cdiv(m, ROWS.value), splits, triton.cdiv(n, COLUMNS.value))
    sizes = m, n, a.shape[1], a.stride(0), b.stride(0), d.stride(0), d.stride(1)
    options = {"num_warps": 4, "num_stages": 4} | ({"launch_pdl": True} if dependent else {})
    launch(
        portable_prenorm_gemm, grid, a, b, d, sqr_sum, *sizes, BLOCK_K=split_k, DEPENDENT=dependent, **options
    )


@triton.jit
def _round_to_tf32(values):
    """To nearest. Left alone, the tensor core would cut the low bits off, and bias every product."""
    rounded = ((values.to(tl.uint32, bitcast=True) + 0x1000) & 0xFFFFE000).to(tl.float32, bitcast=True)
    return tl.where(values == values, rounded, values)


@triton.jit(do_not_specialize=["m", "n", "d_split", "d_row"])
def portable_prenorm_gemm(
    a,
    b,
    d,
    square_sums,
    m,
    n,
    k,
    a_row,
    b_row,
    d_split,
    d_row,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(2).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    split, blocks = tl.program_id(1), tl.cdiv(k, BLOCK_K)
    each, spare = blocks // tl.num_programs(1), blocks % tl.num_programs(1)
    first = split * each + tl.minimum(split, spare)
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
    products, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, BLOCK_K), tl.float32)
    for block in range(first, first + each + (split < spare).to(tl.int32)):
        depth = block * BLOCK_K + tl.arange(0, BLOCK_K)
        left = tl.load(
            a + rows[:, None] * a_row + depth[None, :], (rows[:, None] < m) & (depth[None, :] < k), 0.0
        )
        right = tl.load(
            b + columns[None, :] * b_row + depth[:, None], (columns[None, :] < n) & (depth[:, None] < k), 0.0
        )
        left = left.to(tl.float32)
        products = tl.dot(left, _round_to_tf32(right), products)
        squares += left * left
    d += split.to(tl.int64) * d_split + rows[:, None] * d_row + columns[None, :]
    tl.store(d, products, (rows[:, None] < m) & (columns[None, :] < n))
    square_sums += split.to(tl.int64) * m + rows[:, None]
    if tl.program_id(2) == 0:
        tl.store(square_sums, tl.sum(squares, 1, keep_dims=True), rows[:, None] < m)
