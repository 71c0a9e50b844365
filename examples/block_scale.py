"""Checks an FP8 GEMM with block scales for an AMD gfx950. `--fixed` keeps the scaling in scalar FMAs."""

import sys

import triton
import triton.language as tl

import unrace


@triton.jit
def scalar_fma(x, y, z):
    return tl.inline_asm_elementwise("v_fma_f32 $0, $1, $2, $3", "=v,v,v,v", [x, y, z], tl.float32, True, 1)


@triton.jit
def block_scale_gemm(a, b, a_scales, b_scales, c, N, K, FIXED: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    cols = tl.program_id(1) * 32 + tl.arange(0, 32)
    total = tl.zeros((64, 32), tl.float32)
    for block in range(K // 128):
        inner = block * 128 + tl.arange(0, 128)
        left = tl.load(a + rows[:, None] * K + inner)
        right = tl.load(b + cols * K + inner[:, None])
        product = tl.dot(left, right)
        scales = tl.load(a_scales + rows * (K // 128) + block) * tl.load(b_scales + block)
        if FIXED:
            total = scalar_fma(product, scales[:, None], total)
        else:
            total += product * scales[:, None]
    tl.store(c + rows[:, None] * N + cols, total.to(tl.bfloat16))


M, N, K = 8192, 512, 4096
report = unrace.check(
    block_scale_gemm,
    (M // 64, N // 32),
    unrace.TensorSpec((M, K), "float8_e4m3fn"),
    unrace.TensorSpec((N, K), "float8_e4m3fn"),
    unrace.TensorSpec((M, K // 128), "float32"),
    unrace.TensorSpec((K // 128,), "float32"),
    unrace.TensorSpec((M, N), "bfloat16"),
    N,
    K,
    FIXED="--fixed" in sys.argv,
    num_warps=1,
    matrix_instr_nonkdim=16,
    arch="gfx950",
)
print(unrace.render(report), end="")
sys.exit(report.exit_code(strict=True))
