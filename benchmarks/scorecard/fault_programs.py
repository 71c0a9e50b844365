"""Small correct programs that some Triton release compiles to a racy kernel."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Renamed in Triton 3.9.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def _pass_token(mine, theirs, steps, FIRST_PHASE: gl.constexpr):
    for step in range(steps):
        mbarrier.wait(mine, (step & 1) ^ FIRST_PHASE)
        mbarrier.expect(theirs, 0)


@gluon.jit
def ring(steps):
    """Two partitions take turns. One warp signals for each, while the others may not have left their wait."""
    empty = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    ready = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(empty, count=1)
    mbarrier.init(ready, count=1)
    gl.warp_specialize(
        [(_pass_token, (empty, ready, steps, 1)), (_pass_token, (ready, empty, steps, 0))], [4], [80]
    )


@gluon.jit
def store_tile(source, tiles):
    """A tile goes from registers to shared memory, and from there by TMA."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    staged = gl.allocate_shared_memory(gl.float16, [64, 64], tiles.layout)
    staged.store(gl.load(source + rows[:, None] * 64 + columns[None, :]))
    tma_store(tiles, [0, 0], staged)
    tma.store_wait(0)


@gluon.jit
def reuse_columns(out):
    """Scores are read from tensor memory, and a narrower result takes their place.

    Eight warps split each tile by columns, so they split the two differently.
    """
    WIDE: gl.constexpr = gl.BlockedLayout([1, 64], [32, 1], [4, 2], [0, 1])
    NARROW: gl.constexpr = gl.BlockedLayout([1, 32], [32, 1], [4, 2], [0, 1])
    scores = blackwell.allocate_tensor_memory(
        gl.float32, [128, 128], blackwell.TensorMemoryLayout((128, 128), 1)
    )
    scores.store(gl.full([128, 128], 1, gl.float32, WIDE))
    loaded = scores.load(WIDE)
    scores.slice(0, 64).store(gl.zeros([128, 64], gl.float32, NARROW))
    gl.store(out + gl.arange(0, 128, gl.SliceLayout(1, WIDE)), gl.sum(loaded, 1))


@triton.jit
def sum_and_product(a, b, sums, products, rows):
    """One pipelined tile feeds both a reduction and a dot."""
    columns, lines = tl.arange(0, 128), tl.arange(0, 64)
    total, product = tl.zeros((128,), tl.float32), tl.zeros((128, 128), tl.float32)
    for first in range(0, rows, 64):
        offsets, live = (first + lines)[:, None] * 128 + columns[None, :], (first + lines < rows)[:, None]
        left, right = tl.load(a + offsets, live), tl.load(b + offsets, live)
        flipped = tl.trans(left)
        total += tl.sum(left.to(tl.float32), 0)
        product += tl.dot(flipped, right)
    tl.store(sums + columns, total)
    tl.store(products + columns[:, None] * 128 + columns[None, :], product)


@gluon.jit
def staged_product(a, b, c, steps, OMIT: gl.constexpr):
    """Each step loads a tile of A by TMA and one of B by cp.async, and stores their product by TMA.

    `OMIT` names a wait or fence to leave out. No choice of it can hang.
    """
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    LOAD: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    offsets = (
        gl.arange(0, 64, gl.SliceLayout(1, LOAD))[:, None] * 64
        + gl.arange(0, 64, gl.SliceLayout(0, LOAD))[None, :]
    )
    a_tile = gl.allocate_shared_memory(gl.float16, [64, 64], a.layout)
    b_tile = gl.allocate_shared_memory(gl.float16, [64, 64], a.layout)
    c_tile = gl.allocate_shared_memory(gl.float16, [64, 64], c.layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    for step in range(steps):
        mbarrier.expect(full, 64 * 64 * 2)
        tma_load(a, [64 * step, 0], full, a_tile)
        async_load(b_tile, b + 4096 * step + offsets)
        async_copy.commit_group()
        async_copy.wait_group(1 if OMIT == "copy-wait" else 0)
        if OMIT != "load-wait":
            mbarrier.wait(full, step & 1)
        hopper.fence_async_shared()
        pending = hopper.warpgroup_mma(a_tile, b_tile, gl.zeros([64, 64], gl.float32, MMA), is_async=True)
        if OMIT == "mma-wait":
            b_tile.store(gl.zeros([64, 64], gl.float16, LOAD))
        product = hopper.warpgroup_mma_wait(0, deps=[pending])
        mbarrier.wait(full, step & 1)
        if OMIT != "store-wait":
            tma.store_wait(0)
        c_tile.store(product.to(gl.float16))
        if OMIT != "fence":
            hopper.fence_async_shared()
        tma_store(c, [64 * step, 0], c_tile)
    tma.store_wait(0)
    async_copy.wait_group(0)
    mbarrier.invalidate(full)
