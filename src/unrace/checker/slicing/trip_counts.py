"""Clusters that differ only in how often they go round one loop, checked by one run of the longest.

A cluster that leaves is carried along: its registers are put by, and its global accesses masked. At the end
it stays in the class if all that it missed is a whole number of repeats of the same events, so that its
barriers stand where the run's do. Further repeats can only add order between what comes before the loop and
what comes after, so the shortest clusters are always run by themselves.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from unrace.checker.rules.memory.addressing import may_use
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Scheduler
from unrace.checker.simt.segments import Registers
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Value
from unrace.ir import ops

_TRIPS_TO_SETTLE, _LONGEST_PERIOD = 4, 12
# What these leave behind is all in registers, in events, or in the phase of an mbarrier.
_REPEATABLE = (
    *(ops.Compute, ops.Move, ops.Exchange, ops.Branch, ops.Hint, ops.Opaque, ops.Commit, ops.Drain),
    *(ops.NamedBarrier, ops.WarpBarrier, ops.MbarrierArrive, ops.MbarrierWait, ops.TensorCommit),
    *(ops.MemoryFence, ops.AsyncProxyFence, ops.WarpgroupFence, ops.AsyncCopy, ops.CopyArrive),
    *(ops.MatrixTransfer, ops.FragmentTransfer, ops.Transpose, ops.TensorTransfer, ops.TensorCopy),
    *(ops.WarpMma, ops.WarpgroupMma, ops.TensorMma),
)


def is_repeatable(lowering: Lowering, op: ops.Op) -> bool:
    if isinstance(op, ops.Store):
        may_keep_a_pointer = op.element_bytes == 8 and may_use(lowering, op, "global")
        return op.order is ops.Order.WEAK and not may_keep_a_pointer and not may_use(lowering, op, "local")
    if isinstance(op, ops.MemoryOp):
        return op.order is ops.Order.WEAK or not op.results
    return isinstance(op, _REPEATABLE)


class Leavers:
    """One stay in the loop. `slots` are the registers that are read after it."""

    def __init__(self, machine: Machine, slots: list[int]) -> None:
        self.machine, self.slots, self.scheduler = machine, slots, machine.unit(Scheduler)
        self.left_after = np.zeros(len(machine.group.alive), np.int64)  # trips; 0 while inside
        self.kept: dict[int, Value] = {}
        self.trip_ends: list[int] = []  # in the trace
        self.at_start = self._other_state()

    def go_round(self, registers: Registers, stays: NDArray[np.bool_]) -> bool:
        """Whether some cluster does."""
        machine, group, pool = self.machine, self.machine.group, self.machine.pool
        machine.run.trace.cut()
        self.trip_ends.append(len(machine.run.trace.chunks))
        inside = group.alive & (self.left_after == 0)
        if not (inside & stays).any():
            return False
        if (leaves := inside & ~stays).any():
            self.left_after[leaves] = len(self.trip_ends)
            leaving = pool.of(leaves[:, None])
            for slot in self.slots:
                value: Value = registers[slot]
                self.kept[slot] = pool.choose(leaving, value, self.kept.get(slot, value))
            machine.clusters_guard = pool.of(self.left_after[:, None] == 0)
            if leaves[group.row]:
                machine.take_as_example(int((inside & stays).argmax()))
        return True

    def leave(self, registers: Registers) -> bool:
        """Whether any cluster that left early is covered."""
        machine, trips, has_left = self.machine, len(self.trip_ends), self.left_after > 0
        # Two periods flip every mbarrier an even number of times.
        cycle = 2 * self._period() if self._other_state() == self.at_start else trips
        is_covered = (self.left_after > _TRIPS_TO_SETTLE + cycle) & ((trips - self.left_after) % cycle == 0)
        machine.group.alive &= is_covered | ~has_left
        machine.clusters_guard, is_covered = 1, is_covered & machine.group.alive
        for slot, value in self.kept.items() if is_covered.any() else ():
            registers[slot] = machine.pool.choose(
                machine.pool.of(is_covered[:, None]), value, registers[slot]
            )
        return bool(is_covered.any())

    def give_up(self) -> None:
        self.machine.group.alive &= self.left_after == 0
        self.machine.clusters_guard = 1

    def _period(self) -> int:
        chunks, ends = self.machine.run.trace.chunks, self.trip_ends[_TRIPS_TO_SETTLE:]
        trips = [chunks[start:end] for start, end in pairwise(ends)]
        periods = (each for each in range(1, _LONGEST_PERIOD + 1) if trips[each:] == trips[:-each])
        return next(periods, len(self.trip_ends))

    def _other_state(self) -> tuple[int, int]:
        return self.scheduler.changes, len(self.machine.run.guessed)
