"""Small kernels for the tests of `run`, the pytest plugin and the guard. They compile in a moment."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper


@gluon.jit
def square(a, out, FENCE: gl.constexpr):
    """out = a @ a for one tile, on sm_90. Without FENCE the tensor core may read stale shared memory."""
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    tile = gl.allocate_shared_memory(
        gl.bfloat16, [64, 64], gl.NVMMASharedLayout.get_default_for([64, 64], gl.bfloat16)
    )
    rows = gl.arange(0, 64, layout=gl.SliceLayout(1, MMA))
    offsets = rows[:, None] * 64 + gl.arange(0, 64, layout=gl.SliceLayout(0, MMA))[None, :]
    tile.store(gl.load(a + offsets))
    if FENCE:
        hopper.fence_async_shared()
    gl.store(out + offsets, hopper.warpgroup_mma(tile, tile, gl.zeros([64, 64], gl.float32, MMA)))


@triton.jit
def twice(value):
    return value * 2


@triton.jit
def double(source, target, n, BLOCK: tl.constexpr = 64):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, twice(tl.load(source + offsets, offsets < n)), offsets < n)


def tuned_square(*fences):
    return triton.autotune([triton.Config({"FENCE": fence}) for fence in fences], key=[])(square)
