"""A pipelined TileLang matmul, for `unrace run`. Needs the `tilelang` wheel."""

import tilelang
import tilelang.language as T
import torch

SIZE, TILE, DEPTH = 1024, 128, 64


@T.prim_func
def matmul(
    left: T.Tensor((SIZE, SIZE), "float16"),
    right: T.Tensor((SIZE, SIZE), "float16"),
    product: T.Tensor((SIZE, SIZE), "float16"),
):
    with T.Kernel(SIZE // TILE, SIZE // TILE, threads=128) as (column, row):
        left_tile = T.alloc_shared((TILE, DEPTH), "float16")
        right_tile = T.alloc_shared((DEPTH, TILE), "float16")
        total = T.alloc_fragment((TILE, TILE), "float32")
        T.clear(total)
        for step in T.Pipelined(SIZE // DEPTH, num_stages=3):
            T.copy(left[row * TILE, step * DEPTH], left_tile)
            T.copy(right[step * DEPTH, column * TILE], right_tile)
            T.gemm(left_tile, right_tile, total)
        T.copy(total, product[row * TILE, column * TILE])


tilelang.compile(matmul)(*(torch.randn(SIZE, SIZE).half().cuda() for _ in range(3)))
torch.cuda.synchronize()
