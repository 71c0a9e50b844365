"""Accesses whose address depends on unknown data: each thread may touch any place that its span allows.

Rule: such an access is safe for all data if every place lies in its array and no place can race. Where a
place lies outside, real data may never go there, so that is a gap and not an error.
"""

import numpy as np

from unrace.checker.bounds.evaluation import Evaluation
from unrace.checker.bounds.guards import Guards
from unrace.checker.bounds.spans import Span, clipped
from unrace.checker.outcomes import Widen
from unrace.checker.rules.memory.arrays import Array
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine, in_threads
from unrace.checker.values import Unknown
from unrace.footprints.patterns import Pattern
from unrace.ir.ops import Op
from unrace.model.threads import Indices

# Past this many pairs of pieces, the gaps between a thread's places are filled in.
_MAX_PAIRS = 1 << 22


class Scatter(Pattern):
    """Every place that each thread may touch, of which there are `places` in all.

    If `free`, data can send each thread to any of its places. Tickets from a `counter` pick places
    that are `step` apart. `is_sure` says that the threads do run it.
    """

    def __init__(self, span: Span, lanes: Lanes, access_bytes: int) -> None:
        threads, starts, size = _pieces(span, lanes, access_bytes)
        self.base = int(starts.min())
        super().__init__(threads, starts - self.base, size)
        self.access_bytes, self.step, self.is_sure = access_bytes, span.step, not lanes.maybe
        self.free = span.free and (size == access_bytes or span.step <= access_bytes)
        self.counter = span.counter if span.offsets == 0 else None

    @property
    def places(self) -> int:
        return self.bits.bit_count() // self.access_bytes


def reach_of(machine: Machine, op: Op, lanes: Lanes, address: Unknown, offset: int) -> Span:
    """Of the low 32 bits, which say where in shared or local memory it is."""
    machine.ask_for(address)
    span = Evaluation(machine.pool, lanes.threads).typed(address, "s32").shifted(offset)
    if isinstance(offsets := machine.known(span.offsets, lanes, op, ""), int):
        return span._replace(origin=span.origin + offsets, offsets=0)
    in_lanes = np.isin(np.arange(machine.kernel.threads), lanes.threads)
    return span._replace(offsets=machine.pool.of(offsets.array * in_lanes))


def stays_within(
    machine: Machine, op: Op, address: Unknown, span: Span, size: int, arrays: list[Array], what: str
) -> bool:
    """Records a gap if it may not, unless a wider slice could tell."""
    offsets = 0 if isinstance(span.offsets, int) else span.offsets.array[0].astype(np.int64)
    is_inside = any(each.start <= span.low and span.high + size <= each.end for each in arrays)
    alignment = min(size & -size, 16)
    if is_inside and not (span.origin | span.step) % alignment and not np.any(offsets % alignment):
        return True
    machine.unit(Guards).ask_for(op)
    if needs := frozenset[Op]().union(*(source.needs for source in address.sources)):
        raise Widen(needs)
    reason = machine.explain(address, what)
    if is_inside:
        reason += f", and may not be a multiple of {alignment}"
    elif span.high - span.low < 1 << 24:
        worst = span.low if span.low < arrays[0].start else span.high
        reason += (
            f", and some data takes it to {arrays[0].stray(worst, size, getattr(op, 'element_bytes', 1))}"
        )
    machine.gap(op, reason)
    return False


def _pieces(span: Span, lanes: Lanes, size: int) -> tuple[Indices, Indices, int]:
    """Their threads, addresses and size."""
    span = clipped(span, span.low, span.high)
    firsts = span.origin + in_threads(span.offsets, lanes).astype(np.int64)
    sharing = int(np.unique(firsts % (span.step or 1), return_counts=True)[1].max())
    length, threads = span.step * (span.choices - 1) + size, lanes.threads
    if span.step > size and span.choices * len(firsts) * sharing <= _MAX_PAIRS:
        starts = (firsts[:, None] + span.step * np.arange(span.choices)).ravel()
        inside = (span.low <= starts) & (starts <= span.high)
        if inside.any():
            return np.repeat(threads, span.choices)[inside], starts[inside], size
    length = min(length, span.high + size - span.low)
    return threads, np.clip(firsts, span.low, span.high + size - length), length
