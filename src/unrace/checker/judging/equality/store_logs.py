"""What some stores write, each time that they run in a recorded run."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unrace.checker.judging.dataflow.dependences import Dependences
from unrace.checker.judging.dataflow.domain import Array, Bytes, Domain
from unrace.checker.judging.dataflow.marks import EVERY_BYTE, Marks
from unrace.checker.judging.dataflow.numbers import STRICT, Numbers, mix
from unrace.checker.judging.dataflow.recording import Ran
from unrace.checker.judging.dataflow.replay import Place, Step
from unrace.checker.judging.dataflow.transfers import Transfers
from unrace.checker.judging.equality.comparing import Likeness, compare, compare_pairs
from unrace.checker.judging.equality.races import Pairs
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.model.threads import WARP, Indices

_MAX_CANDIDATES = 50_000_000


class Stored(NamedTuple):
    """`data` is by row, piece and byte. A tile whose addresses are not followed has made-up `starts`."""

    serial: int
    threads: Indices
    starts: Indices
    data: Bytes
    is_tile: bool = False
    vague: Array = np.zeros(1, bool)


Log = dict[tuple[Op, int], list[Stored]]  # by operation and CTA


def log_stores(kernel: Kernel, dependences: Dependences, run: Run, watched: set[Op], stores: set[Op]) -> Log:
    numbers, doubts = (
        _Values(kernel, dependences, Numbers(), stores),
        _Doubts(kernel, dependences, Marks(), stores),
    )
    for replay in (numbers, doubts):
        replay.follow(run, watched)
    return {
        key: [
            each._replace(vague=marks.data[0].max(axis=1) > 0)
            for each, marks in zip(log, doubts.log[key], strict=True)
        ]
        for key, log in numbers.log.items()
    }


class _Logger(Transfers):
    def __init__(self, kernel: Kernel, dependences: Dependences, domain: Domain, stores: set[Op]) -> None:
        super().__init__(kernel, dependences, domain)
        self.stores = stores
        self.log: Log = defaultdict(list)

    def stored(self, step: Step, place: Place, data: Bytes) -> None:
        if step.ran.origin in self.stores:
            starts = np.zeros_like(place.threads) if place.starts is None else place.starts
            self.log[step.ran.origin, step.ran.cta].append(Stored(self.serial, place.threads, starts, data))

    def tile_stored(self, step: Step, data: Bytes) -> None:
        self.left_chip(step, data, is_exact=True)

    def left_chip(self, step: Step, data: Bytes, *, is_exact: bool) -> None:
        op, (_, pieces, size) = step.ran.origin, data.shape
        if op not in self.stores:
            return
        threads = step.threads if isinstance(op, ops.FragmentTransfer) else np.full(pieces, step.threads[0])
        where = [np.zeros(pieces, np.uint64) if each is None else each[0, threads] for each in step.known]
        is_tile = not (isinstance(op, ops.BulkCopy) and not op.mode)
        if isinstance(op, ops.FragmentTransfer):
            starts = (mix(where[0], op.address.offset & 0xFFFFFFFF) >> 2).view(
                np.int64
            ) + threads % WARP * size
        else:
            first = mix(where[0], *where[3:]) >> 2 if is_tile else where[0]
            starts = first.view(np.int64) + op.destination.offset + np.arange(pieces) * size
        self.log[op, step.ran.cta].append(Stored(self.serial, threads, starts, data, is_tile))


class _Values(_Logger):
    def changeable(self, ran: Ran, data: Bytes, apart: Array) -> Bytes:
        """Two reads of one place are then neither shown equal, nor different."""
        now = self.spread(self.unfollowed(ran, self.domain.fold(data) + apart), data.shape[2])
        return np.concatenate([now[STRICT], data[STRICT.stop :]])


class _Doubts(_Logger):
    """Marks what comes from data that could not be followed.

    Lanes may mirror one another in groups of `mirrors`.
    """

    def unfollowed(self, ran: Ran, like: Array) -> Array:
        return np.full_like(like[:1], EVERY_BYTE)


def compare_logs(ours: list[Stored], theirs: list[Stored], coincide: bool) -> Likeness:
    """Two tiles can be compared piece by piece only if they `coincide`."""
    if not ours or not theirs:
        return Likeness.UNMET
    if ours[0].is_tile != theirs[0].is_tile:
        return _compare_pieces(ours, theirs)
    found = _compare_by_address(ours, theirs) if coincide or not ours[0].is_tile else Likeness.UNMET
    return _compare_pieces(ours, theirs) if ours[0].is_tile and not found else found


def _compare_pieces(ours: list[Stored], theirs: list[Stored]) -> Likeness:
    """It is not known which words meet, but they differ if no unknown one is on both sides."""
    left, right = (np.concatenate([_words_of(each.data) for each in log]) for log in (ours, theirs))
    if (np.concatenate([left, right]) == left[0]).all():
        return Likeness.SAME
    unknown = left[left >> 32 != left & 0xFFFFFFFF]
    if ours is theirs:
        is_partly_alike = not len(unknown) or len(np.unique(unknown)) < len(unknown)
    else:
        is_partly_alike = bool(np.isin(left, right).all() or np.isin(unknown, right).any())
    is_vague = any(each.vague.any() for each in (*ours, *theirs))
    return Likeness.UNKNOWN if is_vague or is_partly_alike else Likeness.DIFFERENT


def _words_of(data: Bytes) -> Array:
    """The two strict rows of each 4 bytes, side by side. They are equal where the word is known."""
    padded = np.pad(data[STRICT], ((0, 0), (0, 0), (0, -data.shape[2] % 4)))
    low, high = np.ascontiguousarray(padded).view(np.uint32).reshape(2, -1).astype(np.uint64)
    return low | high << 32


def _compare_by_address(ours: list[Stored], theirs: list[Stored]) -> Likeness:
    """Everything that one side writes to a byte, with everything that the other does."""
    grain = np.bitwise_or.reduce(
        [16, *(each.data.shape[2] | np.bitwise_or.reduce(each.starts) for each in (*ours, *theirs))]
    )
    sides = [_units_of(log, int(grain & -grain)) for log in (ours, theirs)]
    found = Likeness.UNMET
    for (places, data, vague), (others, other_data, other_vague) in (sides, sides[::-1]):
        order = np.argsort(others, kind="stable")
        match = order[np.minimum(np.searchsorted(others[order], places), len(order) - 1)]
        met = others[match] == places
        found = max(
            found, compare(data[:, met], other_data[:, match[met]], vague[met] | other_vague[match[met]])
        )
    return found


def _units_of(log: list[Stored], unit: int) -> tuple[Indices, Bytes, Array]:
    places = [(each.starts[:, None] + np.arange(0, each.data.shape[2], unit)).ravel() for each in log]
    data = [each.data.reshape(len(each.data), -1, unit) for each in log]
    vague = [np.repeat(each.vague, each.data.shape[2] // unit) for each in log]
    return np.concatenate(places), np.concatenate(data, axis=1), np.concatenate(vague)


class Turns:
    """A store's log by turn and thread: a thread's nth turn is the nth time that it ran the store."""

    def __init__(self, log: list[Stored], width: int) -> None:
        count = int(np.bincount(np.concatenate([each.threads for each in log])).max())
        self.serials, self.starts = np.zeros((2, count, width), np.int64)
        self.vague, taken = np.zeros((count, width), bool), np.zeros(width, np.int64)
        self.data = np.zeros((len(log[0].data), count, width, log[0].data.shape[2]), np.uint8)
        for each in log:
            at = taken[each.threads], each.threads
            self.serials[at], self.starts[at], self.vague[at] = each.serial, each.starts, each.vague
            self.data[:, at[0], at[1]] = each.data
            taken[each.threads] += 1

    def compare(self, later: "Turns", pairs: Pairs, *, in_step: bool, mirrors: int) -> Likeness:
        """Each turn of `later` with this store's of the same number if they go `in_step`, or else its
        latest."""
        if not in_step and len(self.starts) * len(later.starts) * len(pairs.ours) > _MAX_CANDIDATES:
            return Likeness.UNKNOWN
        found = Likeness.UNMET
        for ours, theirs, met in self._meetings(later, pairs, in_step):
            some = Pairs(pairs.ours[met], pairs.theirs[met], pairs.distance)
            vague = self.vague[ours, some.ours] | later.vague[theirs, some.theirs]
            found = max(found, compare_pairs(self.data[:, ours], later.data[:, theirs], some, vague, mirrors))
        return found

    def _meetings(self, later: "Turns", pairs: Pairs, in_step: bool) -> Iterator[tuple[int, int, Array]]:
        serials, starts = self.serials[:, pairs.ours], self.starts[:, pairs.ours] + pairs.distance
        for turn in range(min(len(starts), len(later.starts)) if in_step else len(later.starts)):
            when, where = later.serials[turn, pairs.theirs], later.starts[turn, pairs.theirs]
            if in_step:
                yield turn, turn, (serials[turn] > 0) & (when > 0) & (starts[turn] == where)
                continue
            candidates = np.where((serials < when) & (starts == where), serials, 0)
            latest = np.where(candidates.any(axis=0), candidates.argmax(axis=0), -1)
            yield from ((each, turn, latest == each) for each in set(latest.tolist()) - {-1})
