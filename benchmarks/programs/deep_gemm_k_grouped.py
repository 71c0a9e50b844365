"""DeepGEMM's k-grouped GEMM, for `unrace run`. Needs the `sgl-deep-gemm` wheel and a CUDA build of torch.

With 2 groups of 192 x 3072, a release without the fix of its pull request 415 lets a cluster straddle two
groups, and hangs. Never run that on a card. With the argument `even`, the shape is one that works.
"""

import sys

import deep_gemm
import torch

GROUPS, K = 2, 128
m, n = (128, 256) if "even" in sys.argv else (192, 3072)
a, b = (torch.randn(GROUPS, rows, K, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
scaled = [(each.flatten(), torch.ones(GROUPS, each.shape[1], device="cuda").T) for each in (a, b)]
out, sizes = torch.zeros(GROUPS, m, n, device="cuda"), [K] * GROUPS
deep_gemm.k_grouped_fp8_gemm_nt_contiguous(*scaled, out, sizes, torch.tensor(sizes, device="cuda").int(), out)
print("right" if torch.allclose(out, a.float() @ b.float().mT, atol=0.1) else "wrong")
