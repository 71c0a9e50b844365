"""numba-cuda with shared memory, atomics, streams and pinned arrays. `racy` drops a barrier and a wait."""

import sys

import numpy as np
from numba import cuda, float32

IS_RACY = "racy" in sys.argv
TILE = 16


@cuda.jit
def matmul(a, b, c):
    left, right = cuda.shared.array((TILE, TILE), float32), cuda.shared.array((TILE, TILE), float32)
    (row, column), y, x = cuda.grid(2), cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], TILE):
        left[y, x], right[y, x] = a[row, start + x], b[start + y, column]
        cuda.syncthreads()
        for k in range(TILE):
            total += left[y, k] * right[k, x]
        if not IS_RACY:
            cuda.syncthreads()
    c[row, column] = total


@cuda.jit
def histogram(values, bins):
    at = cuda.grid(1)
    if at < values.size:
        cuda.atomic.add(bins, values[at] % bins.size, 1)


@cuda.reduce
def total(a, b):
    return a + b


random = np.random.default_rng(0)
a, b = (random.integers(-4, 5, (48, 48)).astype(np.float32) for _ in range(2))
first, second, done = cuda.stream(), cuda.stream(), cuda.event()
product, on_host = cuda.device_array_like(a), cuda.pinned_array_like(a)
matmul[(3, 3), (TILE, TILE), first](cuda.to_device(a, first), cuda.to_device(b, first), product)
done.record(first)
if not IS_RACY:
    done.wait(second)
product.copy_to_host(on_host, second)
second.synchronize()
print("product", np.array_equal(on_host, a @ b))

values, bins = random.integers(0, 1000, 500).astype(np.int32), cuda.managed_array(8, np.int32)
bins[:] = 0
histogram[4, 128](cuda.to_device(values), bins)
cuda.synchronize()
print("histogram", np.asarray(bins).tolist(), "total", total(values))
