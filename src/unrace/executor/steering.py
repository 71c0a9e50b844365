"""Runs a launch under a chosen schedule, to show what a race does to its results.

Ordinarily an asynchronous operation takes effect when it is issued, and warps run side by side. Here the
chosen operations take effect as late as the program lets them: only when nothing else can run. Every such
schedule is one that the PTX memory model allows, so a kernel with no race gives the same results under all of
them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Patience, Registers, Signal, Step, Strand
from unrace.executor.simt.wave import Wave
from unrace.executor.stops import Stopped
from unrace.ir import ops
from unrace.ir.arithmetic.lanes import Lanes, select
from unrace.ir.ops import Queue, StateSpace
from unrace.ir.program import Program
from unrace.model.threads import WARP

_WARPGROUP = 4
_TENSOR_CORE = "tcgen05"  # a queue that only an mbarrier waits for
_QUEUES: dict[type, Queue | str] = {
    ops.AsyncCopy: Queue.COPIES,
    ops.CopyArrive: Queue.COPIES,
    ops.BulkCopy: Queue.BULK,
    ops.RemoteStore: "remote",
    ops.WarpgroupMma: Queue.WGMMA,
    **dict.fromkeys((ops.TensorMma, ops.TensorCopy, ops.TensorCommit), _TENSOR_CORE),
}
_IN_ORDER = (ops.CopyArrive, ops.WarpgroupMma, ops.TensorMma, ops.TensorCopy, ops.TensorCommit)
_WRITES_SHARED = (ops.Store, ops.Atomic, ops.MatrixTransfer, ops.FragmentTransfer, ops.AsyncCopy, ops.Fill)
_READS_ASYNCHRONOUSLY = (ops.WarpgroupMma, ops.TensorMma, ops.TensorCopy, ops.BulkCopy)


@dataclass(frozen=True)
class Schedule:
    """Instructions are named by their PTX lines.

    The `late` ones take effect as late as they can, in these `warps` and `ctas` (in all, where none is
    named). The `eager` ones do not wait for registers that a late one is to write. What the `unfenced` ones
    store in shared memory stays hidden from the async proxy until a proxy fence. `resident_ctas` start before
    any runs.
    """

    late: frozenset[int] = frozenset()
    warps: frozenset[int] = frozenset()
    ctas: frozenset[int] = frozenset()
    eager: frozenset[int] = frozenset()
    unfenced: frozenset[int] = frozenset()
    resident_ctas: int = 0


@dataclass(eq=False)
class _Issued:
    """An operation in flight: the issuing strand as it was then, and the group that it is in for
    each thread.
    """

    op: ops.Op
    queue: Queue | str
    step: Step
    issuer: Strand
    group: Lanes
    slots: list[int]

    def land(self, threads: Lanes, into: Strand | None = None) -> None:
        part = self.issuer.copy(self.issuer.among(threads))
        part.whole_at = WARP * _WARPGROUP
        registers = into.registers if into else part.registers
        for slot in self.slots:
            part.registers[slot] = registers[slot]
        try:
            self.step(part, part.registers)
        except Stopped as stopped:
            raise stopped.at(self.op) from None
        for slot in self.slots:
            registers[slot] = select(part.own(), part.registers[slot], registers[slot])
        self.issuer.mask = self.issuer.among(~threads)


class InFlight:
    """A wave's asynchronous operations that have not taken effect, oldest first."""

    def __init__(self, wave: Wave) -> None:
        self.operations: list[_Issued] = []
        self.commits: dict[Queue | str, Lanes] = {}
        self._nobody = np.zeros(wave.live.shape, bool)

    def threads_with(self, which: Callable[[_Issued], Lanes]) -> Lanes:
        found = self._nobody
        for issued in self.operations:
            found = found | issued.issuer.among(np.asarray(which(issued)))
        return found

    def land(self, which: Callable[[_Issued], Lanes], strand: Strand) -> None:
        for issued in self.operations:
            threads = strand.among(np.asarray(which(issued)))
            if np.count_nonzero(issued.issuer.among(threads)):
                issued.land(threads, strand)
        self.operations = [issued for issued in self.operations if issued.issuer.own().any()]

    def land_oldest(self) -> bool:
        """Of those that write no register."""
        issued = next((each for each in self.operations if not each.slots), None)
        if issued:
            self.operations.remove(issued)
            issued.land(np.True_)
        return issued is not None


class _Unfenced:
    """The words of shared memory that the async proxy still sees as they were before a store."""

    def __init__(self, wave: Wave) -> None:
        self.words = wave.shared.bytes.view(np.uint32)
        self.before, self.after = self.words.copy(), self.words.copy()

    def store(self, step: Step, strand: Strand, registers: Registers) -> Signal | None:
        earlier = self.words.copy()
        signal = step(strand, registers)
        changed = earlier != self.words
        np.copyto(self.before, earlier, where=changed & (earlier != self.after))
        np.copyto(self.after, self.words, where=changed)
        return signal

    def read(self, step: Step, strand: Strand, registers: Registers) -> Signal | None:
        hidden = (self.words == self.after) & (self.before != self.after)
        np.copyto(self.words, self.before, where=hidden)
        try:
            return step(strand, registers)
        finally:
            np.copyto(self.words, self.after, where=hidden)

    def fence(self, rows: Lanes) -> None:
        self.before[rows] = self.after[rows] = self.words[rows]


class Steering:
    """Wraps each operation's steps. Strands keep the whole wave as their rectangle, and registers their
    slots.
    """

    def __init__(self, schedule: Schedule, program: Program, operands: Operands) -> None:
        self.schedule, self.program, self.operands = schedule, program, operands

    @cached_property
    def _written_later(self) -> set[str]:
        late_writers = self.program.find(ops.WarpgroupMma, ops.TensorTransfer)
        return {name for _, op in late_writers for name in op.results}

    def delays(self, op: ops.Op) -> bool:
        return isinstance(op, ops.Drain) or (op.ptx_line in self.schedule.late and not _queue_of(op))

    def steered(self, op: ops.Op, steps: list[Step]) -> list[Step]:
        if isinstance(op, ops.Commit):
            return [_commit(op.queue)]
        if isinstance(op, ops.Drain):
            return [*steps, _drain(op)]
        if self.schedule.unfenced:
            steps = self._with_proxies(op, steps)
        if queue := _queue_of(op):
            steps = [*steps[:-1], self._issue(op, queue, steps[-1])]
        elif op.ptx_line in self.schedule.late:
            steps = [lambda strand, _: strand.wait_for(~self._chosen(strand), str, Patience.HELD), *steps]
        touched = self._written_later.intersection((*op.sources, *op.results))
        if isinstance(op, ops.WarpgroupMma):
            touched -= set(op.results)
        if touched and steps and op.ptx_line not in self.schedule.eager:
            steps[-1] = _after_its_writers(touched, steps[-1])
        return steps

    def _with_proxies(self, op: ops.Op, steps: list[Step]) -> list[Step]:
        if isinstance(op, ops.AsyncProxyFence) and op.space is not StateSpace.GLOBAL:
            return [lambda strand, _: strand.wave.unit(_Unfenced).fence(strand.own().any(axis=1))]
        if isinstance(op, _WRITES_SHARED) and op.ptx_line in self.schedule.unfenced:
            wrap = _Unfenced.store
        elif isinstance(op, _READS_ASYNCHRONOUSLY) and not getattr(op, "barrier", None):
            wrap = _Unfenced.read
        else:
            return steps
        return [
            *steps[:-1],
            lambda strand, registers: wrap(strand.wave.unit(_Unfenced), steps[-1], strand, registers),
        ]

    def _chosen(self, strand: Strand, together: int = 1) -> Lanes:
        """Warps that act `together` are chosen together."""
        warps, ctas = self.schedule.warps, self.schedule.ctas
        in_warps = np.isin(strand.threads // WARP // together, [warp // together for warp in warps]) | (
            not warps
        )
        return in_warps & (np.isin(strand.wave.cta_numbers(), list(ctas)) | (not ctas))[:, None]

    def _issue(self, op: ops.Op, queue: Queue | str, step: Step) -> Step:
        slots = [self.operands.target(name) for name in op.results]
        together = _WARPGROUP if queue is Queue.WGMMA else 1

        def issue(strand: Strand, registers: Registers) -> None:
            in_flight = strand.wave.unit(InFlight)
            late = self._chosen(strand, together) & (op.ptx_line in self.schedule.late)
            if isinstance(op, _IN_ORDER):
                late = late | in_flight.threads_with(lambda issued: issued.queue == queue)
            issued = _Issued(
                op, queue, step, strand.copy(strand.mask), in_flight.commits.get(queue, 0), slots
            )
            if np.count_nonzero(strand.among(~late)):
                issued.land(~late, strand)
            if np.count_nonzero(strand.among(late)):
                in_flight.operations.append(issued)

        return issue


def is_asynchronous(op: ops.Op) -> bool:
    return _queue_of(op) is not None


def _queue_of(op: ops.Op) -> Queue | str | None:
    if isinstance(op, ops.TensorTransfer):
        return Queue.TENSOR_STORES if op.writes else Queue.TENSOR_LOADS
    if isinstance(op, ops.BulkCopy) and op.barrier:
        return "bulk loads"
    return _QUEUES.get(type(op))


def _commit(queue: Queue) -> Step:
    def commit(strand: Strand, _: Registers) -> None:
        commits = strand.wave.unit(InFlight).commits
        commits[queue] = commits.get(queue, 0) + strand.own()

    return commit


def _drain(op: ops.Drain) -> Step:
    queue = Queue.BULK if op.queue is Queue.BULK_READS else op.queue

    def drain(strand: Strand, _: Registers) -> Signal | None:
        in_flight = strand.wave.unit(InFlight)
        oldest_kept = in_flight.commits.get(queue, 0) + op.uncommitted - op.keep

        def is_due(issued: _Issued) -> Lanes:
            return issued.queue == queue and issued.group < oldest_kept

        if signal := strand.wait_for(~in_flight.threads_with(is_due), str, Patience.HELD):
            return signal
        in_flight.land(is_due, strand)
        return None

    return drain


def _after_its_writers(registers_touched: set[str], step: Step) -> Step:
    """As ptxas does, it makes a use of a register wait for the operation that is to write it."""

    def run(strand: Strand, registers: Registers) -> Signal | None:
        in_flight = strand.wave.unit(InFlight)
        writers = [each for each in in_flight.operations if registers_touched.intersection(each.op.results)]
        if writers:
            earlier = in_flight.operations[: in_flight.operations.index(writers[-1]) + 1]
            in_flight.land(lambda issued: issued in earlier and issued.queue == writers[-1].queue, strand)
        return step(strand, registers)

    return run
