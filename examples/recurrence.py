"""An ordinary CUDA program: the state of a delta rule, updated a chunk of 64 tokens at a time."""

import sys

import torch
import triton
import triton.language as tl

CONFIGS = [triton.Config({}, num_warps=warps, num_stages=stages) for warps in (2, 4) for stages in (1, 2)]


@triton.autotune(CONFIGS, key=[])
@triton.jit
def delta_rule(k, w, v, out, chunks):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    state = tl.zeros([64, 64], tl.float32)
    for chunk in range(chunks):
        at = (tl.program_id(0) * chunks + chunk) * 4096 + tile
        seen = tl.dot(tl.load(w + at), state.to(tl.bfloat16))
        update = (tl.load(v + at) - seen).to(tl.bfloat16)
        state += tl.dot(tl.load(k + at).T, update)
    tl.store(out + tl.program_id(0) * 4096 + tile, state)


if "--fixed" in sys.argv:
    import unrace

    unrace.fix_triton()

heads, chunks = 32, 8
k, w, v = (torch.randn(heads, chunks, 64, 64, device="cuda", dtype=torch.bfloat16) / 64 for _ in range(3))
state = torch.empty(heads, 64, 64, device="cuda")
delta_rule[(heads,)](k, w, v, state, chunks)
