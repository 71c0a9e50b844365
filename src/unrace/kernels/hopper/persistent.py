"""Calls of the persistent GEMM kernels, which are in cuda/persistent."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.operands import ROW_BYTES, SLAB_ROWS, Layout, Matrix
from unrace.kernels.hopper.parameters import (
    BARRIER_BYTES,
    MAX_SHARED_BYTES,
    Field,
    KernelCall,
    Parameter,
    Pointer,
    Tiles,
    UnusedTiles,
    divisor,
)

BLOCK_M = 128
THREADS = 384
MAX_GROUPS = 16  # in one launch
BAND_TILES = 16
MAX_STREAMED_M = 256  # Up to here a tile of B is read by a few CTAs at about one time, and then never again.
MAX_SEGMENTED_N = 192  # A wider tile has no registers to add up segments of K.


class Tiling(NamedTuple):
    """The CTAs of a cluster lie one above another, and share a tile of B by multicast."""

    block_n: int
    cluster_m: int

    @property
    def band_rows(self) -> int:
        return BAND_TILES // self.cluster_m

    def clusters_in(self, m: int, n: int) -> tuple[int, int]:
        """Rows and columns."""
        return ceil_div(m, BLOCK_M * self.cluster_m), ceil_div(n, self.block_n)

    def waves(self, groups: int, m: int, n: int, sm_count: int) -> int:
        return ceil_div(groups * math.prod(self.clusters_in(m, n)), sm_count // self.cluster_m)

    def products(self, is_fp8: bool) -> int:
        """The wgmmas side by side in a tile. FP8 needs registers for one's results beside the sums."""
        return 2 if is_fp8 and self.block_n > 192 else 1

    def loaded_b_rows(self, layout: Layout) -> int:
        return ceil_div(self.block_n, SLAB_ROWS) * SLAB_ROWS if layout == "MN_MAJOR" else self.block_n


class Group(NamedTuple):
    """Operands whose product goes to the output's matrix `matrix`. Their scales begin at `first_k_block`."""

    a: Matrix
    b: Matrix
    matrix: int = 0
    first_k_block: int = 0


class _Output(NamedTuple):
    """How results leave the kernel. With no `parts` they go through the ring, and there is no outbox."""

    fields: Parameter
    capacity: int
    parts: int = 0
    is_fp16: bool = False


def rounded(
    tiling: Tiling,
    group: Group,
    scales: Mapping[str, Parameter],
    d: Matrix,
    is_fp16: bool,
    segment_blocks: int,
    sm_count: int,
) -> KernelCall:
    """d = a b^T, in a 16-bit type."""
    parts = tiling.products(True) if scales else 1 + (tiling.block_n > 128 and tiling.block_n % 32 == 0)
    slabs = d.tiles(BLOCK_M)
    short_slabs = slabs._replace(box=(tiling.block_n // parts % 64, BLOCK_M, 1))
    fields = slabs, short_slabs if short_slabs.box[0] else UnusedTiles(), segment_blocks
    output = _Output(fields, 1, parts, is_fp16)
    return _call("blockscale_gemm" if scales else "half_gemm", tiling, [group], scales, output, sm_count)


def accumulated(
    tiling: Tiling,
    groups: Sequence[Group],
    scales: Mapping[str, Parameter],
    c: int | None,
    d: int,
    shape: Sequence[int],
    sm_count: int,
) -> list[KernelCall]:
    """d[g] = c[g] + a b^T, in FP32. c and d number contiguous tensors of this shape."""
    count, m, n = shape
    results = Tiles(Pointer(d), 4, (n, m, count), (n, m * n), (ROW_BYTES // 4, BLOCK_M, 1))
    addends = UnusedTiles() if c is None else results._replace(start=Pointer(c))
    output = _Output((addends, results, c is not None), MAX_GROUPS)
    deepest_first = sorted(groups, key=lambda group: -group.a.k)  # The last wave is then the shortest.
    kernel = "k_grouped_fp8_gemm" if scales else "half_gemm"
    return [
        _call(kernel, tiling, deepest_first[first : first + MAX_GROUPS], scales, output, sm_count)
        for first in range(0, len(groups), MAX_GROUPS)
    ]


def _call(
    kernel: str,
    tiling: Tiling,
    groups: Sequence[Group],
    scales: Mapping[str, Parameter],
    output: _Output,
    sm_count: int,
) -> KernelCall:
    a, b = groups[0][:2]
    outbox_bytes = output.parts and ceil_div(tiling.block_n // output.parts, 64) * BLOCK_M * ROW_BYTES
    # A scale for each row of A, and then B's.
    scale_bytes = 4 * (BLOCK_M + (8 if output.parts else tiling.block_n)) if scales else 0
    stage_bytes = (BLOCK_M + tiling.loaded_b_rows(b.layout)) * ROW_BYTES + scale_bytes + 3 * BARRIER_BYTES
    stages = (MAX_SHARED_BYTES - outbox_bytes - BARRIER_BYTES) // stage_bytes
    variant = Variant.of(
        kernel,
        BLOCK_N=tiling.block_n,
        MAX_GROUPS=output.capacity,
        STAGES=stages,
        A_LAYOUT=a.layout,
        B_LAYOUT=b.layout,
        PARTS=output.parts or tiling.block_n // 64,
        OUTBOX_BYTES=outbox_bytes,
        SCALE_BYTES=scale_bytes,
        IS_FP16=output.is_fp16,
    )
    operands, extents = _operands(tiling, groups, output.capacity)
    parameters = {
        "operands": operands,
        "output": output.fields,
        "schedule": _schedule(tiling, groups, extents, output.capacity),
        **scales,
    }
    clusters = min(len(groups) * math.prod(tiling.clusters_in(a.rows, b.rows)), sm_count // tiling.cluster_m)
    grid, shared_bytes = (
        (clusters * tiling.cluster_m, 1, 1),
        stages * stage_bytes + outbox_bytes + BARRIER_BYTES,
    )
    return KernelCall(variant, grid, THREADS, shared_bytes, parameters, (tiling.cluster_m, 1, 1))


def _operands(tiling: Tiling, groups: Sequence[Group], capacity: int) -> tuple[list[Field], list[int]]:
    """The `Operands` of persistent/ring.cuh, and their extents. Only a lone group has maps for its edges."""
    a, b = groups[0][:2]
    a_height, b_height, b_bytes = (
        SLAB_ROWS if a.layout == "MN_MAJOR" else BLOCK_M,
        tiling.block_n // 2,
        ROW_BYTES,
    )
    if b.layout != "K_MAJOR":
        b_height, b_bytes = (
            SLAB_ROWS if b.layout == "MN_MAJOR" else tiling.block_n,
            ROW_BYTES // tiling.cluster_m,
        )
    if capacity == 1:
        left, right = a.pieces(BLOCK_M, a_height), b.pieces(tiling.block_n, b_height, b_bytes)
        first = (each.whole if isinstance(each.whole, Tiles) else each.edge for each in (left, right))
        return [*first, left.edge, right.edge], [*left.extent, *right.extent]
    maps: list[Field] = []
    for group in groups:
        if group.a.k > 0:
            maps += group.a.tiles(a_height), group.b.tiles(b_height, b_bytes)
    return maps + [UnusedTiles()] * (2 * capacity + 2 - len(maps)), [a.rows, 0, 0, b.rows, 0, 0]


def _schedule(tiling: Tiling, groups: Sequence[Group], extents: Sequence[int], capacity: int) -> list[Field]:
    """The `Schedule` of persistent/schedule.cuh."""
    (rows, columns), band = tiling.clusters_in(groups[0].a.rows, groups[0].b.rows), tiling.band_rows
    streams_b = groups[0].a.rows <= MAX_STREAMED_M
    return [
        *map(divisor, (rows * columns, band * columns, rows % band or band)),
        *(rows, columns, len(groups) * rows * columns, tiling.cluster_m - 1, streams_b, *extents),
        *itertools.chain(*((group.matrix, group.first_k_block, group.a.k_blocks) for group in groups)),
        *[0] * (3 * (capacity - len(groups))),
    ]
