"""DeepGEMM's dense and grouped GEMMs, for `unrace run`. Needs the `sgl-deep-gemm` wheel."""

import deep_gemm
import torch

M, N, K = 512, 1024, 1024


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape).to(dtype).cuda()


def scaled(*shape: int, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    scales = torch.rand(*shape[:-2], shape[-2] // rows, shape[-1] // 128).cuda()
    return random(*shape, dtype=torch.float8_e4m3fn), scales


out = random(M, N)
groups = torch.arange(4, dtype=torch.int32).repeat_interleave(M // 4).cuda()
deep_gemm.bf16_gemm_nt(random(M, K), random(N, K), out)
deep_gemm.fp8_gemm_nt(scaled(M, K, rows=1), scaled(N, K, rows=128), out)
deep_gemm.m_grouped_bf16_gemm_nt_contiguous(random(M, K), random(4, N, K), out, groups)
sums, products = random(M, dtype=torch.float32), random(M, 24, dtype=torch.float32)
deep_gemm.tf32_hc_prenorm_gemm(random(M, K), random(24, K, dtype=torch.float32), products, sums)
torch.cuda.synchronize()
