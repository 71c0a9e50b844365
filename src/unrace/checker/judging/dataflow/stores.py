"""Decides whether two racing stores write the same value.

The code alone is tried first, which can only prove them equal. Failing that, the launch is run again with its
data followed. Between CTAs, those that are sure to do the same count as one. It can miss a difference that
only one CTA of a class has, from an index that is zero in the class's first CTA and multiplies unknown data.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial

import numpy as np

from unrace.checker.judging.dataflow.comparing import Likeness, Pairs, compare_pairs, overlapping_threads
from unrace.checker.judging.dataflow.domain import Bytes
from unrace.checker.judging.dataflow.halos import agree_wherever_they_meet
from unrace.checker.judging.dataflow.numbering import Numbered, Numbering
from unrace.checker.judging.dataflow.numbers import STRICT, Numbers
from unrace.checker.judging.dataflow.operands import Dependences, operands_of
from unrace.checker.judging.dataflow.recording import Recorder
from unrace.checker.judging.dataflow.signatures import signatures
from unrace.checker.judging.dataflow.store_logs import Log, Turns, compare_by_address, log_stores
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run
from unrace.checker.values import MASK64
from unrace.checker.varying import distinct
from unrace.ir import ops
from unrace.ir.operands import Scalar
from unrace.ir.ops import Op
from unrace.model.cards import nearest_card
from unrace.model.errors import InputError
from unrace.model.threads import WARP
from unrace.ordering.events import Access, Space
from unrace.ordering.faults import Fault
from unrace.ordering.trace import distinct_events

MAX_STEPS = 400_000  # operations followed for one launch, each for all the threads that run it together
_APART = 1 << 20  # a distance at which nothing can be compared
_PER_THREAD = (ops.Store, ops.RemoteStore, ops.AsyncCopy, ops.MatrixTransfer, ops.TensorTransfer)


def has_data(op: Op) -> bool:
    """Whether its data can be compared: not that of an MMA, an atomic, a bulk load or a masked copy."""
    if isinstance(op, ops.BulkCopy):
        return op.to_space is ops.StateSpace.GLOBAL and not op.reduction and op.byte_mask is None
    return isinstance(op, (*_PER_THREAD, ops.FragmentTransfer)) and not getattr(op, "reduction", None)


class Stores:
    def __init__(self, kernel: Kernel, dependences: Dependences, runs: list[Run]) -> None:
        self.kernel, self.dependences, self.runs = kernel, dependences, runs
        self.stores: list[Op] = []
        self.steps = MAX_STEPS
        self._feeding = cache(lambda *stores: dependences.feeding(stores))
        self._is_function_of_address = cache(partial(agree_wherever_they_meet, dependences))
        self._is_in_loop = cache(lambda op: kernel.flow.on_cycle(self._block(op)))

    def expect(self, stores: Iterable[Op]) -> None:
        """Only these can be compared. They are numbered, and followed, together."""
        if new := [op for op in dict.fromkeys(stores) if has_data(op) and op not in self.stores]:
            self.stores += new
            self._numbered, self._log = cache(self._number), cache(self._log_clusters)
            self._grid_logs = cache(self._log_grid)
            self._recorder = cache(lambda: Recorder(self.kernel, self._feeding(*self.stores), _asking))

    def compare(self, fault: Fault, first: Access, second: Access, run: Run) -> Likeness:
        if not has_data(first.origin) or not has_data(second.origin):
            return Likeness.DIFFERENT
        if self._are_unlike_constants(fault, first, second):
            return Likeness.DIFFERENT
        try:
            if run.cluster_of[first.cta] != run.cluster_of[second.cta]:
                found = self._between_clusters(fault, first, second, run)
            else:
                found = self._from_code(fault, first, second) or self._from_runs(fault, first, second, run)
        except InputError:  # The data depends on a parameter that was not given.
            return Likeness.UNKNOWN
        return found or Likeness.UNKNOWN

    def _are_unlike_constants(self, fault: Fault, first: Access, second: Access) -> bool:
        """Whether two threads that meet store known values that differ."""
        ours, theirs = (self._numbered(True).get(access.origin) for access in (first, second))
        if not ours or not theirs or not all(isinstance(each.origin, ops.Store) for each in (first, second)):
            return False
        if any(len(value) > 1 for numbered, _ in (ours, theirs) for value in numbered.inputs[1:]):
            return False
        pairs = self._pairs(fault, first, second, ours[1].shape[2])
        return any(compare_pairs(ours[1], theirs[1], each, False, 0) > Likeness.SAME for each in pairs)

    def _from_code(self, fault: Fault, first: Access, second: Access) -> Likeness:
        """UNMET unless they are proved alike."""
        if first.cta != second.cta:
            return Likeness.SAME if self._is_one_constant(first.origin, second.origin) else Likeness.UNMET
        mirrors = self._mirrors(first.origin)
        for strict_only in (True, False) if mirrors else (True,):
            sides = [self._numbered(strict_only).get(access.origin) for access in (first, second)]
            if not sides[0] or not sides[1]:
                break
            (_, ours), (_, theirs) = sides[0], sides[1]
            if _is_one_byte(ours, theirs) and self._are_invariant(first.origin, second.origin):
                return Likeness.SAME
            found = Likeness.UNMET
            for pairs in self._pairs(fault, first, second, ours.shape[2]):
                is_timely = first is second or self._are_in_step(
                    first.origin, second.origin, sides[0][0], sides[1][0], pairs
                )
                found = max(
                    found,
                    compare_pairs(ours, theirs, pairs, False, mirrors * (not strict_only))
                    if is_timely
                    else Likeness.UNKNOWN,
                )
            if found < Likeness.UNKNOWN:
                return found
        return Likeness.UNMET

    def _pairs(self, fault: Fault, first: Access, second: Access, size: int) -> list[Pairs]:
        found = list(overlapping_threads(first, second, (fault.first_mask, fault.second_mask), size))
        tiles = [
            op
            for op in (first.origin, second.origin)
            if isinstance(op, ops.TensorTransfer | ops.FragmentTransfer)
        ]
        if not tiles:
            return found
        is_alike = (
            len(tiles) == 2
            and tiles[0].opcode == tiles[1].opcode
            and all(not each.distance for each in found)
        )
        warps = (np.unique(np.stack([each.ours, each.theirs]) // WARP * WARP, axis=1) for each in found)
        lanes = ((each[:, :, None] + np.arange(WARP)).reshape(2, -1) for each in warps)
        return [Pairs(ours, theirs, 0 if is_alike else _APART) for ours, theirs in lanes]

    def _are_in_step(self, first: Op, second: Op, ours: Numbered, theirs: Numbered, pairs: Pairs) -> bool:
        """Whether what the numbers say of one pass holds for any two passes in which the two meet.

        It does if both threads store there in the same passes: the one that is behind then catches up.
        """
        if not (self._is_in_loop(first) or self._is_in_loop(second)) or self._are_invariant(first, second):
            return True
        starts = [each.inputs[0] + (_offset(op) & MASK64) for op, each in ((first, ours), (second, theirs))]
        is_same_place = (
            starts[1][STRICT, pairs.theirs] - starts[0][STRICT, pairs.ours] & 0xFFFF
        ) == pairs.distance & 0xFFFF
        is_same_path = ours.control[STRICT, pairs.ours] == theirs.control[STRICT, pairs.theirs]
        return self._block(first) == self._block(second) and bool(is_same_place.all() and is_same_path.all())

    def _are_invariant(self, *stores: Op) -> bool:
        return all(self.dependences.is_invariant(name) for op in stores for name in operands_of(op)[1:])

    def _is_one_constant(self, first: Op, second: Op) -> bool:
        """Whether every thread of every CTA stores the same at both, whenever it does."""
        sides = [self._numbered(True).get(op) for op in (first, second)]
        if not sides[0] or not sides[1] or not self._are_invariant(first, second):
            return False
        (_, ours), (_, theirs) = sides[0], sides[1]
        names = [name for op in (first, second) for name in operands_of(op)[1:]]
        is_uniform = ours.shape == theirs.shape and (ours == ours[:, :1]).all() and (ours == theirs).all()
        is_aligned = isinstance(first, ops.Store) and isinstance(second, ops.Store)
        is_alike = _is_one_byte(ours, theirs) or (is_uniform and is_aligned)
        return bool(is_alike) and not any(map(self.dependences.depends_on_cta, names))

    def _from_runs(self, fault: Fault, first: Access, second: Access, run: Run) -> Likeness:
        found = self._in_log(self._cluster_log(run.cluster_of[first.cta], run)[0], fault, first, second)
        if found == Likeness.DIFFERENT and not run.guessed:
            return found
        logs, is_whole = self._grid_logs()
        for log, is_doubtful in logs:
            theirs = self._in_log(log, fault, first, second)
            found = max(found, min(theirs, Likeness.UNKNOWN) if is_doubtful else theirs)
        return found if is_whole else max(found, Likeness.UNKNOWN)

    def _in_log(self, log: Log, fault: Fault, first: Access, second: Access) -> Likeness:
        size = self.kernel.cluster_size
        ours, theirs = (log.get((access.origin, access.cta % size), []) for access in (first, second))
        if (
            not ours
            or not theirs
            or not all(isinstance(each.origin, _PER_THREAD) for each in (first, second))
        ):
            return compare_by_address(ours, theirs)
        width = -(-self.kernel.threads // ops.WAVE) * ops.WAVE
        earlier, later, mirrors = Turns(ours, width), Turns(theirs, width), self._mirrors(first.origin)
        repeats = first.origin is second.origin and first is not second and first.mask & second.mask
        in_step = self._block(first.origin) == self._block(second.origin) and not (
            repeats and first.cta == second.cta
        )
        found = Likeness.UNMET
        for pairs in self._pairs(fault, first, second, ours[0].data.shape[2]):
            flipped = Pairs(pairs.theirs, pairs.ours, -pairs.distance)
            found = max(
                found,
                (in_step and earlier.compare(later, pairs, in_step=True, mirrors=mirrors))
                or earlier.compare(later, pairs, in_step=False, mirrors=mirrors)
                or later.compare(earlier, flipped, in_step=False, mirrors=mirrors),
            )
        return found

    def _between_clusters(self, fault: Fault, first: Access, second: Access, run: Run) -> Likeness:
        if self._is_one_constant(first.origin, second.origin):
            return Likeness.SAME
        size, found = self.kernel.cluster_size, Likeness.UNMET
        pairs = np.array([[run.cluster_of[first.cta], run.cluster_of[second.cta]]])
        if fault.pairs is not None:
            pairs = np.vstack([pairs, fault.pairs])
        feeding = self._feeding(first.origin, second.origin)
        left = signatures(self.kernel, feeding, pairs[:, 0], first.cta % size)
        right = signatures(self.kernel, feeding, pairs[:, 1], second.cta % size)
        if left is not None and right is not None:
            are_twins = (left == right) & (first.origin is second.origin)
            firsts = np.sort(distinct(left, right)[0])
            pairs, found = pairs[firsts[~are_twins[firsts]]], Likeness(int(are_twins.any()))
        if len(pairs) and self._is_function_of_address(first.origin, second.origin):
            return Likeness.SAME
        for one, other in pairs.tolist():
            (ours, is_whole), (theirs, is_also_whole) = (
                self._cluster_log(each, run) for each in (one, other)
            )
            logs = (
                ours.get((first.origin, first.cta % size), []),
                theirs.get((second.origin, second.cta % size), []),
            )
            swapped = (
                theirs.get((first.origin, first.cta % size), []),
                ours.get((second.origin, second.cta % size), []),
            )
            likeness = compare_by_address(*logs) or compare_by_address(*swapped) or Likeness.UNKNOWN
            found = max(found, likeness, Likeness.UNMET if is_whole and is_also_whole else Likeness.UNKNOWN)
            if found == Likeness.DIFFERENT or (self.steps < 0 and found == Likeness.UNKNOWN):
                break
        return found

    def _number(self, strict_only: bool) -> dict[Op, tuple[Numbered, Bytes]]:
        numbering = Numbering(self.kernel, self.dependences, Numbers(strict_only=strict_only), self._groups)
        stores = [
            op
            for op in self.stores
            if not isinstance(op, ops.BulkCopy) and (strict_only or self._mirrors(op))
        ]
        found = ((op, each, numbering.data_of(op, each)) for op, each in numbering.of(stores).items())
        return {op: (each, data[:, : numbering.lanes.width]) for op, each, data in found if data is not None}

    def _cluster_log(self, cluster: int, run: Run) -> tuple[Log, bool]:
        """Also whether that is all that it can store. If flags steer it, it runs beside the others of
        `run`."""
        logs, is_whole, needs_others = self._log((cluster,))
        if needs_others and len(others := tuple(dict.fromkeys([*run.cluster_of.values(), cluster]))) > 1:
            logs, is_whole, _ = self._log(others)
        return logs.get(cluster, {}), is_whole

    def _log_clusters(self, clusters: tuple[int, ...]) -> tuple[dict[int, Log], bool, bool]:
        if self.steps < 0:
            return {}, False, False
        run = self._recorder().clusters(clusters)
        logs: dict[int, Log] = defaultdict(dict)
        for (op, cta), stored in self._follow(run).items():
            logs[run.cluster_of[cta]][op, cta % self.kernel.cluster_size] = stored
        return logs, self.steps >= 0 and run.trace.finished and not run.guessed, run.has_unknown_flags

    def _log_grid(self) -> tuple[list[tuple[Log, bool]], bool]:
        if self.kernel.clusters == 1 and (whole := self._log((0,)))[1]:
            return [(whole[0][0], False)], True
        runs = self._recorder().grid() if self.steps >= 0 else []
        logs = [(self._follow(run), bool(run.doubtful)) for run in runs]
        return logs, self.steps >= 0 and all(run.trace.finished for run in runs)

    def _follow(self, run: Run) -> Log:
        """As far as the budget allows."""
        for count, chunk in enumerate(run.trace.chunks):
            if self.steps < 0:
                del run.trace.chunks[count:]
                break
            self.steps -= len(chunk.events)
        self.steps -= MAX_STEPS // 200
        return log_stores(self.kernel, self.dependences, run, self._recorder().watched, set(self.stores))

    @property
    def _groups(self) -> dict[Op, set[int]]:
        groups = defaultdict(set)
        for event in distinct_events([run.trace for run in self.runs]):
            if type(event) is Access and not event.kind.writes and event.kind.space != Space.MAPS:
                groups[event.origin].add(event.mask)
        return groups

    def _mirrors(self, store: Op) -> int:
        """Among how many lanes a butterfly may have spread its data; 0 if none has."""
        lanes = nearest_card(self.kernel.arch).warp_size
        return lanes * self.dependences.follows_butterfly(store)

    def _block(self, op: Op) -> int:
        return self.kernel.flow.block_of[self.kernel.program.position_of[op]]


def _asking(op: Op) -> list[Scalar]:
    """All but the tiles of matrix operations, which the slice never knows."""
    names = operands_of(op)
    return [] if isinstance(op, ops.WarpMma) else names[:1] if isinstance(op, ops.WarpgroupMma) else names


def _offset(store: Op) -> int:
    return store.destination.offset if isinstance(store, ops.AsyncCopy) else store.address.offset  # type: ignore[attr-defined, no-any-return]


def _is_one_byte(ours: Bytes, theirs: Bytes) -> bool:
    """As when both clear memory."""
    return bool((ours == ours.flat[0]).all() and (theirs == ours.flat[0]).all())
