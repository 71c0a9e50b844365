"""Recognises an MMA that reads past a short A tile, into rows whose results nobody takes.

An MMA has at least 64 rows, so a kernel with fewer lets it read whatever lies after the tile. Those rows race
with the neighbouring buffer's writes, and do no harm.
"""

from functools import cache

import numpy as np

from unrace.checker.kernel import Kernel
from unrace.hardware.tensor_memory import LANES
from unrace.model.threads import WARP, Indices, members, rounded_out
from unrace.ordering.events import Access, Done, Role, Space
from unrace.ordering.faults import Fault
from unrace.ordering.trace import Trace, distinct_events


class UnusedRows:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._accesses = cache(_data_accesses)

    def cover(self, fault: Fault, first: Access, second: Access) -> bool:
        """Whether only such rows take part in the fault."""
        read, write = (second, first) if first.kind.writes else (first, second)
        rows = read.pattern.rows
        if read.kind.writes or rows is None:
            return False
        pieces, _ = read.pattern.overlapping_pieces(write.pattern, write.base - read.base)
        used = (
            self._used_lanes(fault.trace, read)
            if read.kind.done == Done.PIPE
            else self._used_threads(fault.trace, read)
        )
        return used is not None and len(used) > 0 and not np.isin(rows[pieces], used).any()

    def _used_lanes(self, trace: Trace, read: Access) -> Indices:
        """The lanes of tensor memory that are ever loaded."""
        loads = [
            a for a in self._accesses(trace) if a.kind.done == Done.TENSOR_LOAD and a.owner == read.owner
        ]
        firsts = {start % LANES for load in loads for start in (load.pattern.starts + load.base).tolist()}
        return np.array([lane for first in firsts for lane in range(first, first + loads[0].pattern.size)])

    def _used_threads(self, trace: Trace, read: Access) -> Indices | None:
        """The warps that can pass a result on. One that never writes memory cannot."""
        body = self.kernel.program.body
        if any(
            writes and body[at].parts[0] not in ("cp", "tensormap")
            for at, _, writes in self.kernel.pointers.global_accesses
        ):
            return None
        writers = 0
        for access in self._accesses(trace):
            if access.cta == read.cta and access.kind.writes and access.kind.done == Done.AT_ONCE:
                writers |= access.mask
        return members(rounded_out(writers, WARP))


def _data_accesses(trace: Trace) -> list[Access]:
    accesses = (event for event in distinct_events([trace]) if isinstance(event, Access))
    return [
        access for access in accesses if access.kind.role == Role.DATA and access.kind.space <= Space.TENSOR
    ]
