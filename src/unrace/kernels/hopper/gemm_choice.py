"""Chooses a GEMM's kernel and tiles: of the plans that fit, the one that `gemm_costs` finds fastest."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache

from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.gemm_costs import Product, nanoseconds
from unrace.kernels.hopper.operands import Layout
from unrace.kernels.hopper.persistent import MAX_SEGMENTED_N, Tiling
from unrace.kernels.hopper.swapped import Plan, Tile

# What there is to choose from. Each table is indexed by whether the operands are FP8.
WIDTHS = {False: (128, 144, 160, 192, 224, 256), True: (96, 128, 160, 192, 224, 256)}
_COMMON_TILES = Tile(8, 1, 4), Tile(16, 1, 4), Tile(32, 1, 4), Tile(32, 2, 2), Tile(64, 2, 2)
TILES = {
    False: (*_COMMON_TILES, Tile(48, 1, 2), Tile(64, 1, 2), Tile(96, 1, 2), Tile(128, 2, 1)),
    True: (*_COMMON_TILES, Tile(16, 1, 2), Tile(16, 2, 2), Tile(48, 2, 2)),
}
GROUPED_TILINGS = {
    False: (Tiling(256, 2), Tiling(256, 1), Tiling(128, 2), Tiling(128, 1)),
    # Arithmetic limits FP8's wide tile, which is slower if it must also keep step with a peer.
    True: (Tiling(256, 1), Tiling(128, 2), Tiling(128, 1)),
}
SHARERS = 1, 2, 4  # of a tile of tokens
MAX_CLUSTER = 8
# The most n, the fewest K blocks, and the segments that they then get.
_SEGMENTS = (256, 32, 8), (512, 192, 6), (768, 32, 4), (1536, 128, 4)  # Changing these changes results' bits.
_MAX_SWAPPED_WAVES = 8  # Beyond, each tile's start and finish cost more than padding the tokens would.
_MAX_WEIGHT_TILES = 65535  # the limit of a grid's second dimension


def segment_blocks(n: int, k_blocks: int, is_fp8: bool) -> int:
    """K is summed in segments of this many blocks, whatever m is: by a CTA in turn, or a cluster at once.

    That pays where n is too small to keep the GPU busy, and K long. Elsewhere it would only bar the widest
    tiles, which have no registers for a second sum. In FP8 no wide tile has them.
    """
    for most_n, least_blocks, segments in () if is_fp8 else _SEGMENTS:
        if n <= most_n and k_blocks >= least_blocks:
            return max(8, ceil_div(k_blocks, 4 * segments) * 4)
    return max(8, ceil_div(k_blocks, 4) * 4)


@lru_cache(maxsize=4096)
def choose(p: Product, sm_count: int) -> Tiling | Plan:
    return min(candidates(p, sm_count), key=lambda plan: nanoseconds(p, plan, sm_count))


def choose_grouped(is_fp8: bool, k_blocks: Sequence[int], m: int, n: int, sm_count: int) -> Tiling:
    """The tiling whose first cluster, which gets the deepest tile of each wave, finishes soonest."""

    def cost(tiling: Tiling) -> int:
        waves = [tiling.waves(groups, m, n, sm_count) for groups in range(len(k_blocks) + 1)]
        depths = zip(sorted(k_blocks, reverse=True), itertools.pairwise(waves), strict=True)
        blocks = sum((depth + 4) * (after - before) for depth, (before, after) in depths)  # 4 for the results
        return blocks * (tiling.block_n + 32)  # A narrow tile loads more for each product.

    return min((each for each in GROUPED_TILINGS[is_fp8] if each.cluster_m <= sm_count), key=cost)


def candidates(p: Product, sm_count: int) -> Iterator[Tiling | Plan]:
    for width, cluster_m in itertools.product(WIDTHS[p.is_fp8], (1, 2)):
        if cluster_m <= sm_count and (p.segments == 1 or width <= MAX_SEGMENTED_N):
            yield Tiling(width, cluster_m)
    for tile in tiles(p.is_fp8, p.a_layout):
        if tile.tokens <= max(32, 2 * p.m):
            for rows in row_counts(tile, p.is_fp8, p.b_layout):
                yield from _plans(p, tile, rows, sm_count)


def tiles(is_fp8: bool, a_layout: Layout) -> list[Tile]:
    """A transposed tile of tokens must be as wide as a swizzle, or as two of the widest."""
    return [each for each in TILES[is_fp8] if a_layout == "K_MAJOR" or each.tokens in (16, 32, 64, 128)]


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
