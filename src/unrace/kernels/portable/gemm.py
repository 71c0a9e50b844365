"""d = c + a b^T, for 16-bit operands and for scaled FP8 ones. One tile size serves every shape."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from unrace.kernels.portable import launch
from unrace.kernels.portable.ordering import lacks_copy_fence, lacks_tensor_memory_barrier
from unrace.kernels.target import Target

BLOCK = tl.constexpr(128)  # rows and columns of a tile
BAND_ROWS = tl.constexpr(8)  # tiles; neighbours in a band share their operands in L2


def half_gemm(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None, d: torch.Tensor, target: Target
) -> None:
    """a is [M, K] and b [N, K], with any strides. c and d are contiguous."""
    sizes = *d.shape, a.shape[1], *a.stride(), *b.stride()
    stages = 1 if lacks_copy_fence(target) else 3
    launch(portable_half_gemm, _grid(d), a, b, c, d, *sizes, BLOCK_K=64, num_warps=8, num_stages=stages)


def fp8_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scales: torch.Tensor,
    b_scales: torch.Tensor,
    c: torch.Tensor | None,
    d: torch.Tensor,
    target: Target,
    *,
    b_scale_rows: int,
    shuffled: bool = False,
) -> None:
    """Scales are indexed [row, K block]; each of b's spans `b_scale_rows`."""
    sizes = *d.shape, a.shape[1], *a.stride(), *b.stride(), *a_scales.stride(), *b_scales.stride()
    is_unsafe = lacks_copy_fence(target) or lacks_tensor_memory_barrier(target)
    launch(
        portable_fp8_gemm,
        _grid(d),
        *(a, b, a_scales, b_scales, c, d, *sizes),
        B_SCALE_ROWS=b_scale_rows,
        SHUFFLED=shuffled,
        IS_AMD=target.is_amd,
        # After the 32x32 MFMA, LLVM can leave a wait state too few.
        **({"matrix_instr_nonkdim": 16} if target.is_amd else {}),
        num_warps=8,
        num_stages=1 if is_unsafe else 2 if target.is_amd else 3,
    )


def _grid(d: torch.Tensor) -> tuple[int]:
    return (triton.cdiv(d.shape[0], BLOCK.value) * triton.cdiv(d.shape[1], BLOCK.value),)


@triton.jit
def _tile(m, n):
    band_tiles = BAND_ROWS * tl.cdiv(n, BLOCK)
    first_row, in_band = tl.program_id(0) // band_tiles * BAND_ROWS, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(m, BLOCK) - first_row, BAND_ROWS)
    return (first_row + in_band % height) * BLOCK + tl.arange(
        0, BLOCK
    ), in_band // height * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _write(sums, c, d, rows, columns, m, n):
    offsets = rows[:, None].to(tl.int64) * n + columns[None, :]
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    if c is not None:
        sums += tl.load(c + offsets, inside)
    tl.store(d + offsets, sums.to(d.dtype.element_ty), inside)


@triton.jit
def portable_half_gemm(a, b, c, d, m, n, k, a_row, a_step, b_row, b_step, BLOCK_K: tl.constexpr):
    rows, columns = _tile(m, n)
    a += rows[:, None].to(tl.int64) * a_row
    b += columns[None, :].to(tl.int64) * b_row
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        left = tl.load(
            a + depth[None, :].to(tl.int64) * a_step, (rows[:, None] < m) & (depth[None, :] < k), 0.0
        )
        right = tl.load(
            b + depth[:, None].to(tl.int64) * b_step, (columns[None, :] < n) & (depth[:, None] < k), 0.0
        )
        sums = tl.dot(left, right, sums)
    _write(sums, c, d, rows, columns, m, n)


@triton.jit
def _unpaired(values, IS_AMD: tl.constexpr):
    """Hides each value from LLVM's vectoriser: on gfx950, packed FP32 arithmetic misreads beside MFMAs."""
    if IS_AMD:
        values = tl.inline_asm_elementwise("; $0", "=v,0", [values], tl.float32, is_pure=True, pack=1)
    return values


@triton.jit
def portable_fp8_gemm(
    a, b, a_scales, b_scales, c, d, m, n, k,
    a_row, a_step, b_row, b_step, a_scale_row, a_scale_step, b_scale_row, b_scale_step,
    B_SCALE_ROWS: tl.constexpr, SHUFFLED: tl.constexpr, IS_AMD: tl.constexpr,
):  # fmt: skip
    rows, columns = _tile(m, n)
    a += rows[:, None].to(tl.int64) * a_row
    if SHUFFLED:
        b += (columns[None, :] // 16 * 16).to(tl.int64) * k + columns[None, :] % 16 * 16
    else:
        b += columns[None, :].to(tl.int64) * b_row
    a_scales += rows.to(tl.int64) * a_scale_row
    b_scales += (columns // B_SCALE_ROWS).to(tl.int64) * b_scale_row
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, 128):
        depth = (start + tl.arange(0, 128)).to(tl.int64)
        b_offsets = depth // 16 * 256 + depth % 16 if SHUFFLED else depth * b_step
        left = tl.load(a + depth[None, :] * a_step, (rows[:, None] < m) & (depth[None, :] < k), 0.0)
        right = tl.load(b + b_offsets[:, None], (columns[None, :] < n) & (depth[:, None] < k), 0.0)
        row_scales, column_scales = tl.load(a_scales, rows < m, 0.0), tl.load(b_scales, columns < n, 0.0)
        scaled = _unpaired(tl.dot(left, right) * row_scales[:, None], IS_AMD)
        sums = _unpaired(tl.fma(scaled, column_scales[None, :], sums), IS_AMD)
        a_scales += a_scale_step
        b_scales += b_scale_step
    _write(sums, c, d, rows, columns, m, n)
