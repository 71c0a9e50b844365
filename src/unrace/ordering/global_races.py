"""Races in global memory. Few accesses share a byte with another thread's, so those are found first, by
sorting, and only they are checked for order."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unrace.footprints.patterns import Pattern
from unrace.model.threads import WARP, Indices
from unrace.ordering.events import Access, Done, Event, NeedsGridWait, Observe, Signal, Space, Strength
from unrace.ordering.faults import Fault, Rule, TooLarge
from unrace.ordering.layout import may_overlap
from unrace.ordering.replay import find_faults
from unrace.ordering.trace import Chunk, Position, Trace, distinct_events

MAX_PIECES = 60_000_000
_RULES = (Rule.RACE, Rule.FENCE, Rule.RELEASED_EARLY, Rule.BEFORE_GRID_WAIT)
_NO_BYTES = Pattern(np.zeros(1, np.int64), np.zeros(1, np.int64), 0)


class _Pieces(NamedTuple):
    """`access` indexes the list of accesses."""

    access: Indices
    thread: Indices
    start: Indices
    size: Indices

    def take(self, chosen: NDArray[np.bool_] | Indices) -> "_Pieces":
        return _Pieces(*(column[chosen] for column in self))


def find_global_faults(trace: Trace, cluster_of: Mapping[int, int]) -> list[Fault]:
    """The faults name the trace's own events."""
    events = distinct_events([trace])
    accesses = [event for event in events if isinstance(event, Access) and event.kind.space == Space.GLOBAL]
    flags = [
        e
        for e in events
        if isinstance(e, Signal | Observe) and e.channel.family == "flag" and e.channel.owner < 0
    ]
    linked = any(isinstance(event, Observe) for event in flags)
    contested = _Contested(accesses, cluster_of)
    faults = [] if linked else list(contested.between_clusters(trace))
    kept = contested.narrowed(within_clusters=not linked)
    if flags:
        kept = {
            a: replace(a, pattern=_NO_BYTES, base=0) for a in accesses if a.kind.done == Done.BULK_WRITE
        } | kept
    wanted = {cluster_of[access.cta] for access in kept}
    wanted |= {
        cluster_of[event.cta] for event in events if isinstance(event, NeedsGridWait) and event.cta < 16
    }
    originals: dict[Event, Event] = {narrow: access for access, narrow in kept.items()}
    parts = {
        cta: 0 if linked else cluster
        for cta, cluster in cluster_of.items()
        if wanted and (linked or cluster in wanted)
    }
    for part in _parts(trace, kept, parts):
        for fault in find_faults([part], shortcuts=False):
            if fault.rule in _RULES:
                first = fault.first and originals.get(fault.first, fault.first)
                faults.append(replace(fault, first=first, second=originals.get(fault.second, fault.second)))
    return faults


class _Contested:
    """The pieces that share a byte with another agent's, cut into cells of one size."""

    def __init__(self, accesses: list[Access], cluster_of: Mapping[int, int]) -> None:
        self.accesses = accesses
        self.writes = np.array([access.kind.writes for access in accesses], bool)
        self.strength = np.array([access.kind.strength for access in accesses], np.int64)
        self.cluster = np.array([cluster_of[access.cta] for access in accesses], np.int64)
        self.cta = np.array([access.cta for access in accesses], np.int64)
        self.is_async = np.array([access.kind.done != Done.AT_ONCE for access in accesses], bool)
        self.cells = _Pieces(*[np.zeros(0, np.int64)] * 4)
        if not self.writes.any():
            return
        pieces = _all_pieces(accesses)
        pieces = pieces.take(np.argsort(pieces.start, kind="stable"))
        ends = np.maximum.accumulate(pieces.start + pieces.size)
        pieces = pieces.take(self._shared(pieces, np.r_[True, pieces.start[1:] >= ends[:-1]]))
        if len(pieces.start):
            self.cells = _cut(pieces)

    def between_clusters(self, trace: Trace) -> Iterator[Fault]:
        """With no flag to order them, any two clusters that conflict race. One example for each pair of
        instructions is enough."""
        if not len(self.cells.start):
            return
        rank = np.where(self.writes, self.strength, len(Strength) + 1)[self.cells.access]
        origins: dict[object, int] = {}
        origin = np.array([origins.setdefault(access.origin, len(origins)) for access in self.accesses])
        allowed = np.array(
            [[may_overlap(a, b) for a in (Strength.WEAK, *Strength)] for b in (Strength.WEAK, *Strength)]
        )
        seen = set()
        for direction in (1, -1):
            cells = self.cells.take(
                np.lexsort((direction * self.cluster[self.cells.access], rank, self.cells.start))
            )
            begins = np.r_[True, cells.start[1:] != cells.start[:-1]]
            leader = np.flatnonzero(begins)[np.cumsum(begins) - 1]
            writer, other = cells.access[leader], cells.access
            clash = self.writes[writer] & (self.cluster[writer] != self.cluster[other])
            clash = np.flatnonzero(clash & ~allowed[self.strength[writer], self.strength[other]])
            for at in clash[
                np.unique(origin[writer[clash]] * len(origins) + origin[other[clash]], return_index=True)[1]
            ]:
                first, second = (self.accesses[index] for index in sorted((writer[at], other[at])))
                if (first.origin, second.origin) not in seen:
                    seen.add((first.origin, second.origin))
                    yield Fault(Rule.RACE, first, second, trace, Position(0, 0), first.mask, second.mask)

    def narrowed(self, *, within_clusters: bool) -> dict[Access, Access]:
        """Each contested access, as one that touches only its contested cells, renumbered densely."""
        cells = self.cells
        if not len(cells.start):
            return {}
        scope = self.cluster[cells.access] * within_clusters
        order = np.lexsort((cells.start, scope))
        cells, scope = cells.take(order), scope[order]
        begins = np.r_[True, (cells.start[1:] != cells.start[:-1]) | (scope[1:] != scope[:-1])]
        keep = self._shared(cells, begins)
        cells = cells._replace(start=np.cumsum(begins & keep)).take(keep)
        cells = cells.take(np.argsort(cells.access, kind="stable"))
        indices, firsts = np.unique(cells.access, return_index=True)
        narrowed = {}
        for index, threads, starts in zip(
            indices, np.split(cells.thread, firsts[1:]), np.split(cells.start, firsts[1:]), strict=False
        ):
            base = int(starts.min())
            narrowed[self.accesses[index]] = replace(
                self.accesses[index], pattern=Pattern(threads, starts - base, 1), base=base
            )
        return narrowed

    def _shared(self, pieces: _Pieces, begins: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Marks the runs of pieces that have a writer and two agents, and are not all atomics."""
        access, firsts = pieces.access, np.flatnonzero(begins)
        agent = np.where(self.is_async[access], -1 - access, self.cta[access] * WARP * WARP + pieces.thread)
        several = np.minimum.reduceat(agent, firsts) != np.maximum.reduceat(agent, firsts)
        exposed = np.logical_or.reduceat(self.strength[access] != Strength.STRONG, firsts)
        return (several & exposed & np.logical_or.reduceat(self.writes[access], firsts))[
            np.cumsum(begins) - 1
        ]


def _all_pieces(accesses: list[Access]) -> _Pieces:
    counts = [len(access.pattern.starts) for access in accesses]
    if sum(counts) > MAX_PIECES:
        raise TooLarge
    return _Pieces(
        np.repeat(np.arange(len(accesses)), counts),
        np.concatenate([access.pattern.threads for access in accesses]),
        np.concatenate([access.pattern.starts for access in accesses])
        + np.repeat([a.base for a in accesses], counts),
        np.repeat([access.pattern.size for access in accesses], counts),
    )


def _cut(pieces: _Pieces) -> _Pieces:
    """Cuts at every piece's ends. A cell's `start` is then just its number."""
    ends = pieces.start + pieces.size
    edges = np.unique(np.concatenate([pieces.start, ends]))
    first = np.searchsorted(edges, pieces.start)
    counts = np.searchsorted(edges, ends) - first
    if counts.sum() > MAX_PIECES:
        raise TooLarge
    cells = pieces._replace(start=first).take(np.repeat(np.arange(len(counts)), counts))
    return cells._replace(
        start=cells.start + np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    )


def _parts(trace: Trace, kept: Mapping[Access, Access], part_of: Mapping[int, int]) -> list[Trace]:
    """The trace split into independent parts, with just the synchronisation and the kept accesses."""
    stripped: dict[Event, Event | None] = {}
    parts: dict[int, list[Event]] = defaultdict(list)
    for event in (
        (event for chunk in trace.chunks for event in chunk.events if event.cta in part_of) if part_of else ()
    ):
        if event not in stripped:
            stripped[event] = _strip(event, kept)
        if (plain := stripped[event]) is not None:
            parts[part_of[event.cta]].append(plain)
    return [Trace(chunks=[Chunk(tuple(events))]) for events in parts.values()]


def _strip(event: Event, kept: Mapping[Access, Access]) -> Event | None:
    if isinstance(event, Access):
        return kept.get(event)
    if isinstance(event, Signal):
        carried = tuple(kept[access] for access in event.carried if access in kept)
        return replace(event, use=None, carried=carried, follows_round=False, holds_open=False, twin=None)
    return replace(event, use=None, follows_round=False) if isinstance(event, Observe) else event
