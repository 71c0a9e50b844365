"""Flex attention with a block mask, whose kernel is steered by index tensors, for `unrace run`."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

q, k, v = (torch.randn(1, 2, 256, 64, device="cuda", dtype=torch.float16, requires_grad=True) for _ in "qkv")
mask = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 256, 256, device="cuda")
outputs = (
    torch.compile(flex_attention)(q, k, v, block_mask=mask),
    torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True),
)
found, expected = ((out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))) for out in outputs)
torch.testing.assert_close(found, expected, atol=2e-2, rtol=2e-2)
print("right")
