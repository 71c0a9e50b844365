"""mbarriers (PTX ISA 9.7.13.15). An arrival's state holds the phase, and above it the pending count."""

import numpy as np

from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Patience, Registers, Signal, Step, Strand
from unrace.executor.simt.wave import Wave
from unrace.executor.steps.addressing import Issuers, Who, in_shared
from unrace.executor.stops import Fault
from unrace.hardware.mbarrier import MAX_COUNT, Mbarrier
from unrace.ir import ops
from unrace.ir.arithmetic.lanes import U32, Lanes
from unrace.model.targets import RANK_SHIFT, SHARED_START

_BYTES = 8


class Mbarriers:
    """By the number of their 8-byte cell in the wave's shared memory. `parities` is -1 where there
    is none.
    """

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.objects: dict[int, Mbarrier] = {}
        self.parities = np.full(wave.shared.cells(_BYTES).shape, -1, np.int8)

    def at(self, cell: int) -> Mbarrier:
        if cell not in self.objects:
            raise Fault(f"{self.describe(cell)} is not initialised")
        return self.objects[cell]

    def describe(self, cell: int) -> str:
        row, offset = divmod(cell * _BYTES, self.wave.shared.pitch)
        return f"the mbarrier at byte {offset - SHARED_START} of {self.wave.name_of(row)}"

    def contribute(
        self, cells: Lanes, arrivals: Lanes = 0, expects: Lanes = 0, lands: Lanes = 0, *, drops: bool = False
    ) -> Lanes:
        """Each is a flat array, or one number for all. Gives the state that each contribution found."""
        table = np.empty((4, len(cells)), np.int64)
        table[0], table[1], table[2], table[3] = cells, arrivals, expects, lands
        starts = [0, *(np.flatnonzero((table[:, 1:] != table[:, :-1]).any(axis=0)) + 1).tolist()]
        states = np.empty(len(cells), np.uint64)
        runs = zip(starts, [*starts[1:], len(cells)], table[:, starts].T.tolist(), strict=True)
        for start, stop, (cell, count, expected, landed) in runs:
            barrier = self.at(cell)
            while start < stop:  # threads that do the same act as one, up to the end of a phase
                together = min(stop - start, barrier.pending // count) if count and not landed else 1
                if not together:
                    raise Fault(f"{self.describe(cell)} gets more arrivals than its phase expects")
                states[start : start + together] = barrier.pending << 32 | barrier.phase
                barrier.expected -= together * count * drops
                if barrier.contribute(None, together * count, together * expected, together * landed):
                    barrier.flip()
                    self.parities[cell] = barrier.phase & 1
                start += together
        self.wave.grid.news += 1
        return states


def cells_of(who: Who, address: Lanes, *, peers: bool = True) -> Lanes:
    return in_shared(who, address.astype(U32, copy=False), _BYTES, peers=peers).index


def signal(wave: Wave, rows: Lanes, address: Lanes, *, arrivals: int = 0, lands: Lanes = 0) -> None:
    """For asynchronous work that these rows issued. Each address is a cluster address."""
    wave.unit(Mbarriers).contribute(cells_of(Issuers(wave, rows), address), arrivals, 0, lands)


def in_rank(address: Lanes, rank: Lanes) -> Lanes:
    """The same place in another CTA of the cluster."""
    return address & (1 << RANK_SHIFT) - 1 | np.asarray(rank, U32) << RANK_SHIFT


def initialise(op: ops.MbarrierInit, operands: Operands) -> Step:
    address, count = operands.reader(op.barrier, U32), operands.reader(op.count, U32)

    def run(strand: Strand, registers: Registers) -> None:
        barriers = strand.wave.unit(Mbarriers)
        _, cells, counts = strand.active(cells_of(strand, address(registers), peers=False), count(registers))
        for cell, expected in zip(cells.tolist(), counts.tolist(), strict=True):
            if not 1 <= expected <= MAX_COUNT:
                raise Fault(f"an mbarrier cannot expect {expected} arrivals")
            barriers.objects[cell] = Mbarrier(expected, expected)
        barriers.parities[cells] = 0

    return run


def invalidate(op: ops.MbarrierInvalidate, operands: Operands) -> Step:
    address = operands.reader(op.barrier, U32)

    def run(strand: Strand, registers: Registers) -> None:
        barriers = strand.wave.unit(Mbarriers)
        cells = strand.active(cells_of(strand, address(registers), peers=False))[1]
        for cell in cells.tolist():
            barriers.objects.pop(cell, None)
        barriers.parities[cells] = -1

    return run


def arrive(op: ops.MbarrierArrive, operands: Operands) -> Step:
    address = operands.reader(op.barrier, U32)
    numbers = [operands.reader(operand, U32) for operand in (op.arrivals, op.expects, op.lands)]
    target = operands.target(op.state) if operands.wanted else None

    def run(strand: Strand, registers: Registers) -> None:
        cells = cells_of(strand, address(registers), peers=op.reaches_peers)
        _, *columns = strand.active(cells, *(read(registers) for read in numbers))
        states = strand.wave.unit(Mbarriers).contribute(*columns, drops=op.drops)
        if target:
            registers[target] = np.zeros(strand.shape, np.uint64)
            registers[target][strand.own()] = states

    return run


def arrive_after_copies(op: ops.CopyArrive, operands: Operands) -> Step | list[Step]:
    """Unless it `counts`, it first adds the arrival that it will make."""
    address = operands.reader(op.barrier, U32)

    def cells(strand: Strand, registers: Registers) -> Lanes:
        return strand.active(cells_of(strand, address(registers), peers=False))[1]

    def announce(strand: Strand, registers: Registers) -> None:
        for cell, count in zip(*np.unique(cells(strand, registers), return_counts=True), strict=True):
            strand.wave.unit(Mbarriers).at(int(cell)).pending += int(count)

    def run(strand: Strand, registers: Registers) -> None:
        strand.wave.unit(Mbarriers).contribute(cells(strand, registers), 1)

    return run if op.counts else [announce, run]


def wait(op: ops.MbarrierWait, operands: Operands) -> Step:
    """It gives false only when nothing else can run."""
    address, phase = operands.reader(op.barrier, U32), operands.reader(op.phase, U32)
    target = operands.target(op.result)

    def run(strand: Strand, registers: Registers) -> Signal | None:
        barriers, cells = strand.wave.unit(Mbarriers), cells_of(strand, address(registers), peers=False)
        passes = barriers.parities.take(cells) == ~phase(registers) & 1

        def awaited() -> str:
            cell = strand.first(cells, ~passes)
            problem = (
                barriers.objects[cell].shortfall() if cell in barriers.objects else "it is not initialised"
            )
            return f"on {barriers.describe(cell)}: {problem}"

        if strand.wait_for(passes, awaited, Patience.TIMES_OUT):
            return Signal.BLOCKED
        registers[target] = passes if np.count_nonzero(strand.among(~passes)) else np.True_
        return None

    return run
