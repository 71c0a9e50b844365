"""Compile a spread of Triton kernels into a Triton cache, as input for the other scan benchmarks.

python -m benchmarks.scan.triton_corpus FOLDER gfx942 gfx950 sm_90
"""

import argparse
import itertools
import os

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(a, b, c, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    total = tl.zeros((BM, BN), c.dtype.element_ty)
    for start in range(0, k, BK):
        left = tl.load(a + rows[:, None] * k + (start + depth)[None, :])
        right = tl.load(b + columns[None, :] * k + (start + depth)[:, None])
        total = tl.dot(left.to(right.dtype), right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + rows[:, None] * n + columns[None, :], total)


@triton.jit
def block_scaled(a, b, scales, c, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    total = tl.zeros((BM, BN), tl.float32)
    for block in range(k // BK):
        left = tl.load(a + rows[:, None] * k + (block * BK + depth)[None, :])
        right = tl.load(b + columns[None, :] * k + (block * BK + depth)[:, None])
        total += tl.dot(left, right) * tl.load(scales + block * n + rows)[:, None] * tl.load(scales + block)
    tl.store(c + rows[:, None] * n + columns[None, :], total.to(tl.bfloat16))


@triton.jit
def attention(q, k, v, out, length, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    width = tl.arange(0, BK)
    queries = tl.load(q + rows[:, None] * BK + width[None, :])
    peak = tl.full((BM,), -1e30, tl.float32)
    mass = tl.zeros((BM,), tl.float32)
    total = tl.zeros((BM, BK), tl.float32)
    for start in range(0, length, BN):
        keys = start + tl.arange(0, BN)
        scores = tl.dot(queries, tl.load(k + keys[None, :] * BK + width[:, None]))
        scores = tl.where(keys[None, :] <= rows[:, None], scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        values = tl.load(v + keys[:, None] * BK + width[None, :], keys[:, None] < length)
        total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
        peak = higher
    tl.store(out + rows[:, None] * BK + width[None, :], total / mass[:, None])


@triton.jit
def normalize(x, out, n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, BM * BN // 4)
    values = tl.load(x + at, at < n).to(tl.float32)
    centred = values - tl.sum(values) / n
    scaled = centred * tl.rsqrt(tl.sum(centred * centred) / n)
    tl.atomic_add(out + at, tl.cumsum(tl.log(1 + tl.exp(scaled))), at < n)


TILES = (
    (32, 32, 64, 2, 1),
    (64, 64, 64, 4, 2),
    (128, 64, 32, 4, 3),
    (128, 128, 64, 8, 2),
    (64, 128, 128, 4, 2),
)

# These get AMD's ping-pong schedule, which leaves LDS traffic in flight across bare barriers.
LARGE_TILES = (
    (256, 256, 64, 8, 2),
    (256, 128, 64, 8, 2),
    (128, 128, 64, 4, 2),
    (256, 256, 32, 8, 3),
    (128, 128, 32, 8, 4),
)


def signatures(arch):
    fp8 = "*fp8e4b8" if arch == "gfx942" else "*fp8e4nv"
    for types in (
        ("*fp16", "*fp16", "*fp32"),
        ("*bf16", "*bf16", "*fp32"),
        ("*fp32", "*fp32", "*fp32"),
        ("*i8", "*i8", "*i32"),
        ("*i8", "*bf16", "*fp32"),
        (fp8, fp8, "*fp32"),
        (fp8, "*fp16", "*fp32"),
    ):
        yield matmul, types
    yield block_scaled, (fp8, fp8, "*fp32", "*bf16")
    yield attention, ("*fp16",) * 4
    yield attention, ("*bf16",) * 4
    yield normalize, ("*bf16", "*fp32")


def compile_kernel(kernel, pointers, arch, tile):
    *blocks, warps, stages = tile
    constants = dict(zip(("BM", "BN", "BK"), blocks, strict=True))
    names = [name for name in kernel.arg_names if name not in constants]
    signature = dict(itertools.zip_longest(names, pointers, fillvalue="i32"))
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(names))}
    if arch.startswith("gfx"):
        target = GPUTarget("hip", arch, 64)
        for position in range(len(pointers) if warps == 4 else 0):
            aligned[(position,)].append(["tt.pointer_range", 32])  # selects buffer instructions
    else:
        target = GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return triton.compile(source, target, {"num_warps": warps, "num_stages": stages})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("archs", nargs="+")
    options = parser.parse_args()
    os.environ["TRITON_CACHE_DIR"] = options.folder
    for arch in options.archs:
        jobs = list(itertools.product(signatures(arch), TILES))
        if arch.startswith("gfx"):
            jobs += (((matmul, ("*fp16", "*fp16", "*fp32")), tile) for tile in LARGE_TILES)
            jobs += (((attention, ("*fp16",) * 4), (128, 64, 128, 8, stages)) for stages in (2, 4))
        for (kernel, pointers), tile in jobs:
            compile_kernel(kernel, pointers, arch, tile)
        print(f"{arch}: {len(jobs)} kernels from Triton {triton.__version__}", flush=True)


if __name__ == "__main__":
    main()
