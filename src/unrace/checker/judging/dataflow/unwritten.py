"""Finds the reads of memory that nothing has written, and follows their values.

Rule: shared, tensor and local memory start undefined (PTX ISA 5.1.5, 5.1.7, 9.7.16.1). Reading them is a
fault only if the value reaches global memory, an address or a branch. Where unknown data decides the only
store to some bytes, and not their read, that may be a fault. It can miss a read of bytes that any of several
such stores may have written, or one at an unknown address: those are assumed to be written.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from functools import partial, reduce
from operator import itemgetter, or_

import numpy as np

from unrace.checker.judging.dataflow.dependences import Dependences
from unrace.checker.judging.dataflow.domain import Array, Bytes
from unrace.checker.judging.dataflow.marks import SURE
from unrace.checker.judging.dataflow.recording import Ran
from unrace.checker.judging.dataflow.replay import Place, Step
from unrace.checker.judging.dataflow.taint import Followed, Taint, follow
from unrace.checker.outcomes import Party, Run
from unrace.checker.rules.memory.scattering import Scatter
from unrace.hardware.tensor_memory import LANES
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.model.threads import from_members
from unrace.ordering.events import Access, Role, Space
from unrace.ordering.trace import Chunk

_BLANK = 0xFF


def unwritten_reads(run: Run, skipped: Container[Op] = ()) -> Iterator[Access]:
    """The accesses that read shared or tensor memory before any write to some of their bytes.

    The `skipped` stores are taken not to happen wherever unknown data decides that.
    """
    written: dict[tuple[Space, int], int] = defaultdict(int)
    for event in _accesses_on_chip(run):
        kind, memory, bits = event.kind, (event.kind.space, event.owner), event.pattern.bits
        if kind.role == Role.DATA and (not kind.writes or _updates(event)):
            missing = bits & ~(written[memory] >> event.base)
            if missing and (kind.space == Space.SHARED or _lacks_a_column(event, missing)):
                yield event
        if kind.writes and not (event.maybe and event.origin in skipped):
            written[memory] |= bits << event.base


def has_doubtful_stores(run: Run) -> bool:
    """Whether some read takes bytes that only stores which depend on unknown data can have written."""
    doubtful = {each.origin for each in _accesses_on_chip(run) if each.maybe and each.kind.writes}
    return bool(doubtful) and set(unwritten_reads(run, doubtful)) != set(unwritten_reads(run))


def lone_stores(run: Run) -> set[Op]:
    """Those that unknown data decides, and that alone can have written some bytes which are surely read."""
    covered: dict[tuple[Space, int], int] = defaultdict(int)
    doubted: dict[tuple[Space, int], list[tuple[Op, int]]] = defaultdict(list)
    found = set()
    for event in _accesses_on_chip(run):
        memory, bits = (event.kind.space, event.owner), event.pattern.bits << event.base
        if not event.kind.writes:
            bare = 0 if event.maybe else bits & ~covered[memory]
            found |= {op for op, theirs in doubted[memory] if theirs & bare} if bare else set()
        elif event.maybe and not isinstance(event.pattern, Scatter) and not event.pattern.repeats_bytes:
            covered[memory] |= reduce(or_, (bits & theirs for _, theirs in doubted[memory]), 0)
            doubted[memory].append((event.origin, bits))
        else:
            covered[memory] |= bits
    return found


def _accesses_on_chip(run: Run) -> list[Access]:
    events = (event for chunk in run.trace.distinct_chunks() for event in chunk.events)
    accesses = dict.fromkeys(event for event in events if type(event) is Access)
    return [each for each in accesses if isinstance(each, Access) and each.kind.space <= Space.TENSOR]


def _updates(access: Access) -> bool:
    op = access.origin
    adds = isinstance(op, ops.RemoteStore | ops.BulkCopy) and op.reduction
    return bool(isinstance(op, ops.Atomic) or adds or access.kind.updates)


def _lacks_a_column(access: Access, missing: int) -> bool:
    """A load takes whole groups of tensor-memory lanes, of which a tile of 64 rows fills half."""
    column, bits = (1 << LANES) - 1, access.pattern.bits << access.base % LANES
    found = bits ^ missing << access.base % LANES
    return any(bits >> at & column and not found >> at & column for at in range(0, bits.bit_length(), LANES))


def follow_unwritten(dependences: Dependences, reads: list[Op], skipped: Container[Op] = ()) -> Followed:
    return follow(dependences, reads, partial(_Unwritten, dependences, skipped))


class _Unwritten(Taint):
    def __init__(self, dependences: Dependences, skipped: Container[Op], sources: dict[Op, int]) -> None:
        super().__init__(dependences.kernel, dependences, sources, _BLANK)
        self._skipped = skipped
        self._suspects: set[Access] = set()  # those that may still read unwritten bytes

    def chunks(self) -> Iterator[Chunk]:
        """It is over once no mark is left, and none can be made."""
        chunks = self.run.trace.chunks
        early = unwritten_reads(self.run, self._skipped)
        self._suspects = {access for access in early if access.origin in self.sources}
        last_use = {chunk: index for index, chunk in enumerate(chunks)}
        last = {
            event: index
            for chunk, index in sorted(last_use.items(), key=itemgetter(1))
            for event in chunk.events
            if event in self._suspects
        }
        has_local = any(
            isinstance(op, ops.Load) and self.dependences.is_local(op.space, op.address)
            for op in self.sources
        )
        for index, chunk in enumerate(chunks):
            is_past = not has_local and all(last[access] < index for access in self._suspects)
            if is_past and not any(self.registers.values()) and self.memories.hold_only(0, _BLANK):
                return
            yield chunk

    def step(self, ran: Ran, accesses: list[Access]) -> None:
        for access in accesses:
            if access in self._suspects and not (self.memories.read(access) == _BLANK).any():
                self._suspects.remove(access)
        if not (ran.origin in self._skipped and (ran.maybe or ran.guard_is_open)):
            super().step(ran, accesses)

    def overwritten(self, access: Access) -> None:
        if not (access.maybe and access.origin in self._skipped):
            super().overwritten(access)

    def taken(self, step: Step, data: Bytes) -> Bytes:
        is_blank, ran = data == _BLANK, step.ran
        if not is_blank.any():
            return data
        if mark := self.sources.get(ran.origin, 0):
            readers = is_blank.any(axis=(0, 2))
            mask = from_members(step.threads[readers]) if len(readers) == len(step.threads) else ran.mask
            self.reads.setdefault(mark, Party(ran.origin, ran.cta, mask))
        return np.where(
            is_blank, np.uint8(mark and mark | SURE * (not ran.maybe and not ran.guard_is_open)), data
        )

    def kept(self, old: Bytes) -> Bytes:
        return np.where(old == _BLANK, 0, old).astype(np.uint8)

    def anywhere(self, step: Step, data: Bytes) -> Array:
        is_free = any(isinstance(access.pattern, Scatter) and access.pattern.free for access in step.accesses)
        return self.domain.fold(data) if is_free else self.wholly(data)

    def scatter(self, step: Step, place: Place, data: Bytes) -> None:
        if isinstance(step.ran.origin, ops.Atomic):
            memory, places = self.reach(step, place)
            memory[:, places] = self.taken(step, memory[:, places])
        super().scatter(step, place, data)
