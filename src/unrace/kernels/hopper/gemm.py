"""Plans and launches the persistent GEMM kernels, whose shared parts are the gemm_*.cuh files."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from unrace.card.driver import Shape
from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.launching import BARRIER_BYTES, MAX_SHARED_BYTES, launch
from unrace.kernels.hopper.parameters import Field, Int64, Parameter, Tiles, aligned, divisor, empty_aligned

BLOCK_M = 128
ROW_BYTES = 128  # of K in a stage, and of a slab of results
THREADS = 384
MAX_GROUPS = 16  # in one launch
BAND_TILES = 16
OUTBOX_BYTES = 2 * BLOCK_M * ROW_BYTES

Layout = Literal["K_MAJOR", "MN_MAJOR", "SHUFFLED"]


@dataclass(frozen=True)
class Tiling:
    """The CTAs of a cluster lie one above another, and share a tile of B by multicast."""

    block_n: int
    cluster_m: int

    @property
    def own_b_rows(self) -> int:
        """The share of B's tile that one CTA loads."""
        return self.block_n // self.cluster_m

    @property
    def band_rows(self) -> int:
        return BAND_TILES // self.cluster_m

    def clusters_in(self, m: int, n: int) -> tuple[int, int]:
        """Rows and columns."""
        return ceil_div(m, BLOCK_M * self.cluster_m), ceil_div(n, self.block_n)


WIDE, NARROW = Tiling(256, 2), Tiling(128, 1)
TILINGS = {
    "half_gemm": (WIDE, NARROW),
    "blockscale_gemm": (WIDE, NARROW),
    # Arithmetic limits its wide tile, which is slower if it must also keep step with a peer.
    "k_grouped_fp8_gemm": (Tiling(256, 1), Tiling(128, 2)),
}


def choose_tiling(kernel: str, groups: int, m: int, n: int, sm_count: int) -> Tiling:
    """The tiling whose busiest SM finishes first. All add the same numbers in the same order."""

    def cost(tiling: Tiling) -> int:
        rows, columns = tiling.clusters_in(m, n)
        waves = ceil_div(groups * rows * columns, sm_count // tiling.cluster_m)
        return waves * (tiling.block_n + 32)  # A narrow tile loads more for each product.

    return min((tiling for tiling in TILINGS[kernel] if tiling.cluster_m <= sm_count), key=cost)


class Operand(NamedTuple):
    """One matrix for each group, indexed [row, k] whatever its order in memory.

    FP8 has `scales`, indexed [row or block of rows, K block], with the groups' K blocks back to back.
    """

    matrices: Sequence[torch.Tensor]
    layout: Layout
    scales: torch.Tensor | None = None

    def slab_rows(self, most: int) -> int:
        """The rows that one copy brings."""
        return min(most, 64 if self.layout == "MN_MAJOR" else 128)

    def k_block_starts(self) -> list[int]:
        blocks = (ceil_div(matrix.shape[1] * matrix.element_size(), ROW_BYTES) for matrix in self.matrices)
        return list(itertools.accumulate(blocks, initial=0))

    def groups(self, first: int, count: int) -> "Operand":
        scales = None if self.scales is None else self.scales[:, self.k_block_starts()[first] :]
        return Operand(self.matrices[first : first + count], self.layout, scales)

    def tiles(self, group: int, most_rows: int) -> Tiles | None:
        if group >= len(self.matrices) or self.matrices[group].numel() == 0:
            return None
        matrix = self.matrices[group]
        rows, k = matrix.shape
        if self.layout == "SHUFFLED":  # in tiles of 16 rows by 16 bytes
            box = (256, self.slab_rows(most_rows) // 16, ROW_BYTES // 16)
            return Tiles(matrix, (256, rows // 16, k // 16), (16 * k, 256), box, swizzle_bytes=0)
        if self.layout == "K_MAJOR":
            return _slabs(aligned(matrix), self.slab_rows(most_rows))
        return _slabs(aligned(matrix.T), ROW_BYTES // matrix.element_size())


def multiply(a: Operand, b: Operand, dtype: torch.dtype, sm_count: int) -> torch.Tensor:
    """a b^T for a single group, in a 16-bit type."""
    d = empty_aligned(len(a.matrices[0]), len(b.matrices[0]), dtype, a.matrices[0].device)
    _launch("half_gemm" if a.scales is None else "blockscale_gemm", a, b, d, [_slabs(d, BLOCK_M)], sm_count)
    return d.contiguous()


def accumulate(a: Operand, b: Operand, c: torch.Tensor | None, d: torch.Tensor, sm_count: int) -> None:
    """d[g] = c[g] + a[g] b[g]^T, in FP32. TMA must be able to reach c and d as they are."""
    kernel = "half_gemm" if a.scales is None else "k_grouped_fp8_gemm"
    for first in range(0, len(d), MAX_GROUPS):
        addend, result = (each[first : first + MAX_GROUPS] for each in (d if c is None else c, d))
        output = _slabs(addend, BLOCK_M), _slabs(result, BLOCK_M), int(c is not None)
        _launch(kernel, a.groups(first, MAX_GROUPS), b.groups(first, MAX_GROUPS), result, output, sm_count)


def _launch(
    kernel: str, a: Operand, b: Operand, d: torch.Tensor, output: Sequence[Field], sm_count: int
) -> None:
    groups, (m, n) = len(a.matrices), d.shape[-2:]
    tiling = choose_tiling(kernel, groups, m, n, sm_count)
    capacity, outbox_bytes = (MAX_GROUPS, 0) if d.ndim == 3 else (1, OUTBOX_BYTES)
    scale_bytes = _scale_bytes(kernel, tiling)
    stage_bytes = (BLOCK_M + tiling.block_n) * ROW_BYTES + scale_bytes + 3 * BARRIER_BYTES
    stages = (MAX_SHARED_BYTES - outbox_bytes - BARRIER_BYTES) // stage_bytes
    variant = Variant.of(
        kernel,
        BLOCK_N=tiling.block_n,
        CLUSTER_M=tiling.cluster_m,
        BAND_ROWS=tiling.band_rows,
        MAX_GROUPS=capacity,
        STAGES=stages,
        A_LAYOUT=a.layout,
        B_LAYOUT=b.layout,
        B_SLAB_ROWS=b.slab_rows(tiling.own_b_rows),
        OUTBOX_BYTES=outbox_bytes,
        SCALE_BYTES=scale_bytes,
        IS_FP16=d.dtype == torch.float16,
    )
    maps = [(a.tiles(group, BLOCK_M), b.tiles(group, tiling.own_b_rows)) for group in range(capacity)]
    parameters: dict[str, Parameter] = {
        "operands": [
            tiles or output[0] for pair in maps for tiles in pair
        ],  # A map that is never used can be any.
        "output": output,
        "schedule": _schedule(tiling, m, n, a.k_block_starts(), capacity),
    }
    for name, scales in (("a_scales", a.scales), ("b_scales", b.scales)):
        if scales is not None:
            parameters[name] = [scales, *map(Int64, scales.stride()), len(scales)]
    clusters = min(groups * math.prod(tiling.clusters_in(m, n)), sm_count // tiling.cluster_m)
    shared_bytes = stages * stage_bytes + outbox_bytes + BARRIER_BYTES
    shape = Shape(
        (clusters * tiling.cluster_m, 1, 1), (THREADS, 1, 1), shared_bytes, (tiling.cluster_m, 1, 1)
    )
    launch(variant, shape, [d], **parameters)


def _scale_bytes(kernel: str, tiling: Tiling) -> int:
    """In each stage: a scale for each row of A, and then B's, padded to 16 bytes."""
    if kernel == "half_gemm":
        return 0
    return 4 * (BLOCK_M + (4 if kernel == "blockscale_gemm" else tiling.block_n))


def _schedule(tiling: Tiling, m: int, n: int, k_block_starts: list[int], capacity: int) -> list[Field]:
    """The `Schedule` of gemm_schedule.cuh."""
    (rows, columns), band, groups = tiling.clusters_in(m, n), tiling.band_rows, len(k_block_starts) - 1
    divisors = map(divisor, (rows * columns, band * columns, rows % band or band))
    return [*divisors, rows, columns, groups * rows * columns, *k_block_starts, *[0] * (capacity - groups)]


def _slabs(tensor: torch.Tensor, box_rows: int) -> Tiles:
    """A matrix, or a stack of them, in boxes that are 128 bytes wide."""
    rows, columns = tensor.shape[-2:]
    shape = (columns, rows, len(tensor) if tensor.ndim == 3 else 1)
    return Tiles(
        tensor,
        shape,
        (tensor.stride(-2), tensor.stride(0)),
        (ROW_BYTES // tensor.element_size(), box_rows, 1),
    )
