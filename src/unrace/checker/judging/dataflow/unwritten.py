"""Finds the reads of memory that nothing has written, and follows their values.

Rule: shared, tensor and local memory start undefined (PTX ISA 5.1.5, 5.1.7, 9.7.16.1). Reading them is a
fault only if the value reaches global memory, an address or a branch. It can miss a read of bytes that a
store under unknown data may have written, or that one at an unknown address may have: those count as written.
"""

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from unrace.checker.judging.dataflow.domain import Array, Bytes
from unrace.checker.judging.dataflow.marks import SURE, Marks, greatest
from unrace.checker.judging.dataflow.operands import Dependences, destinations_of, operands_of
from unrace.checker.judging.dataflow.recording import Ran, record_grid
from unrace.checker.judging.dataflow.replay import Place, Step
from unrace.checker.judging.dataflow.transfers import Transfers
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Party, Run
from unrace.checker.rules.memory.scattering import Scatter
from unrace.hardware.tensor_memory import LANES
from unrace.ir import ops
from unrace.ir.operands import Address, Scalar, names_in
from unrace.ir.ops import Op
from unrace.model.threads import from_members, members
from unrace.ordering.events import Access, Role, Space
from unrace.ordering.trace import Chunk

_BLANK = 0xFF
_MAX_SOURCES = SURE - 2
_STEER = ("selp", "and", "or", "shl", "shr", "prmt", "bfe", "bfi")


class Reach(NamedTuple):
    """The value that `read` took gets to `use`, as `what`: surely, or only perhaps."""

    read: Party
    use: Party
    what: str
    is_sure: bool
    run: Run


def unwritten_reads(run: Run) -> Iterator[Access]:
    """The accesses that read shared or tensor memory before any write to some of their bytes."""
    written: dict[tuple[Space, int], int] = defaultdict(int)
    events = (event for chunk in run.trace.distinct_chunks() for event in chunk.events)
    for event in dict.fromkeys(event for event in events if type(event) is Access):
        if not isinstance(event, Access) or event.kind.space > Space.TENSOR:
            continue
        kind, memory, bits = event.kind, (event.kind.space, event.owner), event.pattern.bits
        if kind.role == Role.DATA and (not kind.writes or _updates(event)):
            missing = bits & ~(written[memory] >> event.base)
            if missing and (kind.space == Space.SHARED or _lacks_a_column(event, missing)):
                yield event
        if kind.writes:
            written[memory] |= bits << event.base


def _updates(access: Access) -> bool:
    op = access.origin
    adds = isinstance(op, ops.RemoteStore | ops.BulkCopy) and op.reduction
    return bool(isinstance(op, ops.Atomic) or adds or getattr(access.kind, "updates", False))


def _lacks_a_column(access: Access, missing: int) -> bool:
    """A load takes whole groups of tensor-memory lanes, of which a tile of 64 rows fills half."""
    column, bits = (1 << LANES) - 1, access.pattern.bits << access.base % LANES
    found = bits ^ missing << access.base % LANES
    return any(bits >> at & column and not found >> at & column for at in range(0, bits.bit_length(), LANES))


def follow_unwritten(
    kernel: Kernel, dependences: Dependences, reads: list[Op]
) -> tuple[list[Reach], list[Run]]:
    """Where each of these reads gets to, and the runs that were followed."""
    watched = dependences.fed_by(reads)
    watched |= {op for op in kernel.program.body if dependences.is_local_store(op)}
    marked = {name for op in watched for name in op.results}
    runs = record_grid(kernel, watched, lambda op: _asking(op, marked))
    lines = list(dict.fromkeys(op.location for op in reads))
    found: dict[object, Reach] = {}
    for start in range(0, len(lines), _MAX_SOURCES):
        marks = {line: index for index, line in enumerate(lines[start : start + _MAX_SOURCES], 1)}
        sources = {op: marks[op.location] for op in reads if op.location in marks}
        for run in {tuple(run.trace.chunks): run for run in reversed(runs)}.values():
            replay = _Unwritten(kernel, dependences, sources)
            replay.follow(run, watched)
            for reach in replay.reaches.values():
                line = reach.read.instruction.location
                if line not in found or reach.is_sure > found[line].is_sure:
                    found[line] = reach
    return list(found.values()), runs


def _asking(op: Op, marked: set[str]) -> list[Scalar]:
    """What decides where the data goes."""
    operands = operands_of(op)
    match op:
        case ops.Compute(operation) if operation.name in _STEER:
            return (
                operands[2:]
                if operation.name == "selp"
                else [name for name in operands if name not in marked]
            )
        case ops.Exchange(kind="shuffle") | ops.LaneRead():
            return operands[1:]
        case ops.AsyncCopy() | ops.TensorMma():
            return operands
        case ops.WarpgroupMma():
            return operands[:1]
    return operands[: any(isinstance(operand, Address) for operand in op.inputs)]


class _Unwritten(Transfers):
    def __init__(self, kernel: Kernel, dependences: Dependences, sources: dict[Op, int]) -> None:
        super().__init__(kernel, dependences, Marks(), _BLANK)
        self.sources = sources
        self.reads: dict[int, Party] = {}
        self.reaches: dict[tuple[int, bool], Reach] = {}
        self._suspects: set[Access] = set()  # those that may still read unwritten bytes
        self._names: dict[Op, tuple[frozenset[str], bool]] = {}

    def chunks(self) -> Iterator[Chunk]:
        """It is over once no mark is left, and none can be made."""
        chunks = self.run.trace.chunks
        self._suspects = {access for access in unwritten_reads(self.run) if access.origin in self.sources}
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
        op, registers = ran.origin, self.registers[ran.cta]
        if op not in self._names:
            touches_chip = self.dependences.reads_chip(op) or self.dependences.writes_chip(op)
            self._names[op] = frozenset([*op.sources, *op.results, op.guard or ""]), touches_chip
        names, touches_chip = self._names[op]
        for access in accesses:
            if access in self._suspects and not (self.memories.read(access) == _BLANK).any():
                self._suspects.remove(access)
        if names.isdisjoint(registers):
            if not touches_chip or (accesses and all(map(self.memories.is_clear, accesses))):
                return
        else:
            self._check_uses(ran)
        super().step(ran, accesses)
        for name in destinations_of(op):
            if name in registers and not registers[name].any():  # type: ignore[index]
                del registers[name]  # type: ignore[arg-type]

    def unfollowed(self, ran: Ran, like: Array) -> Array:
        return np.zeros_like(like[:1])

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

    def anywhere(self, step: Step, place: Place) -> Array:
        memory, places = self.reach(step, place)
        data = self.taken(step, memory[:, places][:, None])
        is_free = any(isinstance(access.pattern, Scatter) and access.pattern.free for access in step.accesses)
        return self.domain.fold(data) if is_free else self.wholly(data)

    def scatter(self, step: Step, place: Place, data: Bytes) -> None:
        if isinstance(step.ran.origin, ops.Atomic):
            memory, places = self.reach(step, place)
            memory[:, places] = self.taken(step, memory[:, places][:, None])[:, 0]
        super().scatter(step, place, data)

    def wholly(self, data: Bytes) -> Array:
        whole = self.domain.fold(data)
        return np.where((data >= SURE).all(axis=-1), whole, self.domain.loosen(whole))

    def stored(self, step: Step, place: Place, data: Bytes) -> None:
        if place.space == "global":
            self._reached(step.ran, place.threads, data.max(axis=(0, 2)), "global memory")

    def left_chip(self, step: Step, data: Bytes, *, is_exact: bool) -> None:
        """A tensor map may clip the part of a box that holds the marks."""
        mark = int(data.max()) if is_exact else int(self.wholly(data.reshape(1, 1, -1))[0, 0]) & 0xFF
        self._reached(step.ran, step.threads, np.full(len(step.threads), mark), "global memory")

    def _check_uses(self, ran: Ran) -> None:
        op, registers = ran.origin, self.registers[ran.cta]
        uses = {
            name: "an address" for each in op.inputs if isinstance(each, Address) for name in names_in(each)
        }
        if not op.results or isinstance(op, ops.NamedBarrier):
            uses |= {op.guard: "a branch"} if op.guard else {}
            if not self.dependences.writes_chip(op) and not isinstance(
                op, ops.MemoryOp | ops.FragmentTransfer
            ):
                uses |= dict.fromkeys(op.sources, "a branch")
        threads = members(ran.mask)
        for name, what in uses.items():
            if name in registers and self.known(ran, name) is None:
                self._reached(ran, threads, greatest(registers[name])[0, threads], what)

    def _reached(self, ran: Ran, threads: Array, marks: Array, what: str) -> None:
        for mark in set(marks.tolist()) - {0}:
            is_sure = bool(mark & SURE) and not self.run.doubtful
            if not isinstance(ran.origin, ops.Branch | ops.Exit) and what != "a branch":
                is_sure &= not ran.maybe and not ran.guard_is_open
            if read := self.reads.get(mark & ~SURE):
                use = Party(ran.origin, ran.cta, from_members(threads[marks == mark]))
                self.reaches.setdefault((mark & ~SURE, is_sure), Reach(read, use, what, is_sure, self.run))
