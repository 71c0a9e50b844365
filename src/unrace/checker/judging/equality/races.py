"""Two stores that race, and which of their threads meet."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from unrace.checker.outcomes import Run
from unrace.ir import ops
from unrace.model.threads import WARP, Indices, members, rounded_out
from unrace.ordering.events import Access, Done
from unrace.ordering.faults import Fault

_APART = 1 << 20  # a distance at which nothing can be compared


class Pairs(NamedTuple):
    """Threads whose pieces overlap, the second's starting `distance` bytes after the first's."""

    ours: Indices
    theirs: Indices
    distance: int


@dataclass
class Race:
    fault: Fault
    first: Access
    second: Access
    run: Run

    @property
    def stores(self) -> tuple[ops.Op, ops.Op]:
        return self.first.origin, self.second.origin

    @cached_property
    def coincide(self) -> bool:
        """Whether tiles meet only piece for piece: the nth of one thread's on the nth of another's."""
        first, second = self.first.pattern, self.second.pattern
        distance = self.second.base - self.first.base
        ours, theirs = first.overlapping_pieces(second, distance)
        is_level = (
            first.size == second.size and (first.starts[ours] == second.starts[theirs] + distance).all()
        )
        return bool(is_level and (_ordinals(self.first)[ours] == _ordinals(self.second)[theirs]).all())

    def pairs(self, size: int) -> list[Pairs]:
        """`size` is that of the first's data. In a warp's tile, equal lanes meet if the pieces coincide."""
        found = self._overlaps(size)
        tiles = [op for op in self.stores if isinstance(op, ops.TensorTransfer | ops.FragmentTransfer)]
        if not tiles:
            return found
        is_alike = len(tiles) == 2 and _layout(tiles[0]) == _layout(tiles[1]) and self.coincide
        warps = (np.unique(np.stack([each.ours, each.theirs]) // WARP * WARP, axis=1) for each in found)
        lanes = ((each[:, :, None] + np.arange(WARP)).reshape(2, -1) for each in warps)
        return [Pairs(ours, theirs, 0 if is_alike else _APART) for ours, theirs in lanes]

    def _overlaps(self, size: int) -> list[Pairs]:
        first, second = self.first, self.second
        ours, theirs = first.pattern.overlapping_pieces(second.pattern, second.base - first.base)
        distances = second.pattern.starts[theirs] + second.base - first.pattern.starts[ours] - first.base
        ours, theirs = first.pattern.threads[ours], second.pattern.threads[theirs]
        races_with_itself = first.kind.done != Done.AT_ONCE and first is not second
        keep = (ours != theirs) | (first.cta != second.cta) | races_with_itself
        for threads, access, mask in (
            (ours, first, self.fault.first_mask),
            (theirs, second, self.fault.second_mask),
        ):
            if access.mask & ~mask:
                keep &= np.isin(threads, members(rounded_out(mask, WARP) if access.kind.collective else mask))
        # A piece that is wider than the data holds all the places that an unknown address may name.
        distances = distances * (first.pattern.size == size or first.kind.collective)
        return [
            Pairs(ours[some], theirs[some], distance)
            for distance in set(distances[keep].tolist())
            for some in [keep & (distances == distance)]
        ]


def _layout(op: ops.TensorTransfer | ops.FragmentTransfer) -> object:
    return op.shape, len(op.registers), op.packed if isinstance(op, ops.TensorTransfer) else op.row_major


def _ordinals(access: Access) -> Indices:
    """Each piece's place among those of its thread, or of its warp if that acts as one."""
    threads = access.pattern.threads // (WARP if access.kind.collective else 1)
    _, firsts, which = np.unique(threads, return_index=True, return_inverse=True)
    return np.arange(len(threads)) - firsts[which]
