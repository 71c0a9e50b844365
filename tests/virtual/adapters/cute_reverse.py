"""Loads a tile by TMA and writes its first column reversed. With `racy` it does not wait for the tile."""

import sys

import cutlass
import torch
from cutlass import cute
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import from_dlpack

WAITS = "racy" not in sys.argv


@cute.kernel
def reverse(atom: cute.CopyAtom, source: cute.Tensor, out: cute.Tensor, layout: cute.Layout):
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    memory = cutlass.memory.SmemAllocator()
    full = memory.allocate_array(cutlass.Int64, 1)
    tile = memory.allocate_tensor(cutlass.Float32, layout, byte_alignment=128)
    tiles = cute.group_modes(cute.local_tile(source, (64, 16), (None, 0)), 0, 2)
    to, origin = cpasync.tma_partition(atom, 0, cute.make_layout(1), cute.group_modes(tile, 0, 2), tiles)
    if thread == 0:
        cute.arch.mbarrier_init(full, 1)
        cute.arch.mbarrier_arrive_and_expect_tx(full, 64 * 16 * 4)
    cute.arch.sync_threads()
    if thread < 32:
        cute.copy(atom, origin[None, block], to, tma_bar_ptr=full)
    if cutlass.const_expr(WAITS):
        cute.arch.mbarrier_wait(full, 0)
    out[64 * block + thread] = tile[63 - thread, 0]
    cute.arch.mbarrier_wait(full, 0)


@cute.jit
def launch(source: cute.Tensor, out: cute.Tensor):
    layout = cute.make_layout((64, 16), stride=(16, 1))
    atom, mapped = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), source, layout, (64, 16))
    reverse(atom, mapped, out, layout).launch(grid=(source.shape[0] // 64, 1, 1), block=(64, 1, 1))


source, out = torch.rand(384, 48, device="cuda"), torch.empty(384, device="cuda")
described = [
    from_dlpack(source, 16, enable_tvm_ffi=True).mark_layout_dynamic(1),
    from_dlpack(out, enable_tvm_ffi=True),
]
if "ffi" in sys.argv:
    cute.compile(launch, *described, options="--enable-tvm-ffi")(source, out)
else:
    launch(*described)
assert torch.equal(out, source[:, 0].view(6, 64).flip(1).flatten())
