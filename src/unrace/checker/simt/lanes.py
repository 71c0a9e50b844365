"""The threads that run an instruction together."""

from functools import cached_property

import numpy as np

from unrace.checker.values import Known, Pool
from unrace.model.threads import WARP, WARPGROUP, Indices, lowest, members, rounded_out


class Lanes:
    """Some threads of one CTA; equal sets are one object. If `maybe`, unknown data decides if they run."""

    def __init__(self, table: "LaneTable", cta: int, mask: int, maybe: bool) -> None:
        self.table, self.cta, self.mask, self.maybe = table, cta, mask, maybe
        self.count = mask.bit_count()
        self.first = lowest(mask)
        self.is_everyone = mask == table.everyone
        self.fills = {width: rounded_out(mask, width) & table.everyone == mask for width in (WARP, WARPGROUP)}
        self.in_one_warp = mask >> self.first // WARP * WARP < 1 << WARP

    @cached_property
    def threads(self) -> Indices:
        return members(self.mask)

    @cached_property
    def predicate(self) -> Known:
        """True in these threads."""
        flags = np.zeros((1, self.table.everyone.bit_length()), np.uint64)
        flags[0, self.threads] = 1
        return self.table.pool.of(flags)

    def only(self, mask: int) -> "Lanes":
        return self.table.get(self.cta, mask, self.maybe)

    def doubted(self) -> "Lanes":
        return self.table.get(self.cta, self.mask, True)

    def units(self, width: int) -> list["Lanes"]:
        """Cut into warps, warpgroups or single threads."""
        unit = (1 << width) - 1
        starts = range(self.first // width * width, self.mask.bit_length(), width)
        return [self.only(mask) for start in starts if (mask := self.mask & unit << start)]


class LaneTable:
    def __init__(self, threads: int, pool: Pool) -> None:
        self.everyone = (1 << threads) - 1
        self.pool = pool
        self._known: dict[tuple[int, int, bool], Lanes] = {}

    def get(self, cta: int, mask: int, maybe: bool = False) -> Lanes:
        lanes = self._known.get((cta, mask, maybe))
        if lanes is None:
            lanes = self._known[cta, mask, maybe] = Lanes(self, cta, mask, maybe)
        return lanes
