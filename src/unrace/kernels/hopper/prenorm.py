"""Plans and launches prenorm_direct.cu and prenorm_staged.cu."""

import itertools
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from unrace.card.driver import Shape
from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.launching import BARRIER_BYTES, launch
from unrace.kernels.hopper.parameters import Field, Int64, Tiles, divisor

WARPS = 8
BLOCK_K = 64
# Reading a with `evict_first` spares what else is in L2. Past this size that gain is less than its cost.
MAX_STREAMED_BYTES = 256 << 20


class Cost(NamedTuple):
    """A CTA's nanoseconds, fitted to an H200's times from 13 to 16384 rows, and how many overlap for free."""

    start: int
    k_block: int
    overlapping: int = 1


@dataclass(frozen=True)
class Tiling:
    """A CTA's part of d. With `stage_blocks`, it has a ring of `depth` stages of that many K blocks.

    Without, each warp loads `depth` steps ahead into its registers.
    """

    rows: int
    columns: int
    cost: Cost
    k_warps: int
    ctas_per_sm: int
    depth: int
    stage_blocks: int = 0

    def variant(self) -> Variant:
        common = {
            "ROW_TILES": self.rows * self.k_warps // (16 * WARPS),
            "COLUMN_TILES": self.columns // 8,
            "K_WARPS": self.k_warps,
            "CTAS_PER_SM": self.ctas_per_sm,
        }
        if self.stage_blocks:
            return Variant.of("prenorm_staged", **common, STAGES=self.depth, STAGE_BLOCKS=self.stage_blocks)
        return Variant.of("prenorm_direct", **common, DEPTH=self.depth)

    def shared_bytes(self, cluster: int) -> int:
        results = 4 * self.rows * (self.columns + 1)
        inbox = results + 4 * 32 * cluster if cluster > 1 else 0
        if not self.stage_blocks:
            return self.k_warps * results + inbox
        block = BLOCK_K * (2 * self.rows + 4 * self.columns)
        return self.depth * (self.stage_blocks * block + 2 * BARRIER_BYTES) + inbox


TILINGS = (
    Tiling(16, 8, Cost(950, 60), k_warps=8, ctas_per_sm=1, depth=7),
    Tiling(16, 24, Cost(700, 135, overlapping=2), k_warps=8, ctas_per_sm=2, depth=2),
    Tiling(32, 24, Cost(800, 125), k_warps=8, ctas_per_sm=1, depth=4, stage_blocks=4),
    Tiling(64, 24, Cost(1900, 175), k_warps=4, ctas_per_sm=1, depth=3, stage_blocks=4),
    Tiling(128, 24, Cost(2000, 350), k_warps=2, ctas_per_sm=2, depth=4, stage_blocks=1),
)
_CLUSTER_NANOSECONDS = 600
_SMS_FOR_LARGE_CLUSTERS = 120  # With fewer, none of the chip's eight GPCs need have 16.


@lru_cache(maxsize=1024)
def choose_plan(m: int, n: int, k: int, splits: int, sm_count: int) -> tuple[Tiling, int]:
    """The tiling, and the CTAs of a cluster that share its K, with which the busiest SM finishes first."""

    def nanoseconds(plan: tuple[Tiling, int]) -> int:
        tiling, cluster = plan
        ctas = cluster * splits * ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns)
        usable = sm_count if cluster <= 2 else sm_count * 6 // 7  # Larger clusters do not fill a GPC.
        each = tiling.cost.start + tiling.cost.k_block * ceil_div(k, BLOCK_K * splits * cluster)
        return ceil_div(ctas, usable * tiling.cost.overlapping) * (
            each + _CLUSTER_NANOSECONDS * (cluster > 1)
        )

    largest = 16 if sm_count >= _SMS_FOR_LARGE_CLUSTERS else min(8, sm_count)
    clusters = [size for size in (1, 2, 4, 8, 16) if size <= largest]
    return min(itertools.product(TILINGS, clusters), key=nanoseconds)


def run(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor, sm_count: int, dependent: bool
) -> None:
    """d is [splits, M, N]. K is a multiple of BLOCK_K, and the rows of a and b are aligned."""
    (m, k), (splits, _, n) = a.shape, d.shape
    tiling, cluster = choose_plan(m, n, k, splits, sm_count)
    operands: list[Field] = [a, b, Int64(a.stride(0)), Int64(b.stride(0))]
    if tiling.stage_blocks:
        operands = [
            Tiles(a, (k, m, 1), (a.stride(0),) * 2, (BLOCK_K, tiling.rows, 1)),
            Tiles(b, (32, n, k // 32), (b.stride(0), 32), (32, tiling.columns, 2)),
            int(a.nbytes <= MAX_STREAMED_BYTES),
        ]
    sizes = m, n, splits, *divmod(k // BLOCK_K, splits), cluster.bit_length() - 1
    problem = d, sqr_sum, Int64(d.stride(0)), Int64(d.stride(1)), divisor(splits), *sizes
    grid = (cluster * splits * ceil_div(m, tiling.rows), ceil_div(n, tiling.columns), 1)
    block = (32 * (WARPS + bool(tiling.stage_blocks)), 1, 1)
    shape = Shape(grid, block, tiling.shared_bytes(cluster), (cluster, 1, 1), dependent)
    launch(tiling.variant(), shape, [d, sqr_sum], operands=operands, problem=problem)
