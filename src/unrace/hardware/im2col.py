"""The pixels that an im2col copy visits (PTX ISA 5.5.4), as measured on an H200.

It walks along W from the instruction's coordinates. At the bounding box's edge it starts again from the lower
corner, one step further along H, then D, and then in the next image.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unrace.hardware.tensor_maps import MAX_RANK


class Walk(NamedTuple):
    """All run W first. `upper` counts from the tensor's far edge, and `steps` ends with the batch's."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]

    def starts_inside(self, sizes: Sequence[int], first: NDArray[np.int64]) -> bool:
        pixel, ends = first[:, : len(self.lower)], np.add(sizes[:-1], self.upper)
        return bool(((pixel >= self.lower) & (pixel < ends)).all())

    def pixels(self, sizes: Sequence[int], first: NDArray[np.int64], count: int) -> NDArray[np.int64]:
        """Coordinates by copy, pixel and axis. `first` has those of each copy's first pixel."""
        moves, axes = np.arange(count)[None, :], []
        for axis, (lower, upper, step) in enumerate(zip(*self, strict=False)):
            start, end = first[:, axis, None], sizes[axis] + upper
            beyond, lap = moves + (start - end) // step, max(1, -((lower - end) // step))
            axes.append(np.where(beyond < 0, start + moves * step, lower + beyond % lap * step))
            moves = np.where(beyond < 0, 0, 1 + beyond // lap)
        return np.stack([*axes, first[:, -1:] + moves * self.steps[-1]], axis=2)


def walk_of(field: Callable[[str, int], int]) -> Walk | None:
    """`field` reads a field of a tensor map, for a dimension. None if the map is a tiled one."""
    if not field("is_im2col", 0):
        return None
    rank = min(field("rank", 0) + 1, MAX_RANK)
    lower, upper = (
        tuple((field(name, axis) ^ 0x8000) - 0x8000 for axis in range(rank - 2))
        for name in ("lower_corner", "upper_corner")
    )
    return Walk(lower, upper, tuple(max(1, field("element_stride", axis)) for axis in range(1, rank)))


def places(
    pixels: NDArray[np.int64], sizes: Sequence[int], strides: Sequence[int]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each pixel's offset in bytes, and whether it is inside the tensor."""
    return pixels @ np.array(strides, np.int64), np.asarray(((pixels >= 0) & (pixels < sizes)).all(axis=-1))
