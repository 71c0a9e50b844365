"""Races in global memory among clusters that ran side by side.

Few accesses share a byte with another thread's, so those are found first, by sorting. Only they are checked
for order, and only together with the clusters to which bytes or flags connect them.

Rule: as in shared memory (PTX ISA 8.7.1). A non-coherent load must not follow a write to its bytes at all,
since no synchronisation refreshes its cache (9.7.9.9).
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unrace.footprints.overlap import MAX_PIECES, expanded, in_shared_runs, lowest_connected
from unrace.footprints.patterns import Pattern
from unrace.footprints.runs import TooManyRuns, distinct_sorted
from unrace.model.targets import MAX_THREADS
from unrace.model.threads import Indices
from unrace.ordering.events import Access, Done, Event, FlagRead, FlagWrite, Observe, Signal, Space
from unrace.ordering.faults import Fault, Rule, TooLarge, TooManyFaults
from unrace.ordering.replay import find_faults
from unrace.ordering.trace import Chunk, Position, Trace, distinct_events

_GLOBAL_RULES = (Rule.RACE, Rule.FENCE, Rule.RELEASED_EARLY)
_MOST_FAULTS = 3000
_NO_BYTES = Pattern(np.zeros(1, np.int64), np.zeros(1, np.int64), 0)


class _Pieces(NamedTuple):
    """`access` indexes the list of accesses."""

    access: Indices
    thread: Indices
    start: Indices
    end: Indices

    def take(self, chosen: NDArray[np.bool_] | Indices) -> "_Pieces":
        return _Pieces(*(column[chosen] for column in self))


def find_global_faults(trace: Trace, *, with_shared: bool) -> list[Fault]:
    """The faults name the trace's own events. `with_shared` checks all the rest of the trace as well."""
    events = distinct_events([trace])
    accesses = [event for event in events if isinstance(event, Access) and event.kind.space == Space.GLOBAL]
    cells = _contested_cells(accesses)
    kept = _narrowed(accesses, cells)
    if any(isinstance(event, FlagWrite) for event in events):
        stores = (access for access in accesses if access.kind.done == Done.BULK_WRITE)
        kept = {store: replace(store, pattern=_NO_BYTES, base=0) for store in stores} | kept
    part_of = _connected(trace, events, accesses, cells)
    contested = {part_of[access.cta // trace.cluster_size] for access in kept}
    wanted = {cluster: part for cluster, part in part_of.items() if part in contested}
    if with_shared:
        # Flags between clusters only add order, so clusters that are right apart are right together.
        apart = {cluster: cluster for cluster in part_of.keys() - wanted.keys()}
        suspects = {fault.second.cta // trace.cluster_size for fault in _in_parts(trace, kept, apart, True)}
        contested.update(part_of[cluster] for cluster in suspects)
        wanted = {cluster: part for cluster, part in part_of.items() if part in contested}
    return [*_stale_reads(trace, accesses, cells), *_in_parts(trace, kept, wanted, with_shared)]


def _in_parts(
    trace: Trace, kept: Mapping[Access, Access], part_of: Mapping[int, int], with_shared: bool
) -> Iterator[Fault]:
    originals: dict[Event, Event] = {narrow: access for access, narrow in kept.items()}
    for part, positions in _parts(trace, kept, part_of, with_shared):
        for fault in _first_faults(part):
            if with_shared or fault.rule in _GLOBAL_RULES:
                fault.first = fault.first and originals.get(fault.first, fault.first)
                fault.second, fault.trace = originals.get(fault.second, fault.second), trace
                at_end = Position(len(trace.chunks), 0)
                fault.position = at_end if fault.position.chunk else positions[fault.position.event]
                yield fault


def _first_faults(part: Trace) -> list[Fault]:
    """All of them, unless they say that more were left out."""
    try:
        return find_faults([part], shortcuts=False, most=_MOST_FAULTS)
    except TooManyFaults as stop:
        events = part.chunks[0].events[: None if stop.position.chunk else stop.position.event]
        faults = find_faults([replace(part, chunks=[Chunk(events)], finished=False)], shortcuts=False)
        for fault in faults:
            fault.is_one_of_many = True
        if not faults:
            raise TooLarge from None
        return faults


def _contested_cells(accesses: list[Access]) -> _Pieces:
    """The pieces that share a written byte with another agent's, cut into cells that are numbered from 0."""
    writes = np.array([access.kind.writes for access in accesses], bool)
    if not writes.any():
        return _Pieces(*[np.zeros(0, np.int64)] * 4)
    cta = np.array([access.cta for access in accesses])
    is_own_agent = np.array([access.kind.is_apart for access in accesses])
    is_exposed = np.array([not access.kind.is_atomic_everywhere for access in accesses])

    def shared(pieces: _Pieces) -> _Pieces:
        pieces = pieces.take(np.argsort(pieces.start, kind="stable"))
        # Accesses that run apart from their thread can race even with their own next run.
        own = -1 - np.arange(len(pieces.access))
        agent = np.where(is_own_agent[pieces.access], own, cta[pieces.access] * MAX_THREADS + pieces.thread)
        return pieces.take(
            in_shared_runs(pieces.start, pieces.end, agent) | (agent < 0) & writes[pieces.access]
        )

    pieces = shared(_all_pieces(accesses))
    edges = distinct_sorted(np.concatenate([pieces.start, pieces.end]))
    first = np.searchsorted(edges, pieces.start)
    numbers, source = expanded(first, np.searchsorted(edges, pieces.end) - first)
    cells = shared(_Pieces(pieces.access[source], pieces.thread[source], numbers, numbers + 1))
    matters = np.ones(len(edges), bool)
    for flag in (writes, is_exposed):
        matters &= np.bincount(cells.start[flag[cells.access]], minlength=len(edges)) > 0
    cells = cells.take(matters[cells.start])
    return cells._replace(start=np.cumsum(matters)[cells.start] - 1)


def _all_pieces(accesses: list[Access]) -> _Pieces:
    counts = [len(access.pattern.starts) for access in accesses]
    if sum(counts) > MAX_PIECES:
        raise TooManyRuns
    starts = np.concatenate([access.pattern.starts for access in accesses])
    starts += np.repeat([access.base for access in accesses], counts)
    return _Pieces(
        np.repeat(np.arange(len(accesses)), counts),
        np.concatenate([access.pattern.threads for access in accesses]),
        starts,
        starts + np.repeat([access.pattern.size for access in accesses], counts),
    )


def _narrowed(accesses: list[Access], cells: _Pieces) -> dict[Access, Access]:
    """Each contested access, as one that touches only its contested cells, each taken for a byte."""
    cells = cells.take(np.argsort(cells.access, kind="stable"))
    indices, firsts = np.unique(cells.access, return_index=True)
    narrowed = {}
    pieces = zip(np.split(cells.thread, firsts[1:]), np.split(cells.start, firsts[1:]), strict=True)
    for index, (threads, starts) in zip(indices.tolist(), pieces, strict=False):
        base = int(starts.min())
        narrowed[accesses[index]] = replace(
            accesses[index], pattern=Pattern(threads, starts - base, 1), base=base
        )
    return narrowed


def _stale_reads(trace: Trace, accesses: list[Access], cells: _Pieces) -> Iterator[Fault]:
    readers = np.array([access.kind.non_coherent for access in accesses], bool)[cells.access]
    if not readers.any():
        return
    last = {event: at for at, event in _located(trace)}
    first = {event: at for at, event in reversed(list(_located(trace)))}
    writers = cells.take(np.array([access.kind.writes for access in accesses])[cells.access])
    earliest = np.full(int(cells.start.max()) + 1, len(accesses))  # They are listed as they first ran.
    np.minimum.at(earliest, writers.start, writers.access)
    pairs = np.unique(np.stack([earliest[cells.start[readers]], cells.access[readers]], axis=1), axis=0)
    for write, read in ((accesses[a], accesses[b]) for a, b in pairs.tolist()):
        if first[write] < last[read]:
            yield Fault(Rule.STALE_READ, write, read, trace, last[read], write.mask, read.mask)


def _connected(trace: Trace, events: list[Event], accesses: list[Access], cells: _Pieces) -> dict[int, int]:
    """For each cluster, one of those with which it shares contested bytes or flags, directly or not."""
    size = trace.cluster_size
    clusters = np.array([access.cta // size for access in accesses], np.int64)[cells.access]
    neighbours = np.flatnonzero((np.diff(cells.start) == 0) & (np.diff(clusters) != 0))
    links = set(zip(clusters[neighbours].tolist(), clusters[neighbours + 1].tolist(), strict=True))
    users: dict[object, int] = {}
    for event in events:
        if isinstance(event, FlagRead | FlagWrite):
            links.add((users.setdefault(event.channel, event.cta // size), event.cta // size))
    present = {event.cta // size for event in events}
    leader = lowest_connected(max(present, default=0) + 1, np.array([*links], np.int64).reshape(-1, 2))
    return {cluster: int(leader[cluster]) for cluster in present}


def _located(trace: Trace) -> Iterator[tuple[Position, Event]]:
    for index, chunk in enumerate(trace.chunks):
        for at, event in enumerate(chunk.events):
            yield Position(index, at), event


def _parts(
    trace: Trace, kept: Mapping[Access, Access], part_of: Mapping[int, int], with_shared: bool
) -> Iterator[tuple[Trace, list[Position]]]:
    """Each independent part as a trace of one chunk, and where its events stand in the whole."""
    stripped: dict[Event, Event | None] = {}
    parts: dict[int, list[tuple[Event, Position]]] = defaultdict(list)
    for position, event in _located(trace) if part_of else ():
        if (part := part_of.get(event.cta // trace.cluster_size)) is not None:
            if event not in stripped:
                stripped[event] = _stripped(event, kept, with_shared)
            if (plain := stripped[event]) is not None:
                parts[part].append((plain, position))
    for found in parts.values():
        events, positions = zip(*found, strict=True)
        finished = with_shared and trace.finished
        yield (
            Trace(chunks=[Chunk(events)], finished=finished, cluster_size=trace.cluster_size),
            list(positions),
        )


def _stripped(event: Event, kept: Mapping[Access, Access], with_shared: bool) -> Event | None:
    def remaining(accesses: tuple[Access, ...]) -> tuple[Access, ...]:
        found = (
            each if with_shared and each.kind.space != Space.GLOBAL else kept.get(each) for each in accesses
        )
        return tuple(each for each in found if each)

    if isinstance(event, Access):
        return next(iter(remaining((event,))), None)
    if isinstance(event, FlagWrite):
        return replace(event, accesses=remaining(event.accesses))
    if isinstance(event, Signal):
        if with_shared:
            return replace(event, carried=remaining(event.carried)) if event.carried else event
        plain = replace(event, use=None, twin=None, follows_round=False, holds_open=False)
        return replace(plain, carried=remaining(event.carried))
    if isinstance(event, Observe) and not with_shared:
        return replace(event, use=None, follows_round=False)
    return event
