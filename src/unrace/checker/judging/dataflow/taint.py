"""Follows marked values until they reach global memory, an address or a branch.

A branch that only chooses between computations, as in a maths library, passes its marks on to their results.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from unrace.checker.judging.dataflow.dependences import Dependences
from unrace.checker.judging.dataflow.domain import Array, Bytes
from unrace.checker.judging.dataflow.marks import SURE, Marks, greatest
from unrace.checker.judging.dataflow.operands import operands_of
from unrace.checker.judging.dataflow.recording import Ran, Recorder
from unrace.checker.judging.dataflow.replay import Place, Step
from unrace.checker.judging.dataflow.transfers import Transfers
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Party, Run
from unrace.ir import ops
from unrace.ir.operands import Address, Location, Scalar, names_in
from unrace.ir.ops import Op
from unrace.model.threads import from_members, members
from unrace.ordering.events import Access

_MAX_SOURCES = SURE - 2
_STEER = ("and", "or", "shl", "shr", "prmt", "bfe", "bfi")


class Reach(NamedTuple):
    """The value that `read` took gets to `use`, as `what`: surely, or only perhaps."""

    read: Party
    use: Party
    what: str
    is_sure: bool
    run: Run


class Followed(NamedTuple):
    """The worst reach for each line that reads. Where two meet in one value, only one of them is there."""

    reaches: dict[Location, Reach]
    is_whole: bool


class Taint(Transfers):
    """`sources` gives the mark of each read. A subclass says which bytes of it get that."""

    def __init__(
        self, kernel: Kernel, dependences: Dependences, sources: dict[Op, int], blank: int = 0
    ) -> None:
        super().__init__(kernel, dependences, Marks(), blank)
        self.sources = sources
        self.reads: dict[int, Party] = {}
        self.reaches: dict[tuple[int, bool], Reach] = {}

    def step(self, ran: Ran, accesses: list[Access]) -> None:
        op, registers = ran.origin, self.registers[ran.cta]
        names, touches_chip = self.dependences.involves(op)
        if not names.isdisjoint(registers):
            self._check_uses(ran)
        elif op not in self.sources and (not touches_chip or self._are_clear(accesses)):
            return
        super().step(ran, accesses)
        for name in op.results:
            if name in registers and not registers[name].any():
                del registers[name]

    def assign(self, ran: Ran, name: str, value: Array) -> None:
        registers = self.registers[ran.cta]
        choosers = [registers[each] for each in self.dependences.choosers(ran.origin) if each in registers]
        if ran.guard_is_open and ran.origin.guard in registers:
            choosers.append(registers[ran.origin.guard])
        super().assign(ran, name, self.domain.combine(value, *choosers) if choosers else value)

    def unfollowed(self, ran: Ran, like: Array) -> Array:
        return np.zeros_like(like[:1])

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

    def _are_clear(self, accesses: list[Access]) -> bool:
        return bool(accesses) and all(map(self.memories.is_clear, accesses))

    def _check_uses(self, ran: Ran) -> None:
        registers = self.registers[ran.cta]
        for name, what in self._uses(ran.origin).items():
            if name in registers and self.known(ran, name) is None:
                threads = members(ran.mask)
                self._reached(ran, threads, greatest(registers[name])[0, threads], what)

    def _uses(self, op: Op) -> dict[str, str]:
        if self.dependences.only_chooses(op) or self.dependences.choosers(op):
            return {}
        uses = {
            name: "an address" for each in op.inputs if isinstance(each, Address) for name in names_in(each)
        }
        if op.results and not isinstance(op, ops.NamedBarrier | ops.Atomic):
            return uses
        moves_data = self.dependences.writes_chip(op) or isinstance(op, ops.MemoryOp | ops.FragmentTransfer)
        return dict.fromkeys([op.guard or "", *op.sources * (not moves_data)], "a branch") | uses

    def _reached(self, ran: Ran, threads: Array, marks: Array, what: str) -> None:
        is_run = what == "a branch" or not (ran.maybe or ran.guard_is_open)
        for mark in set(marks.tolist()) - {0}:
            if read := self.reads.get(mark & ~SURE):
                is_sure = bool(mark & SURE) and is_run and not self.run.doubtful
                use = Party(ran.origin, ran.cta, from_members(threads[marks == mark]))
                self.reaches.setdefault((mark & ~SURE, is_sure), Reach(read, use, what, is_sure, self.run))


def follow(dependences: Dependences, reads: list[Op], taint: Callable[[dict[Op, int]], Taint]) -> Followed:
    """In every CTA, and on every path."""
    kernel = dependences.kernel
    watched = dependences.fed_by(reads) | set(filter(dependences.is_local_store, kernel.program.body))
    marked = {name for op in watched for name in op.results}
    # Whatever else writes one of those registers wipes its mark.
    watched |= {op for name in marked for op in kernel.program.written_by(name)}
    runs = Recorder(kernel, watched, cache(lambda op: _asking(op, marked))).grid()
    lines = list(dict.fromkeys(op.location for op in reads))
    found: dict[Location, Reach] = {}
    for start in range(0, len(lines), _MAX_SOURCES):
        marks = {line: index for index, line in enumerate(lines[start : start + _MAX_SOURCES], 1)}
        for run in {tuple(run.trace.chunks): run for run in reversed(runs)}.values():
            replay = taint({op: marks[op.location] for op in reads if op.location in marks})
            replay.follow(run, watched)
            for reach in replay.reaches.values():
                line = reach.read.instruction.location
                if line not in found or reach.is_sure > found[line].is_sure:
                    found[line] = reach
    return Followed(found, all(run.trace.finished for run in runs))


def _asking(op: Op, marked: set[str]) -> Iterable[Scalar]:
    """What decides where the data goes."""
    operands = operands_of(op)
    match op:
        case ops.Compute(ops.Operation("selp")):
            return operands[2:]
        case ops.Compute(operation) if operation.name in _STEER:
            return [name for name in operands if name not in marked]
        case ops.Exchange(kind="shuffle") | ops.LaneRead():
            return operands[1:]
        case ops.AsyncCopy() | ops.TensorMma():
            return operands
        case ops.WarpgroupMma():
            return operands[:1]
    return operands[: any(isinstance(operand, Address) for operand in op.inputs)]
