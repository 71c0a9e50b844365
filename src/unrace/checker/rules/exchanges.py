"""Values that the threads of a warp exchange (PTX ISA 9.7.9.6 and 9.7.13.9 to 14).

They are computed only where the slice needs them. A vote or a broadcast of unknown data is still unknown, but
is known to be the same across the warp.

It can miss: activemask is taken to see every thread that took the same branches, which is not promised.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from unrace.checker.bounds.formulas import from_any_thread
from unrace.checker.rules.convergence.member_masks import Meetings
from unrace.checker.rules.functions import integer_function
from unrace.checker.rules.registers import lower_opaque
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Array, Pool, Sameness, Unknown, Value, sameness_of
from unrace.hardware.warp import elected_lane, source_lanes
from unrace.ir import ops
from unrace.model.threads import WARP, WARP_MASK


def lower_exchange(lowering: Lowering, op: ops.Exchange) -> None:
    if op.operation and op.operation.types == ("f32",):
        lower_opaque(lowering, op)
        return
    pool = lowering.pool
    function: Callable[..., tuple[Value, ...]] = getattr(_Warps(pool, lowering.kernel.threads, op), op.kind)
    members = WARP_MASK if op.members is None else op.members
    slots = [lowering.read(operand) for operand in (*op.arguments, members)]
    if op.kind == "active_mask":
        lowering.machine.assume("activemask sees every thread that took the same branches")
    lowering.machine.unit(Meetings).valued.add(op)
    table = pool.memo((op.kind, op.mode, op.operation), lambda: function)
    lowering.define_each(op.destinations, table, LANES, *slots)


class _Warps:
    """Each method takes the running lanes and an instruction's operands, and gives its results."""

    def __init__(self, pool: Pool, threads: int, op: ops.Exchange) -> None:
        self.pool, self.mode, self.operation = pool, op.mode, op.operation
        self.own_lane = pool.of(np.arange(threads)[None, :] % WARP)

    def active_mask(self, lanes: Lanes, _: Value) -> tuple[Value]:
        return (self._ballot(lanes.predicate),)

    def elect(self, _: Lanes, members: Value) -> tuple[Value, Value]:
        leader = self.pool.apply(elected_lane, members)
        return leader, self.pool.apply(operator.eq, leader, self.own_lane)

    def shuffle(self, _: Lanes, value: Value, lane: Value, clamp: Value, __: Value) -> tuple[Value, Value]:
        source = self.pool.apply(functools.partial(source_lanes, self.mode), self.own_lane, lane, clamp)
        valid = self.pool.apply(lambda at: at < WARP, source)
        if sameness_of(value) >= Sameness.WARP:
            return value, valid
        if isinstance(value, Unknown) and value.formula and not value.bits:
            return from_any_thread([value], min(sameness_of(source), Sameness.WARP)), valid
        if isinstance(value, Unknown) and sameness_of(source) >= Sameness.WARP:
            return self.pool.with_sameness[value, Sameness.WARP], valid
        return self.pool.apply(from_lanes, value, source, self.own_lane), valid

    def vote(self, lanes: Lanes, predicate: Value, members: Value) -> tuple[Value]:
        voters = self.pool.apply(operator.and_, self._ballot(lanes.predicate), members)
        if isinstance(predicate, Unknown):
            return (self._for_warp(predicate, voters),)
        outcomes: dict[str, Callable[[Any, Any], Any]] = {
            "ballot": lambda yes, voters: yes & voters,
            "any": lambda yes, voters: yes & voters != 0,
            "all": lambda yes, voters: yes & voters == voters,
            "uni": lambda yes, voters: (yes & voters == 0) | (yes & voters == voters),
        }
        return (self.pool.apply(outcomes[self.mode], self._ballot(predicate), voters),)

    def match(self, lanes: Lanes, value: Value, members: Value) -> tuple[Value, Value]:
        voters = self.pool.apply(operator.and_, self._ballot(lanes.predicate), members)

        def equal_lanes(values: Any, mask: Any, lane: Array) -> Any:
            return (
                sum((from_lanes(values, at, lane) == values).astype(np.uint64) << at for at in range(WARP))
                & mask
            )

        same = self.pool.apply(equal_lanes, value, voters, self.own_lane)
        everyone = self.pool.apply(operator.eq, same, voters)
        return self.pool.choose(everyone, same, 0) if self.mode == "all" else same, everyone

    def reduce(self, lanes: Lanes, value: Value, members: Value) -> tuple[Value]:
        voters = self.pool.apply(operator.and_, self._ballot(lanes.predicate), members)
        if isinstance(value, Unknown):
            return (self._for_warp(value, voters),)
        combine = self.operation and integer_function(self.operation)
        assert combine

        def total(values: Any, mask: Any, lane: Array) -> Any:
            def take(so_far: Any, step: int) -> Any:
                at = lane + step & WARP - 1
                return np.where(
                    np.asarray(mask, np.uint64) >> at & 1,
                    combine(so_far, from_lanes(values, at, lane)),
                    so_far,
                )

            return functools.reduce(take, range(1, WARP), from_lanes(values, lane, lane))

        return (self.pool.apply(total, value, voters, self.own_lane),)

    def _for_warp(self, value: Unknown, voters: Value) -> Unknown:
        return Unknown(value.sources, min(max(value.sameness, Sameness.WARP), sameness_of(voters)))

    def _ballot(self, predicate: Value) -> Value:
        def ballot(flags: Any, lane: Any) -> Any:
            lane = np.atleast_2d(np.asarray(lane, np.uint64))
            sums = np.add.reduceat((flags & 1) << lane, np.arange(0, lane.shape[1], WARP), axis=1)
            return np.repeat(sums, WARP, axis=1)[:, : lane.shape[1]]

        return self.pool.apply(ballot, predicate, self.own_lane)


def from_lanes(values: Any, source: Any, lane: Any) -> Array:
    """Each thread gets the value of lane `source` of its own warp."""
    thread = np.arange(np.size(lane))[None, :]
    source = np.minimum(thread // WARP * WARP + np.asarray(source).astype(np.int64) % WARP, thread.size - 1)
    values, source = np.broadcast_arrays(np.asarray(values, np.uint64), source)
    return np.take_along_axis(values, source, axis=1)
