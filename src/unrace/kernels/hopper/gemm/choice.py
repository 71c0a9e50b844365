"""Chooses a GEMM's kernel and tiles: of the plans that fit, the one that `costs` finds fastest."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.gemm.costs import Product, nanoseconds
from unrace.kernels.hopper.gemm.persistent import MAX_SEGMENTED_AREA, Tiling
from unrace.kernels.hopper.gemm.swapped import Plan, Tile
from unrace.kernels.hopper.occupancy import usable_sms
from unrace.kernels.hopper.operands import Layout

Shapes = Mapping[int, Sequence[int]]  # a persistent tile's widths, by its height

# What there is to choose from.
_FP8_SHAPES: Shapes = {128: (64, 96, 128, 144, 160, 192, 224, 256)}
_HALF_SHAPES: Shapes = {
    64: (80, 96, 128, 144, 192),
    128: (48, 64, 80, 88, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256),
    192: (160, 176, 192),
}
# A transposed B comes in slabs, which suit fewer. Unless A is transposed too, the two can swap roles instead.
_SLAB_SHAPES: dict[Layout, Shapes] = {
    "K_MAJOR": {128: (96, 128, 160, 192, 224)},
    "MN_MAJOR": {128: tuple(range(32, 257, 32))},
}
# The next two tables are indexed by whether the operands are FP8.
_COMMON_TILES = Tile(8, 1, 4), Tile(16, 1, 4), Tile(32, 1, 4), Tile(32, 2, 2)
TILES = {
    False: (*_COMMON_TILES, Tile(48, 1, 2), Tile(64, 1, 2), Tile(96, 1, 2)),
    True: (*_COMMON_TILES, Tile(16, 1, 2), Tile(48, 2, 2), Tile(64, 2, 2)),
}
# With the time of a K block, and of adding a tile to c, in which a wide tile's shorter ring hides less.
GROUPED_TILINGS = {
    False: {Tiling(256, 2): (280, 1730), Tiling(256, 1): (296, 1730), Tiling(128, 1): (160, 640)},
    # Arithmetic limits FP8's wide tile, which is slower if it must also keep step with a peer.
    True: {Tiling(256, 1): (288, 1560), Tiling(128, 1): (160, 640)},
}
SHARERS = 1, 2, 4  # of a tile of tokens
MAX_CLUSTER = 8
# The most n, the fewest K blocks, and the segments that they then get. Changing these changes results' bits.
_SEGMENTS = (256, 32, 8), (1536, 144, 6), (1024, 64, 4), (1536, 100, 4)
_RAGGED_SEGMENTS = ((2560, 128, 3),)  # also, where rows of n start off the lines of L2 and are slow to fetch
_MAX_SPLIT_WAVES = 3
_MAX_STREAMED_READERS = 4  # clusters that read a tile at about one time, after which L2 need not keep it
_MAX_SWAPPED_WAVES = 8  # Beyond, each tile's start and finish cost more than padding the tokens would.
_MAX_WEIGHT_TILES = 65535  # the limit of a grid's second dimension


def segment_blocks(n: int, k_blocks: int, is_fp8: bool) -> int:
    """K is summed in segments of this many blocks, whatever m is: by a CTA in turn, or by several at once.

    That pays where n is too small to keep the GPU busy, and K long. Elsewhere it would only bar the largest
    tiles, which have no registers for a second sum. In FP8 no wide tile has them.
    """
    for most_n, least_blocks, segments in () if is_fp8 else _SEGMENTS + _RAGGED_SEGMENTS * (n % 64 > 0):
        if n <= most_n and k_blocks >= least_blocks:
            return max(8, ceil_div(k_blocks, 4 * segments) * 4)
    return max(8, ceil_div(k_blocks, 4) * 4)


@lru_cache(maxsize=4096)
def choose(p: Product, sm_count: int) -> Tiling | Plan:
    plans = list(candidates(p, sm_count))
    times = nanoseconds(p, plans, sm_count)
    return plans[times.index(min(times))]


def choose_grouped(is_fp8: bool, k_blocks: Sequence[int], m: int, n: int, sm_count: int) -> Tiling:
    """The tiling whose busiest cluster finishes soonest. Tiles are dealt as in persistent/schedule.cuh."""
    depths, times = np.sort(k_blocks)[::-1], GROUPED_TILINGS[is_fp8]

    def busiest(tiling: Tiling) -> int:
        (of_block, of_results), clusters = times[tiling], tiling.clusters_at_once(sm_count)
        tiles = np.repeat(depths * of_block + of_results, math.prod(tiling.clusters_in(m, n)))
        there_and_back = np.pad(tiles, (0, -len(tiles) % (2 * clusters))).reshape(-1, 2 * clusters).sum(0)
        return max(there_and_back[:clusters] + there_and_back[: clusters - 1 : -1])

    return min((each for each in times if each.cluster <= sm_count), key=busiest)


def candidates(p: Product, sm_count: int) -> Iterator[Tiling | Plan]:
    yield from _tilings(p, False, sm_count)
    if not p.is_fp8:
        yield from _tilings(p.transposed(), True, sm_count)
    for tile in tiles(p.is_fp8, p.a_layout):
        if tile.tokens <= max(32, 2 * p.m):
            for rows in row_counts(tile, p.is_fp8, p.b_layout):
                yield from _plans(p, tile, rows, sm_count)


def shapes(is_fp8: bool, a_layout: Layout, b_layout: Layout) -> Shapes:
    return _FP8_SHAPES if is_fp8 else _SLAB_SHAPES[a_layout] if b_layout == "MN_MAJOR" else _HALF_SHAPES


def _tilings(p: Product, swaps: bool, sm_count: int) -> Iterator[Tiling]:
    """Of widths that give as many tiles, the narrowest and the next, which may be better aligned."""
    for height, widths in shapes(p.is_fp8, p.a_layout, p.b_layout).items():
        for columns, alike in itertools.groupby(widths, partial(ceil_div, p.n)):
            rows = ceil_div(p.m, height)
            can_split = p.segments > 1 and rows * columns * p.segments <= _MAX_SPLIT_WAVES * sm_count
            for width in itertools.islice(alike, 2):
                can_add = p.segments == 1 or height * width <= MAX_SEGMENTED_AREA
                for splits, (cluster_m, cluster_n) in itertools.product(
                    [1] * can_add + [p.segments] * can_split, _clusters(rows, columns, p.is_fp8, sm_count)
                ):
                    readers = ceil_div(columns, cluster_n) if p.m > p.n else ceil_div(rows, cluster_m)
                    for streams in [True] * (readers <= _MAX_STREAMED_READERS) + [False] * (readers > 1):
                        yield Tiling(width, cluster_m, cluster_n, swaps, height, splits, streams)


def _clusters(rows: int, columns: int, is_fp8: bool, sm_count: int) -> list[tuple[int, int]]:
    """In a cluster of four, a CTA with no tile would send nothing to one peer, and could fall behind it."""
    pairs = [(2, 1)] * (rows > 1) + [(1, 2)] * (columns > 1)
    fits_four = not is_fp8 and rows % 2 == columns % 2 == 0 and usable_sms(4, sm_count) >= 4
    return [(1, 1), *pairs * (sm_count >= 2), *[(2, 2)] * fits_four]


def tiles(is_fp8: bool, a_layout: Layout) -> list[Tile]:
    """A transposed tile of tokens must be as wide as a swizzle."""
    return [each for each in TILES[is_fp8] if a_layout == "K_MAJOR" or each.tokens in (16, 32, 64)]


def row_counts(tile: Tile, is_fp8: bool, b_layout: Layout) -> list[int]:
    """Of the weights. An FP8 tile lies under one scale, and the rows that a tile lacks within its stage."""
    full = 64 * tile.warpgroups
    counts = (
        [full, full * 7 // 8, full * 6 // 8, full * 5 // 8]
        if b_layout == "K_MAJOR" and not is_fp8
        else [full]
    )
    counts += [32] * (full == 64 and b_layout != "MN_MAJOR")
    return [rows for rows in counts if full - rows <= tile.stage_blocks * tile.tokens]


def _plans(p: Product, tile: Tile, rows: int, sm_count: int) -> Iterator[Plan]:
    x, y = ceil_div(p.m, tile.tokens), ceil_div(p.n, rows)
    waves = _MAX_SWAPPED_WAVES if rows == 64 * tile.warpgroups else 2  # Short tiles serve to fill the SMs.
    if y > _MAX_WEIGHT_TILES or (x * y > waves * sm_count and (x > 1 or rows % 64)):
        return
    multicasts = p.a_misalignment and not p.is_fp8  # Otherwise L2 merges the CTAs' reads as well, for less.
    for splits in {1, p.segments}:
        turns = ceil_div(p.k_blocks if splits == 1 else p.segment_blocks, tile.stage_blocks)
        most_sharers = min(tile.stage_blocks if multicasts else 1, min(MAX_CLUSTER, sm_count) // splits)
        for stages, sharers in itertools.product(tile.stage_counts(rows, p.is_fp8, splits, turns), SHARERS):
            if sharers <= most_sharers and y % sharers == 0:
                yield Plan(tile, rows, stages, sharers, splits)
                if x > 1:
                    yield Plan(tile, rows, stages, sharers, splits, streams=False)
