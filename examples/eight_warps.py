"""A Gluon matmul in which two warpgroups share one tile of B. `--fixed` adds a barrier."""

import sys

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

# Later releases of Triton rename both.
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
cta_barrier = getattr(gl, "barrier", None) or gl.thread_barrier

MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 64, 16]))
LOAD = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))


@gluon.jit
def offsets(ROWS: gl.constexpr, LAYOUT: gl.constexpr):
    rows = gl.arange(0, ROWS, layout=gl.SliceLayout(1, LAYOUT))
    return rows[:, None] * 64 + gl.arange(0, 64, layout=gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def matmul(a, b, out, steps, FIXED: gl.constexpr):
    """out[cta] = a @ sum(b[:steps]). Each warpgroup computes 64 of the 128 rows."""
    a_tile = gl.allocate_shared_memory(gl.float16, [128, 64], TILE, gl.load(a + offsets(128, LOAD)))
    b_tile = gl.allocate_shared_memory(gl.float16, [64, 64], TILE, gl.load(b + offsets(64, LOAD)))
    total = gl.zeros([128, 64], gl.float32, MMA)
    for step in range(steps):
        hopper.fence_async_shared()
        pending = hopper.warpgroup_mma(a_tile, b_tile, total, is_async=True)
        async_copy.wait_group(
            0
        )  # Triton puts its barrier here, before the wait below, and then adds no other.
        total = hopper.warpgroup_mma_wait(0, deps=[pending])
        if FIXED:
            cta_barrier()
        copy_async(b_tile, b + (step + 1) * 4096 + offsets(64, LOAD))
        async_copy.commit_group()
        async_copy.wait_group(0)
    gl.store(out + gl.program_id(0) * 8192 + offsets(128, MMA), total)


ctas, steps = 528, 32
a = torch.randn(128, 64, device="cuda", dtype=torch.float16)
b = torch.randn(steps + 1, 64, 64, device="cuda", dtype=torch.float16)
out = torch.empty(ctas, 128, 64, device="cuda")
matmul[(ctas,)](a, b, out, steps, FIXED="--fixed" in sys.argv, num_warps=8)
