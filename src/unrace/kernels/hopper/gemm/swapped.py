"""Calls of swapped_gemm.cu."""

from collections.abc import Mapping
from typing import NamedTuple

from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.occupancy import shared_bytes_for_each
from unrace.kernels.hopper.operands import ROW_BYTES, SLAB_ROWS, Matrix
from unrace.kernels.hopper.parameters import (
    BARRIER_BYTES,
    Field,
    KernelCall,
    Parameter,
    Pointer,
    divisor,
)

_NO_SWIZZLE, _SWIZZLE_128 = range(2)


class Tile(NamedTuple):
    """What is compiled in: a tile's tokens, its warpgroups of 64 rows of weights, and a stage's K blocks."""

    tokens: int
    warpgroups: int
    stage_blocks: int

    def most_ctas_per_sm(self, is_fp8: bool) -> int:
        """As the registers allow."""
        accumulators = self.tokens // 2 * (self.stage_blocks + 1.5 if is_fp8 else 2)
        return 2 if accumulators <= (112, 64)[self.warpgroups - 1] else 1

    def stage_bytes(self, rows: int) -> int:
        return self.stage_blocks * (rows + self.tokens) * ROW_BYTES

    def extra_stage_bytes(self, is_fp8: bool) -> int:
        return 2 * BARRIER_BYTES + (4 * (self.stage_blocks * self.tokens + 4) if is_fp8 else 0)

    def inbox_bytes(self, splits: int) -> int:
        """With its barrier."""
        patches = self.tokens // 2 * self.warpgroups
        return 16 + 512 * splits * ceil_div(patches, splits) if splits > 1 else 0

    def stage_counts(self, rows: int, is_fp8: bool, splits: int, turns: int) -> set[int]:
        """The most that are of use, for each number of CTAs that can share an SM."""
        counts, stage_bytes = set(), self.stage_bytes(rows) + self.extra_stage_bytes(is_fp8)
        for ctas in range(1, self.most_ctas_per_sm(is_fp8) + 1):
            most = (shared_bytes_for_each(ctas) - self.inbox_bytes(splits)) // stage_bytes
            if most >= 2:
                counts.add(min(most, max(2, turns)))  # The results are written over the first two.
        return counts


class Plan(NamedTuple):
    """Each CTA takes `rows` of the weights. A cluster is a token tile's `sharers` by K's `splits`."""

    tile: Tile
    rows: int
    stages: int
    sharers: int = 1
    splits: int = 1
    streams: bool = True  # the weights through L2

    def shared_bytes(self, is_fp8: bool) -> int:
        stage_bytes = self.tile.stage_bytes(self.rows) + self.tile.extra_stage_bytes(is_fp8)
        return self.stages * stage_bytes + self.tile.inbox_bytes(self.splits)

    def ctas_per_sm(self, is_fp8: bool) -> int:
        return (
            self.tile.most_ctas_per_sm(is_fp8) if self.shared_bytes(is_fp8) <= shared_bytes_for_each(2) else 1
        )

    def grid(self, m: int, n: int) -> tuple[int, int, int]:
        return ceil_div(m, self.tile.tokens), ceil_div(n, self.rows), self.splits


def call(
    plan: Plan,
    tokens: Matrix,
    weights: Matrix,
    scales: Mapping[str, Parameter],
    d: int,
    is_fp16: bool,
    segment_blocks: int,
) -> KernelCall:
    """d = tokens weights^T, where d numbers a contiguous tensor."""
    tile, is_fp8 = plan.tile, bool(scales)
    variant = Variant.of(
        "swapped_gemm",
        TOKENS=tile.tokens,
        WARPGROUPS=tile.warpgroups,
        STAGE_BLOCKS=tile.stage_blocks,
        CTAS_PER_SM=tile.most_ctas_per_sm(is_fp8),
        WEIGHT_LAYOUT="MN_MAJOR" if weights.layout == "MN_MAJOR" else "K_MAJOR",
        TOKEN_LAYOUT=tokens.layout,
        IS_FP8=is_fp8,
        IS_FP16=is_fp16,
    )
    left, right = (
        matrix.pieces(rows, min(rows, SLAB_ROWS) if matrix.layout == "MN_MAJOR" else rows)
        for matrix, rows in ((weights, plan.rows), (tokens, tile.tokens))
    )
    problem: list[Field] = [
        *(Pointer(d), divisor(plan.splits), *tokens.lines(), *weights.lines()),
        *(*right.extent, *left.extent),
        *(tokens.k_blocks, segment_blocks, plan.rows, plan.stages, plan.sharers, plan.splits),
        *(*_weight_layout(weights, plan.rows), weights.layout == "SHUFFLED", plan.streams),
    ]
    maps: list[Field] = [left.whole, left.edge, right.whole, right.edge]
    parameters = {"maps": maps, "problem": problem, **scales}
    threads = 32 * (4 * tile.warpgroups + 2 + is_fp8)
    grid, cluster = plan.grid(tokens.rows, weights.rows), (1, plan.sharers, plan.splits)
    return KernelCall(variant, grid, threads, plan.shared_bytes(is_fp8), parameters, cluster)


def _weight_layout(weights: Matrix, rows: int) -> tuple[int, ...]:
    """A descriptor's two offsets and swizzle, and the bytes to the next step of K and to the next 64 rows."""
    if weights.layout == "SHUFFLED":
        return 16 * rows, 128, _NO_SWIZZLE, 32 * rows, 16 * 64
    if weights.layout == "K_MAJOR":
        return 16, 1024, _SWIZZLE_128, 32, 64 * ROW_BYTES
    return 64 * ROW_BYTES, 1024, _SWIZZLE_128, 2048, 64 * ROW_BYTES
