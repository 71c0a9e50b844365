"""fla-core's chunked gated delta rule, forward and backward, on a batch and on packed sequences.

An ordinary CUDA program: `unrace run --arch sm_103 benchmarks/programs/fla_delta_rule.py`.
"""

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

HEADS, WIDTH = 4, 128


def step(batch: int, tokens: int, cu_seqlens: torch.Tensor | None = None) -> None:
    shape = (batch, tokens, HEADS)
    q, k, v = (torch.randn(*shape, WIDTH, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    g = torch.nn.functional.logsigmoid(torch.randn(shape, device="cuda"))
    beta = torch.rand(shape, device="cuda", dtype=torch.bfloat16)
    inputs = [tensor.requires_grad_() for tensor in (q, k, v, g, beta)]
    out, _ = chunk_gated_delta_rule(*inputs, cu_seqlens=cu_seqlens, use_qk_l2norm_in_kernel=True)
    out.sum().backward()


if __name__ == "__main__":
    step(2, 512)
    step(1, 1000, torch.tensor([0, 15, 300, 1000], device="cuda", dtype=torch.int32))
