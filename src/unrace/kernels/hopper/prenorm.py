"""Plans and launches prenorm_gemm.cu."""

from dataclasses import dataclass

import torch

from unrace.gpu.driver import Shape
from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.launching import launch
from unrace.kernels.hopper.parameters import Int64

WARPS = 8


@dataclass(frozen=True)
class Plan:
    row_tiles: int
    column_tiles: int
    depth: int
    ctas_per_sm: int
    hint: int
    k_warps: int
    k_ctas: int


def choose_plan(m, n, k, splits, sm_count):
    return Plan(2, 3, 2, 1, 0, 8, 1)


def variant_of(plan):
    return Variant.of(
        "prenorm_gemm",
        ROW_TILES=plan.row_tiles,
        COLUMN_TILES=plan.column_tiles,
        DEPTH=plan.depth,
        CTAS_PER_SM=plan.ctas_per_sm,
        HINT=plan.hint,
    )


def run(a, b, d, sqr_sum, sm_count, dependent):
    (m, k), (splits, _, n) = a.shape, d.shape
    plan = choose_plan(m, n, k, splits, sm_count)
    rows, columns = 16 * plan.row_tiles, 8 * plan.column_tiles
    grid = (plan.k_ctas * ceil_div(m, rows * WARPS // plan.k_warps), splits, ceil_div(n, columns))
    results = rows * (columns + 1)
    shape = Shape(
        grid, (32 * WARPS, 1, 1), 4 * (WARPS * results + results + 16), (plan.k_ctas, 1, 1), dependent
    )
    strides = map(Int64, (a.stride(0), b.stride(0), d.stride(0), d.stride(1)))
    launch(
        variant_of(plan),
        shape,
        a.device,
        problem=[a, b, d, sqr_sum, *strides, m, n, k, plan.k_warps, plan.k_ctas],
    )
