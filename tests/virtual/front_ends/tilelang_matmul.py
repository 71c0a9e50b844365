"""A pipelined matmul with a dynamic number of rows, whose output TileLang allocates."""

import sys

import tilelang
import tilelang.language as T
import torch

ROWS = T.dynamic("rows")


@T.prim_func
def matmul(
    a: T.Tensor((ROWS, 256), "float16"),
    b: T.Tensor((256, 128), "float16"),
    c: T.Tensor((ROWS, 128), "float16"),
):
    with T.Kernel(2, T.ceildiv(ROWS, 64), threads=128) as (x, y):
        left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
        total = T.alloc_fragment((64, 64), "float32")
        T.clear(total)
        for k in T.Pipelined(4, num_stages=2):
            T.copy(a[y * 64, k * 64], left)
            T.copy(b[k * 64, x * 64], right)
            T.gemm(left, right, total)
        T.copy(total, c[y * 64, x * 64])


kernel = tilelang.compile(matmul, out_idx=[2])
for rows in (192, 320):
    a, b = (torch.rand(shape, device="cuda", dtype=torch.half) for shape in ((rows, 256), (256, 128)))
    torch.testing.assert_close(kernel(a, b), a @ b)

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    doubled = kernel(a + a, b) + 1
a.mul_(0.5)
graph.replay()
torch.testing.assert_close(doubled, (a + a) @ b + 1)

with torch.cuda.stream(side := torch.cuda.Stream()):
    kept = kernel(a, b)
if "racy" not in sys.argv:
    torch.cuda.current_stream().wait_stream(side)
a.zero_()
