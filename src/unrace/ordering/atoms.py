"""Atoms: the largest sets of threads, within a warp, that take part in the same synchronisation.

All threads of an atom know the same about other threads, so one record serves them all.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from unrace.model.threads import WARP, WARP_MASK, Indices, lowest, members, warps_of
from unrace.ordering.events import Access, Event

Team = tuple[int, ...]


class Atoms:
    def __init__(self, events: Iterable[Event]) -> None:
        present: dict[int, int] = defaultdict(int)
        dividers: dict[int, set[int]] = defaultdict(set)
        for event in events:
            present[event.cta] |= event.mask
            if not isinstance(event, Access):
                dividers[event.cta].add(event.mask)
        self.masks: list[int] = []
        self.ctas: list[int] = []
        self.in_cta: dict[int, range] = {}
        for cta, mask in sorted(present.items()):
            parts = [part for warp in warps_of(mask) for part in _divide(warp, dividers[cta])]
            self.in_cta[cta] = range(len(self.masks), len(self.masks) + len(parts))
            self.masks += parts
            self.ctas += [cta] * len(parts)
        self._teams: dict[tuple[int, int], Team] = {}
        self._by_thread: dict[int, Indices] = {}

    def __len__(self) -> int:
        return len(self.masks)

    def team(self, cta: int, mask: int) -> Team:
        """The atoms with a thread in `mask`."""
        team = self._teams.get((cta, mask))
        if team is None:
            team = self._teams[cta, mask] = tuple(a for a in self.in_cta[cta] if self.masks[a] & mask)
        return team

    def grouped(self, team: Team, width: int) -> list[Team]:
        """The team cut into warps or warpgroups."""
        units: dict[int, list[int]] = defaultdict(list)
        for atom in team:
            units[lowest(self.masks[atom]) // width].append(atom)
        return [tuple(unit) for unit in units.values()]

    def by_thread(self, cta: int) -> Indices:
        if cta not in self._by_thread:
            table = np.zeros(self.masks[self.in_cta[cta][-1]].bit_length() + WARP, np.int64)
            for atom in self.in_cta[cta]:
                table[members(self.masks[atom])] = atom
            self._by_thread[cta] = table
        return self._by_thread[cta]


def _divide(warp: int, dividers: set[int]) -> list[int]:
    parts = [WARP_MASK]
    for lanes in {divider >> warp * WARP & WARP_MASK for divider in dividers} - {0, WARP_MASK}:
        parts = [piece for part in parts for piece in (part & lanes, part & ~lanes) if piece]
    return sorted(part << warp * WARP for part in parts)
