"""Remembers which global tile fills each buffer, to find a multicast that hands a CTA the wrong one.

No ordering rule sees that fault. Its sign is two CTAs that multiply the very same pair of tiles.

It can miss: a wrong tile that no other CTA multiplies with the same partner.
"""

from operator import ne
from typing import NamedTuple

import numpy as np

from unrace.checker.rules.barriers.phases import Delivery
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Action, Array, Memo, Unknown, Value, Varying
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.ordering.events import Access, Event, Space

_MIX = 0x9E3779B97F4A7C15


# The write, its thread, the tensor and coordinates that it copied, and whether it was a multicast.
Fill = tuple[Access, Lanes, tuple[Value, ...], bool]


class Duplicate(NamedTuple):
    multicast: Op
    product: Op
    ctas: tuple[int, int]


class Tiles:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.shared = machine, machine.unit(SharedMemory)
        copies = machine.kernel.program.find(ops.BulkCopy)
        self.is_wanted = not machine.focus.skips_shared and any(
            op.mode and op.multicast is not None for _, op in copies
        )
        self._products: list[tuple[Array, Array, Op | None, Op]] = []

    def reset(self) -> None:
        self._fills: dict[tuple[int, int], Fill] = {}
        self._seen: dict[tuple[int, tuple[Value, ...]], tuple[Op | None, Op]] = {}
        self._sources = Memo(self._find_sources)
        self._last: dict[tuple[int, int], tuple[list[Value], list[bool]]] = {}

    def fill(self, delivery: Delivery, thread: Lanes, tile: tuple[Value, ...]) -> None:
        for made in delivery.contributions:
            write = made.carried[-1] if made.carried else None
            if write and write.kind.writes:
                self._fills[write.owner, write.base] = write, thread, tile, len(delivery.contributions) > 1

    def multiply(self, *events: Event) -> None:
        """`events` are one MMA's accesses. A step along K changes the same coordinates as the step before,
        so only the first products of each output tile are kept."""
        # A run with work stealing only repeats tiles that have been seen.
        sources = not self.machine.resident_clusters and self._sources[events, len(self._fills)]
        if not sources:
            return
        fills = [self._fills[place] for place, _ in sources]
        values = [value for fill in fills for value in fill[2]]
        who = events[0].cta, events[0].mask
        before, moved_before = self._last.get(who, ([], []))
        moved = list(map(ne, values, before))
        self._last[who] = values, moved
        if moved != moved_before or not moved:
            multicast = next((fill[0].origin for fill in fills if fill[3]), None)
            key = [self.shared.of_thread(value, fill[1].first) for fill in fills for value in fill[2]]
            if not any(isinstance(value, Unknown) for value in key):
                self._seen[who[0], (*key, *(offset for _, offset in sources))] = multicast, events[0].origin

    def _find_sources(self, events: tuple[Event, ...], _: int) -> list[tuple[tuple[int, int], int]]:
        """The fills that the operands lie in, and how far into each. Empty unless both operands have some."""
        found = []
        for operand in (e for e in events if isinstance(e, Access) and e.kind.space == Space.SHARED):
            low, high = operand.base, operand.base + operand.pattern.span
            writes = (fill[0] for (owner, _), fill in self._fills.items() if owner == operand.owner)
            starts = sorted(w.base for w in writes if w.base < high and w.base + w.pattern.span > low)
            found.append([((operand.owner, start), abs(low - start)) for start in starts])
        return [source for sources in found for source in sources] if len(found) > 1 and all(found) else []

    def end_run(self) -> None:
        """Spreads the run's products over the clusters of its class."""
        kernel, group = self.machine.kernel, self.machine.group
        numbers = {
            cta.index: np.asarray(kernel.cta_number(group.clusters[group.alive], cta.rank), np.uint64)
            for cta in self.machine.ctas
        }
        for (cta, key), instructions in self._seen.items():
            digest: Array = np.zeros(len(numbers[cta]), np.uint64)
            for value in key:
                assert not isinstance(value, Unknown)
                digest = (digest ^ digest >> 29) * _MIX + (
                    value.array[group.alive, 0] if isinstance(value, Varying) else value
                )
            self._products.append((digest, numbers[cta], *instructions))

    def duplicate(self) -> Duplicate | None:
        if not self._products:
            return None
        digests, ctas = (np.concatenate([product[column] for product in self._products]) for column in (0, 1))
        which = np.repeat(np.arange(len(self._products)), [len(product[0]) for product in self._products])
        order = np.lexsort((ctas, digests))
        digests, ctas, which = digests[order], ctas[order], which[order]
        shared = np.array([product[2] is not None for product in self._products])[which]
        twins = np.flatnonzero(
            (digests[1:] == digests[:-1]) & (ctas[1:] != ctas[:-1]) & (shared[1:] | shared[:-1])
        )
        if not len(twins):
            return None
        first = twins[ctas[twins].argmin()]
        *_, multicast, product = self._products[which[first if shared[first] else first + 1]]
        assert multicast
        return Duplicate(multicast, product, (int(ctas[first]), int(ctas[first + 1])))


def note_product(lowering: Lowering, events: int) -> None:
    """Notes the tiles of the first MMA in a block; the rest step through the same ones."""
    tiles = lowering.machine.unit(Tiles)
    if tiles.is_wanted and lowering.first_time(("product", lowering.flow.block_of[lowering.position])):
        lowering.compute(Action(tiles.multiply), events)
