"""How long a GEMM would take under each of its plans.

A plan makes demands on units that work side by side, such as DRAM, L2 and the tensor cores. The time is a
smooth maximum over these, plus what nothing hides: starting, and storing the results. A row is 128 bytes,
and products and results are counted in thousands. `python -m benchmarks.kernels.tuning` measures
plans and fits the rates.

A shape has some hundreds of plans, so they are priced together, with an array in each field of a plan.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.gemm import rates
from unrace.kernels.hopper.gemm.persistent import BAND_TILES, MAX_STAGES, Tiling
from unrace.kernels.hopper.gemm.swapped import Plan, Tile
from unrace.kernels.hopper.occupancy import usable_sms
from unrace.kernels.hopper.operands import ROW_BYTES, SLAB_ROWS, Layout

Demands = Mapping[str, Mapping[str, Any]]  # by unit and name; those of the unit "unhidden" are added on

_GPCS = 8
_DIRTY_ROWS = 250_000  # that other work may have left in L2, and that must be written back to make room
_RAMP_ROWS = 60_000  # that DRAM delivers before it reaches its pace
_CACHED_ROWS = 150_000  # that L2 keeps from one wave to the next
_RING_ROWS = 1560  # that shared memory holds beside an outbox


class Product(NamedTuple):
    """A `misalignment` is the share of an operand's rows that straddle two lines of L2."""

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

    @property
    def operand_rows(self) -> int:
        return (self.m + self.n) * self.k_blocks

    @property
    def result_rows(self) -> float:
        return 2 * self.m * self.n / ROW_BYTES

    def transposed(self) -> "Product":
        layouts = self.b_layout, self.a_layout, self.b_misalignment, self.a_misalignment
        return Product(self.n, self.m, self.k_blocks, self.segment_blocks, self.is_fp8, *layouts)


def nanoseconds(p: Product, plans: Sequence[Tiling | Plan], sm_count: int) -> list[float]:
    """It is quickest if plans of one kind come together."""
    times: list[float] = []
    for _, alike in itertools.groupby(plans, lambda plan: isinstance(plan, Tiling) and 1 + plan.swaps):
        own = list(alike)
        times += priced(demands(p, own, sm_count), rates_for(own[0]), p.is_fp8).tolist()
    return times


def rates_for(plan: Tiling | Plan) -> rates.Rates:
    return rates.PERSISTENT if isinstance(plan, Tiling) else rates.SWAPPED


def priced(demands: Demands, table: rates.Rates, is_fp8: bool) -> Any:
    times = {
        unit: sum(amount * table[unit][name][is_fp8] for name, amount in amounts.items())
        for unit, amounts in demands.items()
    }
    unhidden, power = times.pop("unhidden"), table["maximum"]["sharpness"][is_fp8]
    return unhidden + sum(time**power for time in times.values()) ** (1 / power)


def demands(p: Product, plans: Sequence[Any], sm_count: int) -> Demands:
    """The plans are of one kernel, and all or none of them swap."""
    if isinstance(plans[0], Plan):
        return _of_swapped(p, plans, sm_count)
    return _of_persistent(p.transposed() if plans[0].swaps else p, plans, sm_count)


def _usable_sms(clusters: Any, sm_count: int) -> Any:
    return np.array([usable_sms(size, sm_count) for size in range(1, 9)])[clusters - 1]


def _unmerged(tiles: Any, clusters: Any) -> Any:
    """The share of the reads of so many tiles that reach L2. A GPC's SMs that want the same share one."""
    readers = np.maximum(1, clusters / _GPCS)
    return tiles * (1 - (1 - 1 / tiles) ** readers) / readers


def _splits_sectors(misalignment: Any) -> Any:
    """Rows that begin within a sector of 32 bytes come at half the pace."""
    return misalignment > 0.8


def _misalignment(elements: Any) -> Any:
    return 1 - np.gcd(elements, SLAB_ROWS) / SLAB_ROWS


def _in_dram(p: Product, streams: Any, readers: Any) -> dict[str, Any]:
    """`readers` is how many clusters read each tile of the larger operand."""
    return {
        "operand_rows": p.operand_rows,
        "misaligned_rows": p.k_blocks * (p.m * p.a_misalignment + p.n * p.b_misalignment),
        "result_rows": p.result_rows,
        "written_back_rows": min(p.operand_rows, _DIRTY_ROWS) * (1 - streams),
        "dropped_too_soon_rows": p.k_blocks * max(p.m, p.n) * (1 - 1 / readers) * streams,
    }


class _Reads(NamedTuple):
    """An operand's way to the SMs: a tile's rows, all the rows asked for, and the CTAs that share a tile."""

    tile_rows: Any
    rows: Any
    sharers: Any
    unmerged: Any
    misalignment: Any


def _in_l2(*operands: _Reads) -> dict[str, Any]:
    return {
        "unmerged_rows": sum(each.rows * each.unmerged * (each.sharers == 1) for each in operands),
        "multicast_rows": sum(each.rows * (each.sharers > 1) for each in operands),
        "misaligned_rows": sum(each.rows * each.misalignment for each in operands),
        "split_sector_rows": sum(each.rows * _splits_sectors(each.misalignment) for each in operands),
    }


def _in_tma(blocks: Any, *operands: _Reads) -> dict[str, Any]:
    """Of the busiest SM."""
    own = [(blocks * each.tile_rows / each.sharers, each.misalignment) for each in operands]
    return {
        "rows": sum(rows for rows, _ in own),
        "split_sector_rows": sum(rows * _splits_sectors(misalignment) for rows, misalignment in own),
    }


def _of_persistent(p: Product, tilings: Sequence[Tiling], sm_count: int) -> Demands:
    t: Any = Tiling(*np.array(tilings).T)
    (rows, columns), at_once = t.clusters_in(p.m, p.n), _usable_sms(t.cluster, sm_count) // t.cluster
    tiles, is_split = rows * columns * t.splits, t.splits > 1
    waves, live = ceil_div(tiles, at_once), np.minimum(tiles, at_once)
    blocks = waves * np.where(is_split, p.segment_blocks, p.k_blocks)
    (a, b), busy_share = _persistent_reads(p, t, live), live * t.cluster / sm_count
    later_bands = ceil_div(rows, BAND_TILES // t.cluster_m) - 1
    refetched = later_bands * p.n * p.k_blocks * (p.n * p.k_blocks > _CACHED_ROWS)
    stages = np.minimum(_RING_ROWS // (t.block_m + t.loaded_b_rows(p.b_layout)), MAX_STAGES)
    trips = blocks / (stages - 1)
    return {
        "dram": _in_dram(p, t.streams, columns if p.m > p.n else rows) | {"refetched_rows": refetched},
        "l2": _in_l2(a, b) | {"result_rows": p.result_rows},
        "tma": _in_tma(blocks, a, b),
        "ring": {"round_trips": trips, "cluster_trips": trips * (t.cluster > 1)},
        "power": {"products": p.k_blocks * p.m * p.n / 1000 / sm_count},
        "tensor_core": _in_tensor_core(t, blocks, waves, busy_share) | {"l2_rows": a.rows + b.rows},
        "unhidden": {
            "starts": 1,
            "ramp_rows": min(p.operand_rows, _RAMP_ROWS),
            "waves": waves,
            "clusters": t.cluster > 1,
            "last_results": t.area / 1000 * busy_share,
            "splits": is_split,
            "split_results": is_split * tiles * t.cluster * t.area / 1000,
            **_in_storing(p.m if tilings[0].swaps else p.n, p.result_rows, t),
        },
    }


def _persistent_reads(p: Product, t: Any, live: Any) -> tuple[_Reads, _Reads]:
    """`live` clusters run at once, over a band of tiles."""
    rows, columns = t.clusters_in(p.m, p.n)
    down = np.minimum(np.minimum(rows, live), np.maximum(BAND_TILES // t.cluster_m, ceil_div(live, columns)))
    across, of_b = np.minimum(columns, ceil_div(live, down)), p.b_misalignment
    if p.b_layout == "MN_MAJOR":
        of_b = np.maximum(of_b, _misalignment(t.block_n) * (p.n > t.block_n))
    a_rows, b_rows = np.minimum(t.block_m, p.m), np.minimum(t.block_n, p.n)
    return (
        _Reads(a_rows, p.k_blocks * columns * p.m, t.cluster_n, _unmerged(down, live), p.a_misalignment),
        _Reads(b_rows, p.k_blocks * rows * p.n, t.cluster_m, _unmerged(across, live), of_b),
    )


def _in_tensor_core(t: Any, blocks: Any, waves: Any, busy_share: Any) -> dict[str, Any]:
    """Of the busiest SM. Its clock sinks as the others and L2 work. A narrow wgmma waits for its operands."""
    is_side_by_side = t.block_m != 128
    lacking_columns = np.maximum(0, 128 - t.block_n / (1 + is_side_by_side))
    return {
        "blocks": blocks,
        "products": blocks * t.area / 1000,
        "products_among_others": blocks * t.area / 1000 * busy_share,
        "lacking_columns": blocks * np.where(is_side_by_side, t.block_m / 64, 1) * lacking_columns,
        "results": waves * t.area / 1000,
    }


def _in_storing(pitch: int, result_rows: float, t: Any) -> dict[str, Any]:
    """A result that TMA cannot write is copied afterwards."""
    starts = np.where(t.swaps, SLAB_ROWS, np.where(t.block_m == 128, t.block_n, t.block_n // 2))
    is_whole = t.splits == 1
    return {
        "misaligned_results": is_whole * t.area / 1000 * _misalignment(np.gcd(starts, pitch)),
        "copies": is_whole * (pitch % 8 > 0),
        "copied_rows": is_whole * (pitch % 8 > 0) * result_rows,
    }


def _of_swapped(p: Product, plans: Sequence[Plan], sm_count: int) -> Demands:
    fields: Any = np.array([(*plan.tile, *plan[1:], plan.ctas_per_sm(p.is_fp8)) for plan in plans]).T
    tile: Any = Tile(*fields[:3])
    t: Any = Plan(tile, *fields[3:-1])
    (x, y, _), per_sm, tokens, is_split = (
        t.grid(p.m, p.n),
        fields[-1],
        np.minimum(tile.tokens, p.m),
        t.splits > 1,
    )
    ctas = ceil_div(x * y * t.splits, _usable_sms(t.sharers * t.splits, sm_count))  # on the busiest SM
    own_blocks: Any = np.where(is_split, p.segment_blocks, p.k_blocks)
    waves, blocks, turns = ceil_div(ctas, per_sm), ctas * own_blocks, ceil_div(own_blocks, tile.stage_blocks)
    a, b = _swapped_reads(p, t, np.minimum(x * y, sm_count * per_sm / t.splits))
    products = blocks * tile.warpgroups
    return {
        "dram": _in_dram(p, t.streams, x),
        "l2": _in_l2(a, b),
        "tma": _in_tma(blocks, a, b),
        "ring": {"round_trips": waves * np.maximum(0, turns - t.stages) / (t.stages - 0.5)},
        "shared_memory": {"left_rows": products * 64, "right_rows": products * tile.tokens},
        "warpgroup": {
            "steps": waves * (own_blocks + turns),
            "columns": waves * own_blocks * tile.tokens,
            "multicast_rows": waves * own_blocks * tokens * (t.sharers > 1),
        },
        "unhidden": {
            "starts": 1,
            "ramp_rows": min(p.operand_rows, _RAMP_ROWS),
            "first_rows": tile.stage_blocks * (tokens + t.rows),
            "waves": waves,
            "ctas": ctas,
            "short_stages": waves * (own_blocks % tile.stage_blocks > 0),
            "accumulators": tile.tokens * tile.warpgroups,
            "result_rows": p.result_rows,
            "lone_results": (p.n % 8 > 0) * ~is_split * ctas * tokens * t.rows / 1000,
            "splits": waves * is_split,
            "split_results": is_split * x * y * t.splits * tile.tokens * tile.warpgroups * 0.064 / sm_count,
        },
    }


def _swapped_reads(p: Product, t: Any, live: Any) -> tuple[_Reads, _Reads]:
    (x, y, _), tokens = t.grid(p.m, p.n), np.minimum(t.tile.tokens, p.m)
    a_rows = np.maximum(tokens, SLAB_ROWS) if p.a_layout == "MN_MAJOR" else tokens
    of_a, of_b = _unmerged(np.minimum(x, np.ceil(live)), live), _unmerged(np.clip(live / x, 1, y), live)
    return (
        _Reads(a_rows, p.k_blocks * y * p.m / t.sharers, t.sharers, of_a, p.a_misalignment),
        _Reads(t.rows, p.k_blocks * x * p.n, 1, of_b, p.b_misalignment),
    )
