"""Barriers of a warp, a CTA and a cluster (PTX ISA 9.7.13.1 to 9.7.13.3)."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Signal, Step, Strand
from unrace.executor.simt.wave import Wave
from unrace.executor.steps.exchanges import absent_lanes, ballot
from unrace.executor.stops import Fault
from unrace.hardware import named_barrier as hardware
from unrace.hardware.cluster_barrier import ClusterBarrier
from unrace.ir import ops
from unrace.ir.arithmetic.lanes import BOOL, U32, Lanes
from unrace.model.threads import WARP, WARP_MASK, from_flags, members, warps_of


def _thread_sets(flags: Lanes) -> Iterator[tuple[int, int]]:
    """Each row of an array over the wave that has a flag set, and its threads."""
    packed = np.packbits(flags, axis=1, bitorder="little")
    for row in np.flatnonzero(packed.any(axis=1)).tolist():
        yield row, int.from_bytes(packed[row].tobytes(), "little")


@dataclass
class _Round:
    """`coming` holds the threads whose warps have not arrived yet."""

    barrier: hardware.NamedBarrier = field(default_factory=hardware.NamedBarrier)
    threads: int = 0
    reduction: str | None = None
    coming: int = 0
    waiters: int = 0


class _NamedBarriers:
    """`rounds` has the open ones, by number and then by row. `votes` holds a thread's vote, then
    its result.
    """

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.rounds: dict[int, dict[int, _Round]] = defaultdict(dict)
        self.waiting = np.zeros(wave.live.shape, bool)
        self.waiters = 0
        self.votes = np.zeros(wave.live.shape, np.uint32)
        wave.on_exit.append(self._after_exit)

    def arrive(self, op: ops.NamedBarrier, flags: Lanes, number: int, threads: int) -> None:
        if op.waits:
            self.waiting |= flags
        for row, arriving in _thread_sets(flags):
            current = self.rounds[number].setdefault(row, _Round())
            if problem := current.barrier.disagreement(
                threads, self.wave.grid.width, reduces=bool(op.reduction)
            ):
                raise Fault(problem)
            current.threads, current.reduction = threads, op.reduction
            current.coming |= arriving
            current.waiters |= arriving * op.waits
            self.waiters += arriving.bit_count() * op.waits
            self._advance(number, row)

    def _advance(self, number: int, row: int) -> None:
        current, live = self.rounds[number][row], from_flags(self.wave.live[row])
        barrier = current.barrier
        self._end_if_full(current, row, live)
        for warp in warps_of(current.coming):
            lanes = live & WARP_MASK << warp * WARP
            if current.coming & lanes == lanes:
                current.coming ^= lanes
                barrier.arrive(lanes, current.threads, reduces=bool(current.reduction))
                self._end_if_full(current, row, live)
        if not (barrier.warps or current.coming):
            del self.rounds[number][row]

    def _end_if_full(self, current: _Round, row: int, live: int) -> None:
        if current.barrier.is_full(live):
            released = current.waiters & current.barrier.present
            threads = members(released)
            if current.reduction:
                votes = self.votes[row]
                votes[threads] = hardware.reduced(current.reduction, int(votes[threads].sum()), len(threads))
            self.waiting[row, threads] = False
            self.waiters -= len(threads)
            current.waiters ^= released
            current.barrier.end_round()

    def _after_exit(self, rows: Lanes) -> None:
        for number, by_row in self.rounds.items():
            for row in by_row.keys() & set(rows.tolist()):
                self._advance(number, row)

    def is_whole_round(self, strand: Strand, number: int, threads: int) -> bool:
        """Whether, in each of its CTAs, the strand is all that a round needs."""
        wave = self.wave
        if self.rounds[number]:
            return False
        if not threads and len(wave.strands) == 1:
            return True
        if strand.mask is None:
            return strand.shape[1] == (threads or wave.grid.width)
        counts = strand.own().sum(axis=1)
        if threads:
            return absent_lanes(strand) is None and not np.count_nonzero((counts != 0) & (counts != threads))
        return not np.count_nonzero((counts != 0) & (counts != wave.live[strand.rows].sum(axis=1)))


def named_barrier(op: ops.NamedBarrier, operands: Operands) -> list[Step]:
    read_number, read_threads = operands.reader(op.number, U32), operands.reader(op.threads, U32)
    read_vote, target = operands.reader(op.vote, BOOL), operands.target(op.result)

    def arrive(strand: Strand, registers: Registers) -> None:
        barriers = strand.wave.unit(_NamedBarriers)
        numbers, counts = read_number(registers), read_threads(registers)
        varies = numbers.ndim or counts.ndim
        pairs = (
            [pair for _, pair in strand.alike(numbers, counts)] if varies else [[int(numbers), int(counts)]]
        )
        for number, threads in pairs:
            if problem := hardware.operand_problem(number, threads, waits=op.waits):
                raise Fault(problem)
            if len(pairs) == 1 and not op.reduction and barriers.is_whole_round(strand, number, threads):
                return
            flags = strand.in_wave((numbers == number) & (counts == threads))
            if op.reduction:
                np.copyto(barriers.votes, strand.in_wave(read_vote(registers)), where=flags)
            barriers.arrive(op, flags, number, threads)

    def wait(strand: Strand, registers: Registers) -> Signal | None:
        barriers = strand.wave.unit(_NamedBarriers)
        if barriers.waiters and strand.wait_for(
            ~strand.window(barriers.waiting), lambda: f"at barrier {strand.first(read_number(registers))}"
        ):
            return Signal.BLOCKED
        if op.reduction:
            registers[target] = strand.window(barriers.votes).astype(U32 if op.reduction == "popc" else BOOL)
        return None

    return [arrive, wait] if op.waits else [arrive]


class _WarpBarriers:
    """Lanes can meet at different bar.warp.sync instructions, so who is waiting is kept for the wave."""

    def __init__(self, wave: Wave) -> None:
        self.waiting, self.released = np.zeros((2, *wave.live.shape), bool)


def warp_barrier(op: ops.WarpBarrier, operands: Operands) -> Step:
    read_members = operands.reader(op.members, U32)

    def run(strand: Strand, registers: Registers) -> Signal | None:
        state = strand.wave.unit(_WarpBarriers)
        if absent_lanes(strand) is None and not np.count_nonzero(state.waiting):
            return None
        own, named = strand.in_wave(), read_members(registers)
        state.waiting |= own
        here = state.waiting & ~state.released
        met = strand.among(ballot(strand.window(strand.wave.live > here)) & named == 0) & strand.window(here)
        going = np.bitwise_or.reduce((named * met).reshape(len(met), -1, WARP), axis=2).repeat(WARP, axis=1)
        state.released[strand.column, strand.threads] |= (
            going >> strand.threads % WARP & 1 != 0
        ) & strand.window(here)
        if strand.wait_for(strand.window(state.released), lambda: "for the rest of its member mask"):
            return Signal.BLOCKED
        state.waiting &= ~own
        state.released &= ~own
        return None

    return run


class _ClusterBarriers:
    def __init__(self, wave: Wave) -> None:
        self.wave, self.size = wave, wave.grid.cluster_size
        self.barriers = [ClusterBarrier(self.size) for _ in range(wave.size // self.size)]
        wave.on_exit.append(self.end_full_rounds)

    def end_full_rounds(self, rows: Lanes) -> None:
        for cluster in set((rows // self.size).tolist()):
            live = self.wave.live[cluster * self.size :][: self.size]
            self.barriers[cluster].end_round_if_full([from_flags(flags) for flags in live])


def cluster_arrive(op: ops.ClusterArrive, operands: Operands) -> Step:
    def run(strand: Strand, registers: Registers) -> None:
        state = strand.wave.unit(_ClusterBarriers)
        for row, threads in _thread_sets(strand.in_wave()):
            barrier, rank = state.barriers[row // state.size], row % state.size
            if barrier.arriving_twice(rank, threads):
                raise Fault(f"threads of {strand.wave.name_of(row)} arrive twice with no wait between")
            barrier.arrive(rank, threads)
        state.end_full_rounds(strand.rows)

    return run


def cluster_wait(op: ops.ClusterWait, operands: Operands) -> Step:
    def run(strand: Strand, registers: Registers) -> Signal | None:
        state, ready = strand.wave.unit(_ClusterBarriers), np.zeros(strand.wave.live.shape, bool)
        sets = [(row, *divmod(row, state.size), threads) for row, threads in _thread_sets(strand.in_wave())]
        for row, cluster, rank, _ in sets:
            ready[row, members(state.barriers[cluster].may_pass[rank])] = True
        if strand.wait_for(strand.window(ready), lambda: "at the cluster's barrier"):
            return Signal.BLOCKED
        for _, cluster, rank, threads in sets:
            state.barriers[cluster].wait(rank, threads)
        return None

    return run
