"""Where the global accesses of a class of clusters fall: a pattern of threads, and its bases."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from unrace.footprints.patterns import Pattern
from unrace.footprints.runs import distinct_sorted
from unrace.ir.ops import Op
from unrace.model.threads import Indices
from unrace.ordering.events import Kind


class Spread:
    """Some clusters, and how far each one's access lies from the first's. Equal ones are one object."""

    def __init__(self, clusters: Indices, bases: Indices) -> None:
        self.clusters, self.bases = clusters, bases
        self.low, self.high = int(bases.min()), int(bases.max())
        self.stray_bits = int(np.bitwise_or.reduce(bases))

    @cached_property
    def distinct_bases(self) -> Indices:
        return distinct_sorted(self.bases)


@dataclass(eq=False, slots=True)
class Placement:
    """CTA `rank` of each cluster touches `pattern` at its base plus each of `offsets`, in one allocation."""

    op: Op
    kind: Kind
    rank: int
    pattern: Pattern
    spread: Spread
    offsets: Indices  # sorted and distinct
    alignment: int = 1  # that the hardware needs
    repeats: bool = False  # some offset is used more than once
    maybe: bool = False  # it encloses what is touched, which unknown data decides
    epochs: range | None = None  # of its CTA, in which it starts and finishes

    def is_separated_from(self, other: "Placement") -> bool:
        """Whether, in one CTA, a barrier of all the threads lies between the two."""
        ours, theirs = self.epochs, other.epochs
        if ours is None or theirs is None or self.rank != other.rank:
            return False
        return ours.stop <= theirs.start or theirs.stop <= ours.start

    @property
    def low(self) -> int:
        return self.spread.low + int(self.offsets[0])

    @property
    def high(self) -> int:
        """One past its last byte."""
        return self.spread.high + int(self.offsets[-1]) + self.pattern.span


class Unplaced(NamedTuple):
    """An access that may fall anywhere in its buffers. Giving the `missing` argument would place it."""

    op: Op
    kind: Kind
    reason: str
    missing: str = ""
    stays_inside: bool = False  # it cannot leave its buffer
    is_ticketed: bool = False  # a counter gives each thread bytes of its own

    def with_another(self, other: "Unplaced") -> "Unplaced":
        """What holds for two executions of the access."""
        return self._replace(
            stays_inside=self.stays_inside and other.stays_inside,
            is_ticketed=self.is_ticketed and other.is_ticketed,
        )
