"""How long a GEMM would take under a plan.

A plan makes demands on units that work side by side: DRAM, L2, and an SM's shared memory, TMA and tensor
core. The time is a smooth maximum of these, plus what nothing hides: starting, and storing the results.
`python -m benchmarks.kernels.tuning` measures plans and fits the rates.
"""

import itertools
import math
import operator
from typing import NamedTuple

from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.gemm_rates import COSTS, SHARPNESS
from unrace.kernels.hopper.occupancy import usable_sms
from unrace.kernels.hopper.operands import ROW_BYTES, SLAB_ROWS, Layout
from unrace.kernels.hopper.persistent import BLOCK_M, MAX_STREAMED_M, Tiling
from unrace.kernels.hopper.swapped import Plan


class Product(NamedTuple):
    """A `misalignment` is the share of an operand's rows that straddle two lines of L2, which slows TMA."""

    m: int
    n: int
    k_blocks: int
    segment_blocks: int
    is_fp8: bool
    a_layout: Layout
    b_layout: Layout
    a_misalignment: float = 0
    b_misalignment: float = 0

    @property
    def segments(self) -> int:
        return ceil_div(self.k_blocks, self.segment_blocks)


class Demands(NamedTuple):
    """A row is 128 bytes. Those up to `mean_columns` count the whole GPU's work, the rest one SM's."""

    dram_rows: float = 0
    slow_dram_rows: float = 0  # of a B that is not streamed, and pushes other data out of L2
    twice_fetched_rows: float = 0
    l2_rows: float = 0
    direct_l2_rows: float = 0  # multicast or streamed: SMs that want one of these at once do not share a read
    misaligned_l2_rows: float = 0
    mean_columns: float = 0  # multiplied by the average SM, which sets the power drawn
    left_rows: float = 0  # that wgmma reads from shared memory
    right_rows: float = 0
    written_rows: float = 0  # to shared memory
    fetched_rows: float = 0
    misaligned_rows: float = 0
    serial_blocks: float = 0  # that a warpgroup multiplies, one after another
    serial_columns: float = 0
    multicast_rows: float = 0
    filled_rows: float = 0  # with zeros, past the edge of a shuffled B
    round_trips: float = 0  # of a ring's worth of loads
    starts: float = 1
    waves: float = 0
    cluster_waves: float = 0
    results: float = 0  # in thousands
    last_results: float = 0
    exchanged_results: float = 0  # between the CTAs of a split


class Rates(NamedTuple):
    """Nanoseconds for each of the demands, and how sharp the maximum is."""

    costs: Demands
    sharpness: float

    def nanoseconds(self, demands: Demands) -> float:
        t, power = Demands._make(map(operator.mul, demands, self.costs)), self.sharpness
        busiest = (
            (t.dram_rows + t.slow_dram_rows + t.twice_fetched_rows) ** power
            + (t.l2_rows + t.direct_l2_rows + t.misaligned_l2_rows) ** power
            + t.mean_columns**power
            + (t.left_rows + t.right_rows + t.written_rows) ** power
            + (t.fetched_rows + t.misaligned_rows) ** power
            + (t.serial_blocks + t.serial_columns + t.multicast_rows + t.filled_rows) ** power
            + t.round_trips**power
        ) ** (1 / power)
        return (
            busiest + t.starts + t.waves + t.cluster_waves + t.results + t.last_results + t.exchanged_results
        )


# By whether the operands are FP8, and whether they are swapped.
RATES = {
    kind: Rates(Demands(*(COSTS[name][column] for name in Demands._fields)), SHARPNESS[column])
    for column, kind in enumerate(itertools.product((False, True), repeat=2))
}


def nanoseconds(p: Product, plan: Tiling | Plan, sm_count: int) -> float:
    return RATES[p.is_fp8, isinstance(plan, Plan)].nanoseconds(demands(p, plan, sm_count))


def demands(p: Product, plan: Tiling | Plan, sm_count: int) -> Demands:
    return _of_swapped(p, plan, sm_count) if isinstance(plan, Plan) else _of_persistent(p, plan, sm_count)


def _dram_rows(p: Product) -> float:
    return (p.m + p.n) * p.k_blocks + 2 * p.m * p.n / ROW_BYTES


def _twice_fetched_rows(p: Product, tile_rows: int, misalignment: float) -> float:
    """A tile of a transposed B that begins within a line shares that line with its neighbour."""
    return p.n * p.k_blocks * misalignment * SLAB_ROWS / tile_rows if p.b_layout == "MN_MAJOR" else 0


def _filled_rows(p: Product, tile_rows: int) -> float:
    return p.k_blocks * (-p.n % tile_rows) if p.b_layout == "SHUFFLED" else 0


def _of_persistent(p: Product, tiling: Tiling, sm_count: int) -> Demands:
    (rows, columns), waves = tiling.clusters_in(p.m, p.n), tiling.waves(1, p.m, p.n, sm_count)
    a_rows, b_rows = min(BLOCK_M, p.m), tiling.loaded_b_rows(p.b_layout)
    blocks, own_b_rows, streams = waves * p.k_blocks, b_rows / tiling.cluster_m, p.m <= MAX_STREAMED_M
    b_misalignment, all_b_rows = p.b_misalignment, columns * rows * p.k_blocks * b_rows
    if p.b_layout == "MN_MAJOR":
        b_misalignment = max(b_misalignment, 1 - math.gcd(tiling.block_n, SLAB_ROWS) / SLAB_ROWS)
    return Demands(
        dram_rows=_dram_rows(p),
        slow_dram_rows=0 if streams else p.n * p.k_blocks,
        twice_fetched_rows=_twice_fetched_rows(p, tiling.block_n, b_misalignment),
        l2_rows=columns * p.k_blocks * p.m + all_b_rows,
        direct_l2_rows=all_b_rows * (streams or tiling.cluster_m > 1),
        misaligned_l2_rows=columns * p.k_blocks * p.m * p.a_misalignment + all_b_rows * b_misalignment,
        mean_columns=p.k_blocks * rows * tiling.cluster_m * columns * tiling.block_n / sm_count,
        left_rows=blocks * BLOCK_M * tiling.products(p.is_fp8),
        right_rows=blocks * 2 * tiling.block_n,
        written_rows=blocks * (a_rows + b_rows),
        fetched_rows=blocks * (a_rows + own_b_rows),
        misaligned_rows=blocks * (a_rows * p.a_misalignment + own_b_rows * b_misalignment),
        filled_rows=_filled_rows(p, tiling.block_n) / tiling.cluster_m,
        serial_blocks=blocks,
        serial_columns=blocks * 2 * tiling.block_n,
        waves=waves,
        cluster_waves=tiling.cluster_m - 1,
        results=waves * BLOCK_M * tiling.block_n / 1000,
        last_results=BLOCK_M * tiling.block_n / 1000,
    )


def _of_swapped(p: Product, plan: Plan, sm_count: int) -> Demands:
    (x, y, splits), tile, is_shared = plan.grid(p.m, p.n), plan.tile, plan.sharers > 1
    ctas = ceil_div(x * y * splits, usable_sms(plan.sharers * splits, sm_count))  # on the busiest SM
    waves, tokens = ceil_div(ctas, plan.ctas_per_sm(p.is_fp8)), min(tile.tokens, p.m)
    own_blocks = p.k_blocks if splits == 1 else p.segment_blocks
    blocks, turns = ctas * own_blocks, ceil_div(own_blocks, tile.stage_blocks)
    token_rows = (max(tokens, SLAB_ROWS) if p.a_layout == "MN_MAJOR" else tokens) / plan.sharers
    all_tokens, all_weights = p.k_blocks * y * p.m / plan.sharers, p.k_blocks * x * p.n
    return Demands(
        dram_rows=_dram_rows(p),
        slow_dram_rows=0 if plan.streams else p.n * p.k_blocks,
        twice_fetched_rows=_twice_fetched_rows(p, plan.rows, p.b_misalignment),
        l2_rows=all_tokens + all_weights,
        direct_l2_rows=all_tokens * is_shared + all_weights * plan.streams,
        misaligned_l2_rows=all_tokens * p.a_misalignment + all_weights * p.b_misalignment,
        left_rows=blocks * tile.warpgroups * 64,
        right_rows=blocks * tile.warpgroups * tile.tokens,
        written_rows=blocks * (tokens + plan.rows),
        fetched_rows=blocks * (token_rows + plan.rows),
        misaligned_rows=blocks * (token_rows * p.a_misalignment + plan.rows * p.b_misalignment),
        filled_rows=_filled_rows(p, plan.rows),
        serial_blocks=waves * (own_blocks + turns),
        serial_columns=waves * own_blocks * tile.tokens,
        multicast_rows=waves * own_blocks * tokens * is_shared,
        round_trips=waves * max(0, turns - plan.stages) / (plan.stages - 0.5),
        waves=waves,
        cluster_waves=waves * is_shared,
        results=ctas * tile.tokens * plan.rows / 1000,
        last_results=waves * tile.tokens * plan.rows / 1000,
        exchanged_results=ctas * tile.tokens * tile.warpgroups * 64 / 1000 * (splits > 1),
    )
