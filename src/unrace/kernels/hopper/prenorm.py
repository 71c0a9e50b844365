"""Plans and launches prenorm_gemm.cu."""

from dataclasses import dataclass

import torch

from unrace.gpu.driver import Shape
from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.launching import launch
from unrace.kernels.hopper.parameters import Int64, Tiles, divisor

WARPS = 8


@dataclass(frozen=True)
class Plan:
    row_tiles: int
    column_tiles: int
    depth: int
    ctas_per_sm: int
    stage_blocks: int
    hint: int
    k_warps: int
    k_ctas: int


def choose_plan(m, n, k, splits, sm_count):
    return Plan(2, 3, 2, 1, 0, 0, 8, 1) if m < 1000 else Plan(2, 3, 4, 2, 1, 100, 2, 2)


def variant_of(plan):
    common = dict(
        ROW_TILES=plan.row_tiles,
        COLUMN_TILES=plan.column_tiles,
        CTAS_PER_SM=plan.ctas_per_sm,
        K_WARPS=plan.k_warps,
    )
    if plan.stage_blocks:
        return Variant.of(
            "prenorm_staged",
            STAGES=plan.depth,
            STAGE_BLOCKS=plan.stage_blocks,
            BOUNDED_WAITS=1,
            **common,
        )
    return Variant.of("prenorm_direct", DEPTH=plan.depth, **common)


def run(a, b, d, sqr_sum, sm_count, dependent):
    (m, k), (splits, _, n) = a.shape, d.shape
    plan = choose_plan(m, n, k, splits, sm_count)
    rows, columns = 16 * plan.row_tiles * WARPS // plan.k_warps, 8 * plan.column_tiles
    grid = (plan.k_ctas * splits * ceil_div(m, rows), ceil_div(n, columns), 1)
    results = 4 * rows * (columns + 1)
    inbox = results + 128 * plan.k_ctas if plan.k_ctas > 1 else 0
    if plan.stage_blocks:
        threads, shared = 32 * WARPS + 32, plan.depth * (16 + plan.stage_blocks * 128 * (rows + 2 * columns))
        operands = [
            Tiles(a, (k, m, 1), (a.stride(0),) * 2, (64, rows, 1)),
            Tiles(b, (32, n, k // 32), (b.stride(0), 32), (32, columns, 2)),
            plan.hint,
        ]
    else:
        threads, shared = 32 * WARPS, plan.k_warps * results
        operands = [a, b, Int64(a.stride(0)), Int64(b.stride(0))]
    shape = Shape(grid, (threads, 1, 1), shared + inbox, (plan.k_ctas, 1, 1), dependent)
    problem = [
        d,
        sqr_sum,
        Int64(d.stride(0)),
        Int64(d.stride(1)),
        divisor(splits),
        m,
        n,
        splits,
        *divmod(k // 64, splits),
        plan.k_ctas.bit_length() - 1,
    ]
    launch(variant_of(plan), shape, [d, sqr_sum], operands=operands, problem=problem)
