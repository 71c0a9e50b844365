"""Calls of the persistent GEMM kernels, which are in cuda/persistent."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.occupancy import usable_sms
from unrace.kernels.hopper.operands import ROW_BYTES, SLAB_ROWS, Layout, Matrix
from unrace.kernels.hopper.parameters import (
    BARRIER_BYTES,
    MAX_SHARED_BYTES,
    Field,
    Int64,
    KernelCall,
    Parameter,
    Pointer,
    Tiles,
    UnusedTiles,
    divisor,
)

MATH_THREADS, THREADS = 256, 384
MAX_STAGES = 12
MAX_GROUPS = {False: 64, True: 32}  # in one launch, by whether they are FP8 and need tensor maps of their own
BAND_TILES = 16
MAX_SEGMENTED_AREA = 128 * 192  # A larger tile has no registers to add up segments of K.


class Tiling(NamedTuple):
    """CTAs one above another share a tile of B by multicast, and those side by side a tile of A.

    If it `swaps`, A is the weight and B the tokens, and the results are stored transposed. With `splits`,
    each of K's segments is a tile of its own, and a second kernel adds them up.
    """

    block_n: int
    cluster_m: int
    cluster_n: int = 1
    swaps: bool = False
    block_m: int = 128
    splits: int = 1
    streams: bool = False  # the larger operand through L2

    @property
    def area(self) -> int:
        return self.block_m * self.block_n

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    def clusters_in(self, m: int, n: int) -> tuple[int, int]:
        """Rows and columns, where A has m rows and B has n."""
        return ceil_div(m, self.block_m * self.cluster_m), ceil_div(n, self.block_n * self.cluster_n)

    def clusters_at_once(self, sm_count: int) -> int:
        return usable_sms(self.cluster, sm_count) // self.cluster

    def products(self, is_fp8: bool) -> int:
        """The wgmmas side by side in a tile. FP8 needs registers for one's results beside the sums."""
        return 2 if is_fp8 and self.block_n > 192 else 1

    def part_n(self, is_fp8: bool) -> int:
        """The columns of a warpgroup's 16-bit results that leave at one time."""
        if self.block_m != 128:
            return self.block_n // 2
        return self.block_n // self.products(True) if is_fp8 else min(self.block_n, 128)

    def loaded_b_rows(self, layout: Layout) -> int:
        return ceil_div(self.block_n, SLAB_ROWS) * SLAB_ROWS if layout == "MN_MAJOR" else self.block_n


class Group(NamedTuple):
    """A range of K, whose product goes to the output's matrix `matrix`."""

    matrix: int
    first_k: int
    k: int


class _Work(NamedTuple):
    """What one launch multiplies. The kernel has room for `capacity` groups."""

    a: Matrix
    b: Matrix
    scales: Mapping[str, Parameter]
    groups: Sequence[Group]
    capacity: int
    split_blocks: int = 0


class _Output(NamedTuple):
    """How results leave the kernel. They do so `part_n` columns at a time, through an outbox or the ring."""

    fields: Parameter
    part_n: int = 64
    has_outbox: bool = False
    is_fp16: bool = False


def rounded(
    tiling: Tiling,
    a: Matrix,
    b: Matrix,
    scales: Mapping[str, Parameter],
    d: Matrix,
    is_fp16: bool,
    segment_blocks: int,
    sm_count: int,
) -> KernelCall:
    """d = a b^T, in a 16-bit type."""
    part_n = tiling.part_n(bool(scales))
    spare_n = tiling.block_n % part_n
    slabs, short_box = d.tiles(SLAB_ROWS), ((spare_n or part_n) % 64, SLAB_ROWS, 1)
    if tiling.swaps:
        a, b, slabs, short_box = b, a, d.tiles(part_n), (64, spare_n, 1)
    short_slabs = slabs._replace(box=short_box) if all(short_box) else UnusedTiles()
    output = _Output((slabs, short_slabs, None, segment_blocks, tiling.swaps), part_n, True, is_fp16)
    work = _Work(a, b, scales, [Group(0, 0, a.k)], 1, a.k_blocks)
    return _call("blockscale_gemm" if scales else "half_gemm", tiling, work, output, sm_count)


def split(
    tiling: Tiling, a: Matrix, b: Matrix, d: int, is_fp16: bool, segment_blocks: int, sm_count: int
) -> tuple[list[KernelCall], int]:
    """d = a b^T for a contiguous d, and how many FP32 sums the tensor after d must have room for."""
    strides = (1, b.rows) if tiling.swaps else (b.rows, 1)
    a, b = (b, a) if tiling.swaps else (a, b)
    fields: Parameter = UnusedTiles(), UnusedTiles(), Pointer(d + 1), segment_blocks, tiling.swaps
    work = _Work(a, b, {}, [Group(0, 0, a.k)], 1, segment_blocks)
    multiply = _call(
        "half_gemm", tiling, work, _Output(fields, tiling.part_n(False), True, is_fp16), sm_count
    )
    rows, columns = tiling.clusters_in(a.rows, b.rows)
    sums = rows * columns * tiling.cluster * tiling.area
    problem: list[Field] = [
        *(Pointer(d + 1), Pointer(d)),
        *map(Int64, strides),
        *(a.rows, b.rows, tiling.block_m, tiling.block_n),
        *(tiling.splits, sums // 4, columns * tiling.cluster_n),
    ]
    grid = (
        tiling.area // (4 * MATH_THREADS),
        ceil_div(b.rows, tiling.block_n),
        ceil_div(a.rows, tiling.block_m),
    )
    add = KernelCall(Variant.of("add_segments", IS_FP16=is_fp16), grid, MATH_THREADS, 0, {"problem": problem})
    return [multiply, add], tiling.splits * sums


def accumulated(
    tiling: Tiling,
    a: Matrix,
    b: Matrix,
    groups: Sequence[Group],
    scales: Mapping[str, Parameter],
    c: int | None,
    d: int,
    matrices: int,
    sm_count: int,
) -> list[KernelCall]:
    """d[g] = c[g] + a_g b_g^T, in FP32. c and d number contiguous tensors of so many matrices.

    FP8 operands hold one group's matrix after another.
    """
    m, n, capacity = a.rows, b.rows, MAX_GROUPS[bool(scales)]
    results = Tiles(Pointer(d), 4, (n, m, matrices), (n, m * n), (ROW_BYTES // 4, tiling.block_m, 1))
    addends = UnusedTiles() if c is None else results._replace(start=Pointer(c))
    output = _Output((addends, results, c is not None))
    deepest_first = sorted(groups, key=lambda group: -group.k)  # The last wave is then the shortest.
    batches = (deepest_first[first : first + capacity] for first in range(0, len(groups), capacity))
    kernel = "k_grouped_fp8_gemm" if scales else "half_gemm"
    return [_call(kernel, tiling, _Work(a, b, scales, each, capacity), output, sm_count) for each in batches]


def _call(kernel: str, tiling: Tiling, work: _Work, output: _Output, sm_count: int) -> KernelCall:
    a, b, scales = work[:3]
    outbox_bytes = output.has_outbox * ceil_div(output.part_n, 64) * 2 * SLAB_ROWS * ROW_BYTES
    # A scale for each row of A, and then B's.
    scale_bytes = 4 * (tiling.block_m + (16 if output.has_outbox else tiling.block_n)) if scales else 0
    stage_bytes = (
        (tiling.block_m + tiling.loaded_b_rows(b.layout)) * ROW_BYTES + scale_bytes + 3 * BARRIER_BYTES
    )
    stages = min((MAX_SHARED_BYTES - outbox_bytes - BARRIER_BYTES) // stage_bytes, MAX_STAGES)
    variant = Variant.of(
        kernel,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        MAX_GROUPS=work.capacity,
        STAGES=stages,
        A_LAYOUT=a.layout,
        B_LAYOUT=b.layout,
        PART_N=output.part_n,
        OUTBOX_BYTES=outbox_bytes,
        SCALE_BYTES=scale_bytes,
        IS_FP16=output.is_fp16,
    )
    tiles = tiling.splits * len(work.groups) * math.prod(tiling.clusters_in(a.rows, b.rows))
    clusters = min(tiles, tiling.clusters_at_once(sm_count))
    operands, extents = _operands(tiling, work)
    schedule = _schedule(tiling, work, extents, clusters)
    return KernelCall(
        variant,
        (clusters * tiling.cluster, 1, 1),
        THREADS,
        stages * stage_bytes + outbox_bytes + BARRIER_BYTES,
        {"operands": operands, "output": output.fields, "schedule": schedule, **scales},
        (tiling.cluster, 1, 1),
    )


def _box(matrix: Matrix, tile_rows: int, sharers: int) -> tuple[int, int]:
    """The rows, and the bytes of K, of one copy. See `TileSource` in persistent/loads.cuh."""
    if matrix.layout == "K_MAJOR":
        return ceil_div(tile_rows, 8 * sharers) * 8, ROW_BYTES
    return SLAB_ROWS if matrix.layout == "MN_MAJOR" else tile_rows, ROW_BYTES // sharers


def _operands(tiling: Tiling, work: _Work) -> tuple[list[Field], list[int]]:
    """The `Operands` of persistent/loads.cuh, and their extents."""
    a, b = work[:2]
    a_box, b_box = _box(a, tiling.block_m, tiling.cluster_n), _box(b, tiling.block_n, tiling.cluster_m)
    maps: list[Field] = []
    if work.capacity > 1 and work.scales:
        for group in filter(lambda group: group.k > 0, work.groups):
            maps += _own_matrix(a, group).tiles(*a_box), _own_matrix(b, group).tiles(*b_box)
        return maps + [UnusedTiles()] * (2 * work.capacity - len(maps)), [a.rows, 0, 0, b.rows, 0, 0]
    left, right = a.pieces(tiling.block_m, *a_box), b.pieces(tiling.block_n, *b_box)
    # A shared half past the edge is fetched whole.
    maps += (
        a.tiles(*a_box) if tiling.cluster_n > 1 else left.whole,
        b.tiles(*b_box) if tiling.cluster_m > 1 else right.whole,
    )
    maps += left.last, right.last, left.edge, right.edge
    return list(map(_from_any_line, maps)) if work.capacity > 1 else maps, [*left.extent, *right.extent]


def _own_matrix(joined: Matrix, group: Group) -> Matrix:
    start = joined.start._replace(offset_bytes=joined.rows * group.first_k)
    return joined._replace(start=start, k=group.k, pitch=group.k)


def _from_any_line(tiles: Field) -> Field:
    """The third coordinate picks the line of K that the second counts from. Lines before it read as zero."""
    if not isinstance(tiles, Tiles) or tiles.shape[1] == 0:
        return UnusedTiles()
    return tiles._replace(shape=(*tiles.shape[:2], tiles.shape[1]))


def _schedule(tiling: Tiling, work: _Work, extents: Sequence[int], clusters: int) -> list[Field]:
    """The `Schedule` of persistent/schedule.cuh."""
    m, n, block_k = work.a.rows, work.b.rows, work.a.block_k
    (rows, columns), band = tiling.clusters_in(m, n), BAND_TILES // tiling.cluster_m
    is_ragged = m * n < rows * columns * tiling.cluster * tiling.area
    groups = ((matrix, first_k, ceil_div(k, block_k), -k % block_k) for matrix, first_k, k in work.groups)
    return [
        *map(divisor, (rows * columns, band * columns, rows % band or band, clusters)),
        *(*work.a.lines(), *work.b.lines()),
        *(
            rows,
            columns,
            tiling.splits * len(work.groups) * rows * columns,
            tiling.cluster_n - 1,
            tiling.cluster_m - 1,
        ),
        *(
            tiling.streams and m > n,
            tiling.streams and m <= n,
            is_ragged,
            work.split_blocks,
            *extents,
            *itertools.chain(*groups),
        ),
        *[0] * (4 * (work.capacity - len(work.groups))),
    ]
