"""Recognises an MMA that reads past a short A tile, into rows whose results nobody takes.

An MMA has at least 64 rows (PTX ISA 9.7.15.2), so a kernel with fewer lets it read whatever lies after the
tile. Those rows race with the neighbouring buffer's writes, and do no harm. It can miss a result that leaves
its warp by a barrier's reduction.
"""

import numpy as np

from unrace.checker.judging.cases import Case, Evidence
from unrace.checker.judging.tolerances.occurrences import traces_of
from unrace.hardware.tensor_memory import LANES
from unrace.ir import ops
from unrace.model.threads import WARP, Indices, members, rounded_out
from unrace.ordering.events import Access, Done, Role, Space
from unrace.ordering.trace import Trace, distinct_events

_FROM_REGISTERS = (
    ops.MemoryOp,
    ops.RemoteStore,
    ops.MatrixTransfer,
    ops.FragmentTransfer,
    ops.TensorTransfer,
)


def only_unused_rows(case: Case) -> bool:
    read, write = (case.second, case.first) if case.first.kind.writes else (case.first, case.second)
    rows = read.pattern.rows
    if read.kind.writes or rows is None:
        return False
    pieces, _ = read.pattern.overlapping_pieces(write.pattern, write.base - read.base)
    accesses = case.evidence.once(_data_accesses, *traces_of(case))
    used = _used_lanes(accesses, read) if read.kind.done == Done.PIPE else _used_threads(case, accesses, read)
    return used is not None and len(used) > 0 and not np.isin(rows[pieces], used).any()


def _used_lanes(accesses: list[Access], read: Access) -> Indices:
    """The lanes of tensor memory that are ever loaded."""
    loads = [a for a in accesses if a.kind.done == Done.TENSOR_LOAD and a.owner == read.owner]
    firsts = {start % LANES for load in loads for start in (load.pattern.starts + load.base).tolist()}
    return np.array([lane for first in firsts for lane in range(first, first + loads[0].pattern.size)])


def _used_threads(case: Case, accesses: list[Access], read: Access) -> Indices | None:
    """The warps that can pass a result on. One that never writes memory cannot."""
    kernel = case.evidence.kernel
    if any(
        writes
        and not isinstance(kernel.program.body[at], ops.BulkCopy | ops.TensorMapEdit | ops.TensorMapPublish)
        for at, _, writes in kernel.pointers.global_accesses
    ):
        return None
    writers = 0
    for access in accesses:
        if access.cta == read.cta and access.kind.writes and isinstance(access.origin, _FROM_REGISTERS):
            writers |= access.mask
    return members(rounded_out(writers, WARP))


def _data_accesses(_: Evidence, *traces: Trace) -> list[Access]:
    accesses = (event for event in distinct_events(list(traces)) if isinstance(event, Access))
    return [
        access for access in accesses if access.kind.role == Role.DATA and access.kind.space <= Space.TENSOR
    ]
