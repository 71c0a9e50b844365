"""DeepGEMM's kernels, instantiated from the headers that `sgl-deep-gemm` 0.2.5 installs.

Its host code needs a GPU, so the tile sizes, tensor maps and arguments are worked out here.
"""

import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.scorecard.corpus import Recipe, direct
from unrace import Buffer, Launch, Struct, TensorMap
from unrace.sources.nvcc import compile_cuda

SMEM_CAPACITY = 232448
SM_COUNT = {"sm_90a": 132, "sm_100a": 148}
BF16, FP8, FP4 = "cutlass::bfloat16_t", "cutlass::float_e4m3_t", "cutlass::float_e2m1_t"
IDENTITY = "epilogue::operators::Identity"
EPILOGUE_ARGS = Struct(struct.pack("<QIIIffxxxxQQ", 0, 0, 0, 0, 1.0, 0.0, 0, 0))


@dataclass(frozen=True)
class Gemm:
    """A problem and its tiling. `layout` is the contents of `grouped_layout`."""

    m: int
    n: int
    k: int
    block_m: int
    block_n: int
    multicast: int = 1
    on_a: bool = False
    kind: str = "Normal"
    groups: int = 1
    layout: tuple[int, ...] = ()
    swap_ab: bool = False

    @property
    def k_grouped(self) -> bool:
        return self.kind == "KGroupedContiguous"

    @property
    def a_groups(self) -> int:
        return self.groups if self.kind == "MGroupedMasked" else 1

    @property
    def b_groups(self) -> int:
        return 1 if self.k_grouped else self.groups

    @property
    def d_groups(self) -> int:
        return 1 if self.kind == "MGroupedContiguous" else self.groups

    @property
    def compiled_shape(self) -> tuple[int, int, int]:
        return (self.m, self.n, 0) if self.k_grouped else (0, self.n, self.k)

    @property
    def math_threads(self) -> int:
        return 128 if self.block_m <= 64 else 256

    @property
    def major(self) -> str:
        return "cute::UMMA::Major::" + ("MN" if self.k_grouped else "K")

    @property
    def layout_buffer(self) -> Buffer | int:
        return integers("grouped_layout", self.layout) if self.layout else 0


def k_grouped(m: int, n: int, ks: tuple[int, ...], block_m: int, block_n: int, multicast: int = 2) -> Gemm:
    return Gemm(m, n, sum(ks), block_m, block_n, multicast, False, "KGroupedContiguous", len(ks), ks)


def integers(name: str, values) -> Buffer:
    data = struct.pack(f"<{len(values)}i", *values)
    return Buffer(name, size_bytes=len(data), data=data)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def align(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def widest_swizzle(row_bytes: int) -> int:
    return next(span for span in (128, 64, 32, 16) if row_bytes % span == 0)


def dense(name: str, bits: int, shape: tuple[int, ...], box: tuple[int, ...], swizzle: int = 0) -> TensorMap:
    """A map of a dense tensor, innermost dimension first. A swizzled box is one swizzle span wide."""
    strides = [shape[0] * bits // 8]
    for extent in shape[1:]:
        strides.append(strides[-1] * extent)
    if swizzle:
        box = (swizzle * 8 // bits, *box[1:])
    buffer = Buffer(name, size_bytes=strides.pop())
    return TensorMap(bits, box, swizzle if swizzle > 16 else 0, shape, tuple(strides), buffer=buffer)


def operand(
    name: str, gemm: Gemm, bits: int, rows: int, block_rows: int, block_k: int
) -> tuple[TensorMap, int]:
    if gemm.k_grouped:
        swizzle = widest_swizzle(block_rows * bits // 8)
        return dense(name, bits, (rows, gemm.k), (block_rows, block_k), swizzle), swizzle
    return dense(name, bits, (gemm.k, rows), (block_k, block_rows), 128), 128


def fit_stages(fixed_bytes: int, stage_bytes: int) -> tuple[int, int]:
    """As many stages as fit, and the shared memory that they take."""
    stages = min(32, (SMEM_CAPACITY - fixed_bytes) // stage_bytes)
    return stages, fixed_bytes + stages * stage_bytes


def instantiate(header: str, template: str, parameters: list, arch: str) -> str:
    include = Path(find_spec("deep_gemm").origin).parent / "include"
    spelled = ", ".join(str(each).lower() if isinstance(each, bool) else str(each) for each in parameters)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.cu")
        source.write_text(
            f"#include <deep_gemm/impls/{header}.cuh>\nusing namespace deep_gemm;\n"
            f"void* kernel() {{ return reinterpret_cast<void*>(&{template}<{spelled}>); }}\n"
        )
        return compile_cuda(source, arch, include=[include])


def launch(
    header: str, parameters: list, args: list, *, threads, smem, cluster=1, ctas=0, template=""
) -> Launch:
    arch = "sm_90a" if header.startswith("sm90") else "sm_100a"
    return Launch(
        instantiate(header, template or f"{header}_impl", parameters, arch),
        arch=arch,
        grid=(ctas or SM_COUNT[arch], 1, 1),
        block=(threads, 1, 1),
        cluster=(cluster, 1, 1),
        smem=smem,
        args=dict(enumerate(args)),
        sm_count=SM_COUNT[arch],
        dependent_launch=True,
        ptx_name=f"{header}.ptx",
    )


def sm90_bf16(g: Gemm) -> list[Launch]:
    d_bits = 32 if g.k_grouped else 16
    swizzle_d = 0 if g.k_grouped else widest_swizzle(g.block_n * 2)
    a, swizzle_a = operand("a", g, 16, g.m * g.a_groups, g.block_m, 64)
    b, swizzle_b = operand("b", g, 16, g.n * g.b_groups, g.block_n, 64)
    d = dense("d", d_bits, (g.n, g.m * g.d_groups), (g.block_n, g.block_m), swizzle_d)
    d_bytes = align(g.block_m * g.block_n * d_bits // 8, 1024)
    stages, smem = fit_stages(d_bytes, (g.block_m + g.block_n) * 128 + 16)
    parameters = [g.major, g.major, *g.compiled_shape, g.groups, g.block_m, g.block_n, 64]
    parameters += [swizzle_a, swizzle_b, swizzle_d, stages, 128, g.math_threads, g.multicast, g.on_a, 132]
    parameters += [f"GemmType::{g.kind}", g.k_grouped, "float" if g.k_grouped else BF16]
    args = [g.layout_buffer, g.m, g.n, g.k, a, b, d]
    threads = 128 + g.math_threads
    return [launch("sm90_bf16_gemm", parameters, args, threads=threads, smem=smem, cluster=g.multicast)]


def sm90_fp8_1d2d(g: Gemm) -> list[Launch]:
    swizzle_d, k_scales = widest_swizzle(g.block_n * 2), ceil_div(g.k, 128)
    a, _ = operand("a", g, 8, g.m * g.a_groups, g.block_m, 128)
    b, _ = operand("b", g, 8, g.n * g.b_groups, g.block_n, 128)
    d = dense("d", 16, (g.n, g.m * g.d_groups), (g.block_n, g.block_m), swizzle_d)
    sfa = dense("sfa", 32, (align(g.m, 4), k_scales * g.a_groups), (g.block_m, 1))
    fixed = align(g.block_m * g.block_n * 2, 1024) + align(k_scales * 8, 8)
    stages, smem = fit_stages(fixed, (g.block_m + g.block_n) * 128 + align(g.block_m * 4, 128) + 16)
    parameters = [
        g.major,
        *g.compiled_shape,
        g.groups,
        g.block_m,
        g.block_n,
        128,
        128,
        128,
        swizzle_d,
        stages,
    ]
    parameters += [128, g.math_threads, g.multicast, g.on_a, 132, f"GemmType::{g.kind}", BF16]
    args = [Buffer("sfb"), g.layout_buffer, g.m, g.n, g.k, a, b, d, sfa]
    threads = 128 + g.math_threads
    return [launch("sm90_fp8_gemm_1d2d", parameters, args, threads=threads, smem=smem, cluster=g.multicast)]


def sm90_fp8_1d1d(g: Gemm) -> list[Launch]:
    first_k, k_scales = g.layout[0] if g.k_grouped else g.k, ceil_div(g.k, 128)
    a_memory, b_memory = Buffer("a", size_bytes=g.m * g.k), Buffer("b", size_bytes=g.n * g.k)
    a = replace(dense("a", 8, (first_k, g.m), (128, g.block_m), 128), buffer=a_memory)
    b = replace(dense("b", 8, (first_k, g.n), (128, g.block_n), 128), buffer=b_memory)
    sfa = dense("sfa", 32, (g.m, k_scales), (g.block_m, 1))
    sfb = dense("sfb", 32, (g.n, k_scales), (g.block_n, 1))
    d = dense("d", 32, (g.n, g.m * g.groups), (g.block_n, 64))
    stage = (g.block_m + g.block_n) * 128 + g.block_m * 4 + align(g.block_n * 4, 128) + 16
    stages, smem = fit_stages(256 + g.block_m * g.block_n * 4, stage)
    parameters = [
        *g.compiled_shape,
        g.groups,
        g.block_m,
        g.block_n,
        128,
        128,
        128,
        stages,
        128,
        g.math_threads,
    ]
    parameters += [g.multicast, g.on_a, 132, f"GemmType::{g.kind}", "float"]
    maps = Buffer("tensor_maps", size_bytes=132 * 256)
    args = [a_memory, b_memory, g.layout_buffer, maps, g.m, g.n, g.k, a, b, sfa, sfb, d]
    threads = 128 + g.math_threads
    return [launch("sm90_fp8_gemm_1d1d", parameters, args, threads=threads, smem=smem, cluster=g.multicast)]


def sm100_operands(g: Gemm, bits: int) -> tuple[list[TensorMap], list[int], int, int]:
    """The maps of A, B and D, their swizzles, and the bytes of the epilogue and of one stage."""
    load_m = g.block_m // (g.multicast if g.on_a else 1)
    load_n = g.block_n // (1 if g.on_a else g.multicast)
    a, swizzle_a = operand("a", g, bits, g.m * g.a_groups, load_m, 1024 // bits)
    b, swizzle_b = operand("b", g, bits, g.n * g.b_groups, load_n, 1024 // bits)
    d_bits = 32 if g.k_grouped else 16
    swizzle_d, store_m = widest_swizzle(g.block_n * d_bits // 8), 16 if g.swap_ab else g.block_m
    if g.k_grouped:
        d = dense("d", d_bits, (g.n, g.m, g.groups), (0, store_m, 1), swizzle_d)
    else:
        d = dense("d", d_bits, (g.n, g.m * g.d_groups), (0, store_m), swizzle_d)
    epilogue = 2 * store_m * (g.block_n * d_bits // 8 if g.swap_ab else swizzle_d)
    return [a, b, d], [swizzle_a, swizzle_b, swizzle_d], epilogue + 64, (load_m + load_n) * 128 + 24


def sm100_bf16(g: Gemm) -> list[Launch]:
    maps, swizzles, fixed, stage = sm100_operands(g, 16)
    stages, smem = fit_stages(fixed, stage)
    parameters = [g.major, g.major, *g.compiled_shape, g.block_m, g.block_n, 64, g.groups, *swizzles, stages]
    parameters += [
        128,
        128,
        g.multicast,
        g.on_a,
        148,
        128,
        g.swap_ab,
        True,
        f"GemmType::{g.kind}",
        g.k_grouped,
    ]
    parameters += ["float" if g.k_grouped else BF16, IDENTITY, 100]
    args = [g.layout_buffer, g.m, g.n, g.k, EPILOGUE_ARGS, *maps]
    return [launch("sm100_bf16_gemm", parameters, args, threads=256, smem=smem, cluster=g.multicast)]


def sm100_block_scaled(g: Gemm, bits: int = 8) -> list[Launch]:
    (a, b, d), swizzles, fixed, stage = sm100_operands(g, bits)
    element, granularity, block_k = (FP8, 128, 128) if bits == 8 else (FP4, 32, 256)
    scale_rows = sum(ceil_div(k, granularity * 4) for k in (g.layout if g.k_grouped else [g.k]))
    scale_m, scale_n, scale_k = align(g.block_m, 128), align(g.block_n, 128), block_k // 128
    sfa = dense("sfa", 32, (align(g.m, 4), scale_rows * g.a_groups), (scale_m, scale_k))
    sfb = dense("sfb", 32, (align(g.n, 4), scale_rows * g.b_groups), (scale_n, scale_k))
    stages, smem = fit_stages(fixed, stage + (scale_m + scale_n) * scale_k * 4)
    parameters = [g.major, g.major, granularity, granularity, 128, *g.compiled_shape, g.block_m, g.block_n]
    parameters += [
        block_k,
        g.groups,
        *swizzles,
        stages,
        2,
        128,
        128,
        g.multicast,
        g.on_a,
        148,
        g.swap_ab,
        True,
    ]
    parameters += [
        f"GemmType::{g.kind}",
        g.k_grouped,
        element,
        element,
        "float" if g.k_grouped else BF16,
        IDENTITY,
    ]
    scales = [replace(each, is_float=False) for each in (sfa, sfb)]
    args = [g.layout_buffer, g.m, g.n, g.k, EPILOGUE_ARGS, a, b, *scales, d]
    return [launch("sm100_fp8_fp4_gemm_1d1d", parameters, args, threads=256, smem=smem, cluster=g.multicast)]


def prenorm(family: str, m: int, k: int, splits: int) -> list[Launch]:
    n, block_m, block_n, stages = 24, 64, 32, 12
    a = dense("a", 16, (k, m), (64, block_m), 128)
    b = dense("b", 32, (k, n), (64, block_n), 128)
    rank = 2 if splits == 1 else 3
    d = dense("d", 32, (n, m, splits)[:rank], (block_n, block_m, 1)[:rank], 128)
    smem = block_m * 128 + stages * (block_m * 128 + block_n * 256) + (stages * 4 + 2) * 8
    parameters = [n, k, block_m, block_n, 64, splits, 128, stages, 128, 128]
    args = [m, a, b, d, Buffer("sqr_sum", size_bytes=4 * m * splits)]
    ctas = ceil_div(m, block_m) * splits
    return [launch(f"{family}_tf32_hc_prenorm_gemm", parameters, args, threads=256, smem=smem, ctas=ctas)]


def batch_reduce(family: str) -> list[Launch]:
    """`bmk,bnk->mn`: every CTA adds its share into one output."""
    batch, m, n, k, split, stages = 4096, 128, 384, 128, 192, 4
    a = dense("a", 16, (k, batch * m), (64, 128), 128)
    b = dense("b", 16, (k, batch * n), (64, 128), 128)
    d = dense("d", 32, (n, m), (128, 128), 128)
    if family == "sm90":
        tail, output, threads = [stages, 128, 256], d.buffer, 384
    else:
        tail, output, threads = [128, 128, stages, 128], d, 128
    launcher = partial(launch, f"{family}_bmk_bnk_mn", template=f"{family}_bmn_bnk_mn_gemm_impl")
    ctas, smem = n // 128 * ceil_div(batch * k // 64, split), (stages + 1) * 32768 + 128
    parameters = [m, n, k, 128, 128, 64, split, *tail]
    return [launcher(parameters, [batch, a, b, output], threads=threads, smem=smem, ctas=ctas)]


def recipes() -> Iterator[Recipe]:
    rows_by_group = [group for group, tiles in enumerate((15, 17, 16, 16)) for _ in range(tiles * 128)]
    contiguous = Gemm(8192, 4096, 7168, 128, 128, 2, True, "MGroupedContiguous", 4, tuple(rows_by_group))
    masked = Gemm(4096, 4096, 7168, 128, 128, 2, True, "MGroupedMasked", 4, (250, 301, 0, 199))
    weight_gradient = k_grouped(4096, 7168, (8192,) * 4, 128, 128)
    builders = {
        "sm90-bf16-4096x7168x2048": partial(sm90_bf16, Gemm(4096, 7168, 2048, 128, 256, 2)),
        "sm90-bf16-128x2112x7168": partial(sm90_bf16, Gemm(128, 2112, 7168, 64, 32)),
        "sm90-bf16-odd-tiles": partial(sm90_bf16, Gemm(1408, 1664, 512, 128, 128, 2, True)),
        "sm90-bf16-m-contiguous": partial(sm90_bf16, contiguous),
        "sm90-bf16-k-grouped": partial(sm90_bf16, weight_gradient),
        "sm90-fp8-4096x7168x2048": partial(sm90_fp8_1d2d, Gemm(4096, 7168, 2048, 256, 128, 2, True)),
        "sm90-fp8-128x7168x16384": partial(sm90_fp8_1d2d, Gemm(128, 7168, 16384, 64, 112, 2)),
        "sm90-fp8-m-masked": partial(sm90_fp8_1d2d, masked),
        "sm90-fp8-1d1d-4096x7168x2048": partial(sm90_fp8_1d1d, Gemm(4096, 7168, 2048, 128, 128, 2)),
        "sm90-fp8-k-grouped": partial(sm90_fp8_1d1d, weight_gradient),
        "sm90-fp8-k-grouped-no-multicast": partial(
            sm90_fp8_1d1d, k_grouped(192, 3072, (128, 256), 64, 152, 1)
        ),
        "sm90-prenorm-8192x28672": partial(prenorm, "sm90", 8192, 28672, 1),
        "sm90-prenorm-137x7680-split": partial(prenorm, "sm90", 137, 7680, 16),
        "sm90-batch-reduce": partial(batch_reduce, "sm90"),
        "sm100-bf16-4096x7168x2048": partial(sm100_bf16, Gemm(4096, 7168, 2048, 128, 256, 2)),
        "sm100-bf16-128x2112x7168": partial(sm100_bf16, Gemm(128, 2112, 7168, 64, 32)),
        "sm100-bf16-k-grouped": partial(sm100_bf16, k_grouped(4096, 7168, (8192,) * 4, 128, 256)),
        "sm100-fp8-4096x7168x2048": partial(sm100_block_scaled, Gemm(4096, 7168, 2048, 128, 224, 2)),
        "sm100-fp8-128x7168x16384": partial(sm100_block_scaled, Gemm(128, 7168, 16384, 128, 64)),
        "sm100-fp8-m-contiguous": partial(sm100_block_scaled, replace(contiguous, swap_ab=True)),
        "sm100-fp8-k-grouped": partial(sm100_block_scaled, k_grouped(4096, 7168, (8192,) * 4, 128, 256)),
        "sm100-fp4-4096x7168x2048": partial(sm100_block_scaled, Gemm(4096, 7168, 2048, 128, 128, 2), 4),
        "sm100-prenorm-8192x28672": partial(prenorm, "sm100", 8192, 28672, 1),
        "sm100-prenorm-137x7680-split": partial(prenorm, "sm100", 137, 7680, 16),
        "sm100-batch-reduce": partial(batch_reduce, "sm100"),
    }
    # An odd number of tiles in a group makes one cluster straddle two groups. Never run these on a GPU.
    straddling = {
        "sm90-fp8-k-grouped-hang": partial(sm90_fp8_1d1d, k_grouped(192, 3072, (128, 256), 64, 72)),
        "sm90-bf16-k-grouped-hang": partial(sm90_bf16, k_grouped(1408, 1408, (384, 256), 128, 128)),
    }
    return (direct(name, build) for name, build in (straddling | builders).items())
