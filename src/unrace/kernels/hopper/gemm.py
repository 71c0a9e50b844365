"""Plans and launches the two persistent GEMM kernels, half_gemm.cu and fp8_gemm.cu."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from unrace.gpu.driver import Shape
from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.launching import BARRIER_BYTES, MAX_SHARED_BYTES, launch
from unrace.kernels.hopper.parameters import Field, Int64, Parameter, Tiles, aligned, divisor, empty_aligned

BLOCK_M = 128
ROW_BYTES = 128  # of K, in a stage
THREADS = 384
MAX_GROUPS = 16  # in one launch
MAX_STAGES = 8

Layout = Literal["K_MAJOR", "MN_MAJOR", "SHUFFLED"]
TUNE: dict = {}


@dataclass(frozen=True)
class Tiling:
    """The CTAs of a cluster lie one above another, and share a tile of B by multicast."""

    block_n: int
    cluster_m: int
    cluster_n: int = 1

    def clusters_in(self, m: int, n: int) -> int:
        return ceil_div(m, BLOCK_M * self.cluster_m) * ceil_div(n, self.block_n * self.cluster_n)


WIDE, NARROW = Tiling(256, 2), Tiling(128, 1)
TILINGS = (WIDE, NARROW)


def choose_tiling(groups: int, m: int, n: int, sm_count: int) -> Tiling:
    """The tiling whose busiest SM finishes first. All of them add the same numbers in the same order."""

    def cost(tiling: Tiling) -> int:
        waves = ceil_div(groups * tiling.clusters_in(m, n), sm_count // tiling.cluster_m)
        return waves * (tiling.block_n + 32)  # A narrow tile loads more for each product.

    return min((tiling for tiling in TILINGS if tiling.cluster_m <= sm_count), key=cost)


class Operand(NamedTuple):
    """One matrix for each group, indexed [row, k] whatever its order in memory."""

    matrices: Sequence[torch.Tensor]
    layout: Layout

    def slab_rows(self, most: int) -> int:
        return (
            64
            if self.layout == "MN_MAJOR"
            else min(
                most,
                TUNE.get("CHUNK_N", 128)
                if self.layout == "SHUFFLED"
                else most // 2
                if 128 < most < 256
                else 128,
            )
        )

    def tiles(self, group: int, slab_rows: int) -> Tiles | None:
        matrix = self.matrices[group]
        rows, k = matrix.shape
        if k == 0:
            return None
        if self.layout == "SHUFFLED":
            return Tiles(matrix, (256, rows // 16, k // 16), (16 * k, 256), (256, slab_rows // 16, 8), 0)
        block_k = ROW_BYTES // matrix.element_size()
        if self.layout == "K_MAJOR":
            return _matrix_tiles(aligned(matrix), slab_rows, block_k)
        return _matrix_tiles(aligned(matrix.T), block_k, slab_rows)


class Scales(NamedTuple):
    """FP32 factors indexed [row, K block], with the groups' K blocks back to back. Each of b's spans `b_rows`."""

    a: torch.Tensor
    b: torch.Tensor
    b_rows: int


def multiply(
    a: Operand, b: Operand, dtype: torch.dtype, sm_count: int, scales: Scales | None = None
) -> torch.Tensor:
    """a b^T for a single group, in a 16-bit type."""
    m, n = a.matrices[0].shape[0], b.matrices[0].shape[0]
    d = empty_aligned(m, n, dtype, a.matrices[0].device)
    _launch(a, b, scales, d, lambda _: [_matrix_tiles(d, 16, 64)], sm_count)
    return d.contiguous()


def accumulate(
    a: Operand,
    b: Operand,
    c: torch.Tensor | None,
    d: torch.Tensor,
    sm_count: int,
    scales: Scales | None = None,
) -> None:
    """d[g] = c[g] + a[g] b[g]^T, in FP32. c and d are contiguous and aligned."""
    for first in range(0, len(d), MAX_GROUPS):
        part = slice(first, first + MAX_GROUPS)
        some_a, some_b = (operand._replace(matrices=operand.matrices[part]) for operand in (a, b))
        _accumulate_groups(some_a, some_b, None if c is None else c[part], d[part], sm_count, scales)
        if scales is not None:
            done = _k_block_starts(some_a)[-1]
            scales = scales._replace(a=scales.a[:, done:], b=scales.b[:, done:])


def _accumulate_groups(a, b, c, d, sm_count, scales) -> None:
    groups, m, n = d.shape
    _launch(
        a,
        b,
        scales,
        d,
        lambda tiling: [
            Tiles(d if c is None else c, (n, m, groups), (n, m * n), (tiling.block_n, 8, 1), 0),
            c,
            d,
        ],
        sm_count,
    )


def _launch(a, b, scales, d, output, sm_count) -> None:
    groups, (m, n), is_grouped = len(a.matrices), d.shape[-2:], d.ndim == 3
    tiling = TUNE.get("tiling") or choose_tiling(groups, m, n, sm_count)
    capacity = MAX_GROUPS if is_grouped else 1
    b_slab_rows = b.slab_rows(tiling.block_n // tiling.cluster_m)
    stages, shared_bytes = _shared_memory(tiling, scales, is_grouped)
    macros = {
        "BLOCK_N": tiling.block_n,
        "CLUSTER_M": tiling.cluster_m,
        "CLUSTER_N": tiling.cluster_n,
        "STAGES": stages,
        "MAX_GROUPS": capacity,
        "A_LAYOUT": a.layout,
        "B_LAYOUT": b.layout,
        "B_SLAB_ROWS": b_slab_rows,
        "OUTPUT_IS_FP32": is_grouped,
        "IS_FP16": d.dtype == torch.float16,
        "BAND_ROWS": 16 // tiling.cluster_m,
        "PREFETCH_C": 1,
        "SEND0": 1,
        "SEND1": 3,
        "BOUNDED_WAITS": 1,
    }
    maps = [(a.tiles(group, 64), b.tiles(group, b_slab_rows)) for group in range(groups)]
    unused = Tiles(d, (4, 1, 1), (4, 4), (4, 1, 1), 0)
    starts = _k_block_starts(a)
    rows, columns = ceil_div(m, BLOCK_M * tiling.cluster_m), ceil_div(n, tiling.block_n * tiling.cluster_n)
    band = TUNE.get("BAND_ROWS", 16 // tiling.cluster_m)
    parameters: dict[str, Parameter] = {
        "operands": [each or unused for pair in maps for each in pair] + [unused] * 2 * (capacity - groups),
        "output": output(tiling),
        "schedule": [
            *map(divisor, (rows * columns, band * columns, rows % band or band)),
            rows,
            columns,
            groups * rows * columns,
            *starts,
            *starts[-1:] * (capacity - groups),
        ],
        "m": m,
        "n": n,
    }
    if scales is not None:
        macros |= {
            "B_SCALE_ROWS": scales.b_rows,
            "CHUNK_N": 128,
            "SCRATCH": 1,
            "A_IN_REGISTERS": 0,
            "AHEAD": 1,
            "ORDER": 0,
            "FORM": 0,
            "EARLY": 2,
            "MATH_REGISTERS": 232,
            "PRODUCER_FENCE": 1,
        }
        parameters |= {"a_scales": _strided(scales.a), "b_scales": _strided(scales.b)}
    macros |= {key: value for key, value in TUNE.items() if key.isupper()}
    size = tiling.cluster_m * tiling.cluster_n
    clusters = min(groups * tiling.clusters_in(m, n), sm_count // size)
    shape = Shape((clusters * size, 1, 1), (THREADS, 1, 1), shared_bytes, (size, 1, 1))
    launch(Variant.of("half_gemm" if scales is None else "fp8_gemm", **macros), shape, [d], **parameters)


def _shared_memory(tiling: Tiling, scales: Scales | None, is_grouped: bool) -> tuple[int, int]:
    """How many stages fit, and the bytes then needed. Mirrors the layout in gemm_pipeline.cuh."""
    staging = (
        0 if is_grouped else BLOCK_M * ROW_BYTES * min(4 if TUNE.get("FULL") else 2, tiling.block_n // 64)
    )
    stage = (BLOCK_M + tiling.block_n) * ROW_BYTES + 2 * BARRIER_BYTES
    if scales is not None:
        stage += 16 * ceil_div(BLOCK_M + ceil_div(tiling.block_n, scales.b_rows), 4)
    stages = min(MAX_STAGES, (MAX_SHARED_BYTES - staging) // stage)
    return stages, staging + stages * stage


def _k_block_starts(a: Operand) -> list[int]:
    blocks = (ceil_div(matrix.shape[1] * matrix.element_size(), ROW_BYTES) for matrix in a.matrices)
    return list(itertools.accumulate(blocks, initial=0))


def _matrix_tiles(matrix: torch.Tensor, box_rows: int, box_columns: int) -> Tiles:
    rows, columns = matrix.shape
    return Tiles(matrix, (columns, rows, 1), (matrix.stride(0),) * 2, (box_columns, box_rows, 1))


def _strided(scales: torch.Tensor) -> list[Field]:
    return [scales, *map(Int64, scales.stride())]
