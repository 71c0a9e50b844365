"""What the lanes of an AMD wave do together.

Rule: a wave's 64 lanes run each instruction at once (CDNA3 and CDNA4 guides, chapter 2), and its counters are
the wave's (4.4). So a lane can read another's register, and a wait by the wave informs them all.

It can miss: nothing. A value that is unknown in one lane is unknown in all.
"""

from functools import partial
from typing import Any

import numpy as np

from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Array, Pool, Sameness, Unknown, Value, sameness_of
from unrace.ir import ops
from unrace.ir.ops import WAVE
from unrace.ordering.events import Meet

# Only the low word of a shadow tells a mark, since a choice between it and a 32-bit value has 32 bits.
_MARK, _WORD = 0xDEAD_F0F0, 0xFFFF_FFFF


def lower_meet(lowering: Lowering, op: ops.WaveMeet) -> None:
    lowering.emit(lambda lanes: [] if lanes.maybe else [lowering.machine.event(Meet, op, lanes, True, WAVE)])


def lower_ballot(lowering: Lowering, op: ops.Ballot) -> None:
    table = lowering.pool.memo("wave ballot", lambda: partial(_ballot, lowering.pool, _threads(lowering)))
    lowering.define(op.destination, table, lowering.read(op.predicate))


def lower_lane_read(lowering: Lowering, op: ops.LaneRead) -> None:
    table = lowering.pool.memo("lane read", lambda: partial(_lane_read, lowering.pool, _threads(lowering)))
    lowering.define(op.destination, table, lowering.read(op.value), lowering.read(op.lane))


def lower_shadow(lowering: Lowering, op: ops.Shadow) -> None:
    table = lowering.pool.memo("shadow", lambda: lambda value: _MARK if isinstance(value, Unknown) else value)
    lowering.define(op.destination, table, lowering.read(op.value))


def lower_unshadow(lowering: Lowering, op: ops.Unshadow) -> None:
    machine, pool = lowering.machine, lowering.pool

    def recovered(lanes: Lanes, value: Value, shadow: Value, active: Value) -> Value:
        if not isinstance(value, Unknown) or isinstance(shadow, Unknown):
            return value
        reading = active.at_most if isinstance(active, Unknown) else active
        is_marked = pool.apply(
            lambda bits, reads: np.logical_and(bits & _WORD == _MARK, reads), shadow, reading
        )
        return value if machine.true_in[is_marked, lanes] else shadow

    slots = map(lowering.read, (*op.values, op.shadow, op.active))
    lowering.define(op.destinations[0], machine.shared_memo("unshadow", recovered), LANES, *slots)


def _threads(lowering: Lowering) -> Value:
    return lowering.pool.of(np.arange(lowering.kernel.threads)[None, :])


def _ballot(pool: Pool, thread: Value, predicate: Value) -> Value:
    if isinstance(predicate, Unknown):
        if predicate.at_least is not predicate.at_most:
            is_alone = getattr(thread, "array", np.zeros(1)).size <= WAVE
            return Unknown(
                predicate.sources, max(predicate.sameness, Sameness.CTA if is_alone else Sameness.WARP)
            )
        predicate = predicate.at_least
    if not getattr(predicate, "by_thread", False):
        return pool.choose(predicate, pool.apply(ballots, 1, thread), 0)
    return pool.apply(ballots, predicate, thread)


def _lane_read(pool: Pool, thread: Value, value: Value, lane: Value) -> Value:
    if sameness_of(value) == Sameness.CTA:
        return value
    if isinstance(value, Unknown):
        return Unknown(value.sources, min(Sameness.WARP, sameness_of(lane)))
    return pool.apply(from_lanes, value, lane, thread)


def ballots(flags: Any, thread: Any) -> Array:
    thread = np.atleast_2d(np.asarray(thread, np.uint64))
    sums = np.add.reduceat((flags & 1) << thread % WAVE, np.arange(0, thread.shape[1], WAVE), axis=1)
    return np.repeat(sums, WAVE, axis=1)[:, : thread.shape[1]]


def from_lanes(values: Any, lane: Any, thread: Any) -> Array:
    thread = np.atleast_2d(thread).astype(np.int64)
    source = np.minimum(thread // WAVE * WAVE + np.asarray(lane).astype(np.int64) % WAVE, thread.size - 1)
    values, source = np.broadcast_arrays(np.asarray(values, np.uint64), source)
    return np.take_along_axis(values, source, axis=1)
