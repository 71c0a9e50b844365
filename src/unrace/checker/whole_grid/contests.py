"""Which clusters touch the same global bytes, in a way that only synchronisation could make safe.

The accesses of one CTA that move together from cluster to cluster form one shape. A shape is searched once
for bytes that two threads share, and its copies are compared across the grid. Clusters that meet in the same
way are one contest, for which one example is run.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from unrace.checker.arguments import BUFFER_SHIFT
from unrace.checker.placements import Placement, Spread
from unrace.footprints.overlap import MAX_PIECES, Copies, in_shared_runs, overlaps
from unrace.footprints.runs import Runs, TooManyRuns
from unrace.model.threads import WARP, Indices
from unrace.ordering.events import Kind, Reach, Strength

Conflict = Callable[[int, int], bool]  # of two uses


class Use(IntEnum):
    READ = 0
    WRITE = 1
    ATOMIC_READ = 2
    ATOMIC_WRITE = 3
    FLOAT_SUM = 4


class Contest(NamedTuple):
    """`pairs` holds the numbers of the clusters that meet in this way. The two may be the same."""

    first: Sequence[Placement]
    second: Sequence[Placement]
    pairs: Indices

    @property
    def example(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.pairs[0].tolist())))

    @property
    def only_sums_floats(self) -> bool:
        return all(use_of(each.kind) is Use.FLOAT_SUM for each in (*self.first, *self.second))


def use_of(kind: Kind) -> Use:
    if kind.strength == Strength.FLOAT_SUM and kind.reach == Reach.GPU:
        return Use.FLOAT_SUM
    return Use(kind.writes + Use.ATOMIC_READ * kind.is_atomic_everywhere)


def conflict(a: int, b: int) -> bool:
    if min(a, b) >= Use.ATOMIC_READ:
        return a == b == Use.FLOAT_SUM
    return not {a, b} <= {Use.READ, Use.ATOMIC_READ}


def communicate(a: int, b: int) -> bool:
    """Whether one can tell of the other."""
    return not {a, b} <= {Use.READ, Use.ATOMIC_READ}


def find_contests(placements: Sequence[Placement], conflict: Conflict = conflict) -> Iterator[Contest]:
    by_buffer: dict[int, list[Placement]] = defaultdict(list)
    for placement in placements:
        by_buffer[placement.low >> BUFFER_SHIFT].append(placement)
    for found in by_buffer.values():
        uses = {use_of(each.kind) for each in found}
        if any(conflict(a, b) for a in uses for b in uses):
            yield from _in_one_buffer(found, conflict)


def _in_one_buffer(placements: list[Placement], conflict: Conflict) -> Iterator[Contest]:
    groups: dict[tuple[Spread, int], list[Placement]] = defaultdict(list)
    for placement in placements:
        groups[placement.spread, placement.rank].append(placement)
    shapes: dict[object, _Shape] = {}
    entries: list[Copies] = []
    members: list[list[Placement]] = []
    owners = 0
    for (spread, _), group in groups.items():
        origin = int(group[0].offsets[0])
        key = tuple(
            (each.pattern, each.kind, each.repeats, (each.offsets - origin).tobytes()) for each in group
        )
        shape = shapes[key] = shapes.get(key) or _shape_of(group, origin)
        if shape.is_contested:
            yield Contest(group, group, np.stack([spread.clusters] * 2, axis=1))
        for use, runs in shape.runs.items():
            numbers = np.arange(owners, owners + len(spread.bases))
            entries.append(Copies(runs, spread.bases + origin, numbers, spread.clusters, use))
            members.append([each for each in group if use_of(each.kind) is use])
        owners += len(spread.bases)
    for first, second, ours, theirs in overlaps(entries, conflict):
        pairs = np.stack([entries[first].families[ours], entries[second].families[theirs]], axis=1)
        if all(a.is_separated_from(b) for a in members[first] for b in members[second]):
            apart = pairs[:, 0] != pairs[:, 1]
            if not apart.any():
                continue
            pairs, ours, theirs = pairs[apart], ours[apart], theirs[apart]
        ways = 2 * (entries[second].bases[theirs] - entries[first].bases[ours]) + (pairs[:, 0] == pairs[:, 1])
        order = np.argsort(ways, kind="stable")
        for alike in np.split(order, np.flatnonzero(np.diff(ways[order])) + 1):
            yield Contest(members[first], members[second], pairs[alike])


class _Shape(NamedTuple):
    runs: dict[Use, Runs]
    is_contested: bool


def _shape_of(group: list[Placement], origin: int) -> _Shape:
    """Accesses that step through a loop together are first joined into one, which is then repeated."""
    loops: dict[bytes, list[Placement]] = defaultdict(list)
    for placement in group:
        loops[(placement.offsets - placement.offsets[0]).tobytes()].append(placement)
    entries, owners, is_contested = [], 0, False
    for steps, together in ((np.frombuffer(key, np.int64), found) for key, found in loops.items()):
        is_contested = is_contested or _threads_meet(together)
        numbers = np.arange(owners, owners + len(steps))
        owners += len(steps)
        for use in {use_of(each.kind) for each in together}:
            starts, ends = _pieces([each for each in together if use_of(each.kind) is use])
            entries.append(
                Copies(Runs.merging(starts - origin, ends - origin), steps, numbers, 0 * steps, use)
            )
    is_contested = is_contested or (owners > 1 and next(overlaps(entries, conflict), None) is not None)
    by_use: dict[Use, list[Runs]] = defaultdict(list)
    for entry in entries:
        by_use[Use(entry.kind)].append(entry.shape.at_each(entry.bases, MAX_PIECES))
    return _Shape({use: Runs.union(parts) for use, parts in by_use.items()}, is_contested)


def _pieces(placements: list[Placement]) -> tuple[Indices, Indices]:
    """In the first cluster, at the first offset."""
    counts = [len(each.pattern.starts) for each in placements]
    if sum(counts) > MAX_PIECES:
        raise TooManyRuns
    starts = np.concatenate([each.pattern.starts + each.offsets[0] for each in placements])
    return starts, starts + np.repeat([each.pattern.size for each in placements], counts)


def _threads_meet(placements: list[Placement]) -> bool:
    if any(each.repeats and each.kind.is_apart and conflict(*[use_of(each.kind)] * 2) for each in placements):
        return True
    starts, ends = _pieces(placements)
    counts = [len(each.pattern.starts) for each in placements]
    threads = np.concatenate(
        [each.pattern.threads & (-WARP if each.kind.collective else -1) for each in placements]
    )
    is_apart = np.repeat([each.kind.is_apart for each in placements], counts)
    agents, order = (
        np.where(is_apart, -1 - np.arange(len(starts)), threads),
        np.argsort(starts, kind="stable"),
    )
    shared = order[in_shared_runs(starts[order], ends[order], agents[order])]
    uses = set(np.repeat([use_of(each.kind) for each in placements], counts)[shared].tolist())
    return any(conflict(a, b) for a in uses for b in uses)
