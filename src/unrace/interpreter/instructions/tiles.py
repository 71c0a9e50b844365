"""Remembers which global tile fills each buffer, to find a multicast that hands a CTA the wrong one.

No ordering rule sees that fault. Its sign is two CTAs that multiply the very same pair of tiles.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from unrace.interpreter.instructions.phases import Delivery
from unrace.interpreter.instructions.shared_memory import SharedMemory
from unrace.interpreter.lanes import Lanes
from unrace.interpreter.lowering import Lowering
from unrace.interpreter.machine import Machine
from unrace.interpreter.values import Action, Array, Unknown, Value, Varying
from unrace.ordering.events import Access, Event, Space
from unrace.ptx.syntax import Instruction

_MIX = 0x9E3779B97F4A7C15


class Fill(NamedTuple):
    end: int
    tile: tuple[Value, ...]
    multicast: Instruction | None


class Duplicate(NamedTuple):
    multicast: Instruction
    product: Instruction
    ctas: tuple[int, int]


class Tiles:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.shared = machine, machine.unit(SharedMemory)
        self.is_wanted = not machine.sees_global and machine.kernel.program.has("tensor", "multicast")
        self._products: list[tuple[Array, Array, Instruction, Instruction]] = []

    def reset(self) -> None:
        self._fills: dict[int, dict[int, Fill]] = defaultdict(dict)
        self._seen: dict[tuple[int, tuple[Value, ...]], tuple[Instruction, Instruction]] = {}

    def fill(self, delivery: Delivery, thread: Lanes, tile: tuple[Value, ...], multicasts: bool) -> None:
        tile = tuple(self.shared.of_thread(value, thread.first) for value in tile)
        for access in delivery.accesses:
            if isinstance(access, Access) and access.kind.writes:
                multicast = access.origin if multicasts and len(delivery.contributions) > 1 else None
                self._fills[access.owner][access.base] = Fill(
                    access.base + access.pattern.span, tile, multicast
                )

    def multiply(self, *events: Event) -> None:
        """`events` are one MMA's accesses."""
        operands = [e for e in events if isinstance(e, Access) and e.kind.space == Space.SHARED]
        key: list[Value] = []
        multicast = None
        for operand in operands:
            low, high = operand.base, operand.base + operand.pattern.span
            fills = [
                (start, fill)
                for start, fill in self._fills[operand.owner].items()
                if start < high and fill.end > low
            ]
            if not fills:
                return
            for start, fill in sorted(fills, key=lambda pair: pair[0]):
                key += [abs(low - start), *fill.tile]
                multicast = multicast or fill.multicast
        if multicast and len(operands) > 1 and not any(isinstance(value, Unknown) for value in key):
            self._seen[operands[0].cta, tuple(key)] = multicast, operands[0].origin

    def end_run(self) -> None:
        """Spreads the run's products over the clusters of its class."""
        kernel, group = self.machine.kernel, self.machine.group
        numbers = {
            cta.index: np.asarray(kernel.cta_number(group.clusters[group.alive], cta.rank), np.uint64)  # type: ignore[arg-type]
            for cta in self.machine.ctas
        }
        for (cta, key), instructions in self._seen.items():
            digest = np.zeros(len(numbers[cta]), np.uint64)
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
        order = np.lexsort((ctas, digests))
        digests, ctas = digests[order], ctas[order]
        twins = np.flatnonzero((digests[1:] == digests[:-1]) & (ctas[1:] != ctas[:-1]))
        if not len(twins):
            return None
        first = twins[ctas[twins].argmin()]
        which = np.searchsorted(
            np.cumsum([len(product[0]) for product in self._products]), order[first + 1], "right"
        )
        return Duplicate(*self._products[which][2:], (int(ctas[first]), int(ctas[first + 1])))


def lower_product(lowering: Lowering, events: int) -> None:
    """Notes the tiles of the first MMA in a block; the rest step through the same ones."""
    tiles = lowering.machine.unit(Tiles)
    if tiles.is_wanted and lowering.first_time(("product", lowering.flow.block_of[lowering.position])):
        lowering.compute(Action(tiles.multiply), events)
