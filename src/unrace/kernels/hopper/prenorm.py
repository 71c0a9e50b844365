"""Plans calls of prenorm_direct.cu and prenorm_staged.cu."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.occupancy import usable_sms
from unrace.kernels.hopper.operands import is_aligned
from unrace.kernels.hopper.parameters import BARRIER_BYTES, Field, Int64, KernelCall, Pointer, Tiles, divisor

WARPS = 8
BLOCK_K = 64
# Reading a with `evict_first` spares what else is in L2. Past this size that gain is less than its cost.
MAX_STREAMED_BYTES = 256 << 20


class Cost(NamedTuple):
    """Nanoseconds to start a CTA, and for each K block: the SM's, and those that another CTA could hide."""

    start: float
    k_block: float
    idle_k_block: float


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
        results = 4 * self.rows * (self.columns + 4)
        inbox = 16 + 512 * cluster * ceil_div(results, 512 * cluster) if cluster > 1 else 0
        if not self.stage_blocks:
            return self.k_warps * results + inbox
        block = BLOCK_K * (2 * self.rows + 4 * self.columns)
        return self.depth * (self.stage_blocks * block + 2 * BARRIER_BYTES) + inbox


TILINGS = (
    Tiling(16, 8, Cost(895, 57, 24), k_warps=8, ctas_per_sm=1, depth=7),
    Tiling(16, 8, Cost(498, 85, 22), k_warps=8, ctas_per_sm=2, depth=4),
    Tiling(16, 24, Cost(822, 93, 89), k_warps=8, ctas_per_sm=2, depth=2),
    Tiling(32, 24, Cost(1880, 85, 29), k_warps=8, ctas_per_sm=1, depth=4, stage_blocks=4),
    Tiling(32, 24, Cost(1730, 74, 72), k_warps=4, ctas_per_sm=2, depth=5, stage_blocks=2),
    Tiling(64, 24, Cost(2350, 136, 32), k_warps=4, ctas_per_sm=1, depth=3, stage_blocks=4),
    Tiling(64, 24, Cost(2260, 112, 116), k_warps=4, ctas_per_sm=2, depth=3, stage_blocks=2),
    Tiling(128, 24, Cost(3110, 272, 95), k_warps=2, ctas_per_sm=2, depth=4, stage_blocks=1),
)
_LAUNCH_NANOSECONDS, _CLUSTER_NANOSECONDS, _BYTES_PER_NANOSECOND = 1560, 520, 4230
_SMS_FOR_LARGE_CLUSTERS = 120  # With fewer, none of the chip's eight GPCs need have 16.

Plan = tuple[Tiling, int]  # with the CTAs of a cluster, which share its K


def candidates(sm_count: int) -> Iterator[Plan]:
    largest = 16 if sm_count >= _SMS_FOR_LARGE_CLUSTERS else min(8, sm_count)
    return itertools.product(TILINGS, [size for size in (1, 2, 4, 8, 16) if size <= largest])


def nanoseconds(m: int, n: int, k: int, splits: int, plan: Plan, sm_count: int) -> float:
    """The busiest SM and DRAM work side by side. `python -m benchmarks.kernels.tuning` fits the costs."""
    tiling, cluster = plan
    all_ctas = cluster * splits * ceil_div(m, tiling.rows) * ceil_div(n, tiling.columns)
    ctas, blocks = ceil_div(all_ctas, usable_sms(cluster, sm_count)), ceil_div(k, BLOCK_K * splits * cluster)
    waves, cost = ceil_div(ctas, tiling.ctas_per_sm), tiling.cost
    on_sm = blocks * (ctas * cost.k_block + waves * cost.idle_k_block)
    in_dram = (2 * m * k + 4 * n * k + 4 * splits * m * n) / _BYTES_PER_NANOSECOND
    starts = _LAUNCH_NANOSECONDS + waves * (cost.start + _CLUSTER_NANOSECONDS * (cluster > 1))
    return starts + (on_sm**3 + in_dram**3) ** (1 / 3)


def choose_plan(m: int, n: int, k: int, splits: int, sm_count: int) -> Plan:
    return min(candidates(sm_count), key=lambda plan: nanoseconds(m, n, k, splits, plan, sm_count))


def call(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sm_count: int, is_dependent: bool) -> KernelCall:
    """Takes a, b, d and sqr_sum. d is [splits, M, N]. K is a multiple of BLOCK_K, and a and b are aligned."""
    (m, k), (splits, _, n) = a.shape, d.shape
    tiling, cluster = choose_plan(m, n, k, splits, sm_count)
    operands: list[Field] = [Pointer(0), Pointer(1), Int64(a.stride(0)), Int64(b.stride(0))]
    if tiling.stage_blocks:
        operands = [
            Tiles(Pointer(0), 2, (k, m, 1), (a.stride(0),) * 2, (BLOCK_K, tiling.rows, 1)),
            Tiles(Pointer(1), 4, (32, n, k // 32), (b.stride(0), 32), (32, tiling.columns, 2)),
            *(Pointer(0), Int64(a.stride(0))),
            a.nbytes <= MAX_STREAMED_BYTES,
        ]
    sizes = (
        m,
        n,
        splits,
        *divmod(k // BLOCK_K, splits),
        cluster.bit_length() - 1,
        n % 4 == 0 and is_aligned(d),
    )
    problem = Pointer(2), Pointer(3), Int64(d.stride(0)), Int64(d.stride(1)), divisor(splits), *sizes
    return KernelCall(
        tiling.variant(),
        (cluster * splits * ceil_div(m, tiling.rows), ceil_div(n, tiling.columns), 1),
        32 * (WARPS + bool(tiling.stage_blocks)),
        tiling.shared_bytes(cluster),
        {"operands": operands, "problem": problem},
        (cluster, 1, 1),
        is_dependent,
    )
