"""Six of liger-kernel's operations, forward and backward, at the sizes of an 8B language model.

An ordinary CUDA program: `unrace run --arch sm_90 benchmarks/programs/liger_operations.py`.
"""

import torch
from liger_kernel.ops import (
    LigerCrossEntropyFunction,
    LigerGELUMulFunction,
    LigerLayerNormFunction,
    LigerRMSNormFunction,
    LigerRopeFunction,
    LigerSiLUMulFunction,
)

BATCH, TOKENS, HIDDEN, INNER, VOCABULARY = 2, 1024, 4096, 14336, 128256


def leaf(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def backward(*outputs: torch.Tensor) -> None:
    torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])


if __name__ == "__main__":
    backward(LigerRMSNormFunction.apply(leaf(BATCH, TOKENS, HIDDEN), leaf(HIDDEN), 1e-6))
    backward(LigerLayerNormFunction.apply(leaf(BATCH, TOKENS, HIDDEN), leaf(HIDDEN), leaf(HIDDEN), 1e-6))
    for gated in (LigerSiLUMulFunction, LigerGELUMulFunction):
        backward(gated.apply(leaf(BATCH, TOKENS, INNER), leaf(BATCH, TOKENS, INNER)))
    cos, sin = torch.randn(2, 1, TOKENS, 128, device="cuda", dtype=torch.bfloat16)
    backward(*LigerRopeFunction.apply(leaf(BATCH, 32, TOKENS, 128), leaf(BATCH, 8, TOKENS, 128), cos, sin))
    labels = torch.randint(VOCABULARY, (BATCH * TOKENS,), device="cuda")
    loss, *_ = LigerCrossEntropyFunction.apply(leaf(BATCH * TOKENS, VOCABULARY), labels, None)
    (loss / 2).backward()
