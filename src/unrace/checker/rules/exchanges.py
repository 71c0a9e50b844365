"""Values that the threads of a warp exchange: shuffles, votes, elections and reductions."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from unrace.checker.rules.functions import integer_function
from unrace.checker.rules.registers import lower_opaque
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Array, Pool, Sameness, Unknown, Value, sameness_of
from unrace.ir.operands import items_of
from unrace.ir.ops import Op, Operation
from unrace.model.threads import WARP, WARP_MASK


def lower_exchange(lowering: Lowering, instruction: Op) -> None:
    name, pool, threads = instruction.parts[0], lowering.pool, lowering.kernel.threads
    targets, operands = items_of(instruction.operands[0]), instruction.operands[1:]
    if name == "redux" and instruction.parts[-1] == "f32":
        lower_opaque(lowering, instruction)
        return
    warp = _Warps(pool, threads, instruction.parts)
    function: Callable[..., tuple[Value, ...]] = getattr(warp, name)
    slots = [lowering.read(operand) for operand in operands]
    if name == "activemask":
        lowering.machine.assume("activemask sees every thread that took the same branches")
    whole_warp = name != "elect" and any(mask == WARP_MASK or mask == -1 for mask in operands[-1:])
    table = pool.memo((instruction.opcode, len(slots)), lambda: function)
    lowering.define_each(targets, table, LANES, *slots, collective=WARP if whole_warp else 0)


class _Warps:
    """Each method takes the running lanes and an instruction's operands, and gives its results."""

    def __init__(self, pool: Pool, threads: int, parts: tuple[str, ...]) -> None:
        self.pool, self.parts = pool, parts
        self.own_lane = pool.of(np.arange(threads)[None, :] % WARP)

    def activemask(self, lanes: Lanes) -> tuple[Value]:
        return (self._ballot(lanes.predicate),)

    def elect(self, _: Lanes, members: Value) -> tuple[Value, Value]:
        leader = self.pool.apply(lambda mask: np.bitwise_count(mask - 1 & ~mask & WARP_MASK), members)
        return leader, self.pool.apply(operator.eq, leader, self.own_lane)

    def shfl(self, _: Lanes, value: Value, lane: Value, clamp: Value, *__: Value) -> tuple[Value, Value]:
        source = self.pool.apply(partial(source_lanes, self.parts), self.own_lane, lane, clamp)
        valid = self.pool.apply(lambda at: at < WARP, source)
        if sameness_of(value) >= Sameness.WARP:
            return value, valid
        if isinstance(value, Unknown) and sameness_of(source) >= Sameness.WARP:
            return self.pool.with_sameness[value, Sameness.WARP], valid
        return self.pool.apply(_pick, value, source, self.own_lane), valid

    def vote(self, lanes: Lanes, predicate: Value, members: Value = WARP_MASK) -> tuple[Value]:
        voters = self.pool.apply(operator.and_, self._ballot(lanes.predicate), members)
        if isinstance(predicate, Unknown):
            return (self._for_warp(predicate, voters),)
        outcomes: dict[str, Callable[[Any, Any], Any]] = {
            "ballot": lambda yes, voters: yes & voters,
            "any": lambda yes, voters: yes & voters != 0,
            "all": lambda yes, voters: yes & voters == voters,
            "uni": lambda yes, voters: (yes & voters == 0) | (yes & voters == voters),
        }
        outcome = next(outcomes[part] for part in self.parts if part in outcomes)
        return (self.pool.apply(outcome, self._ballot(predicate), voters),)

    def match(self, lanes: Lanes, value: Value, members: Value) -> tuple[Value, Value]:
        voters = self.pool.apply(operator.and_, self._ballot(lanes.predicate), members)

        def equal_lanes(values: Any, mask: Any, lane: Array) -> Any:
            return (
                sum((_pick(values, at, lane) == values).astype(np.uint64) << at for at in range(WARP)) & mask
            )

        same = self.pool.apply(equal_lanes, value, voters, self.own_lane)
        everyone = self.pool.apply(operator.eq, same, voters)
        return self.pool.choose(everyone, same, 0) if "all" in self.parts else same, everyone

    def redux(self, lanes: Lanes, value: Value, members: Value) -> tuple[Value]:
        voters = self.pool.apply(operator.and_, self._ballot(lanes.predicate), members)
        if isinstance(value, Unknown):
            return (self._for_warp(value, voters),)
        combine = integer_function(Operation(self.parts[2], self.parts[3:]))
        assert combine

        def total(values: Any, mask: Any, lane: Array) -> Any:
            def take(so_far: Any, step: int) -> Any:
                at = lane + step & WARP - 1
                return np.where(
                    np.asarray(mask, np.uint64) >> at & 1, combine(so_far, _pick(values, at, lane)), so_far
                )

            return reduce(take, range(1, WARP), _pick(values, lane, lane))

        return (self.pool.apply(total, value, voters, self.own_lane),)

    def _for_warp(self, value: Unknown, voters: Value) -> Unknown:
        return Unknown(value.sources, min(max(value.sameness, Sameness.WARP), sameness_of(voters)))

    def _ballot(self, predicate: Value) -> Value:
        def ballot(flags: Any, lane: Any) -> Any:
            lane = np.atleast_2d(np.asarray(lane, np.uint64))
            sums = np.add.reduceat((flags & 1) << lane, np.arange(0, lane.shape[1], WARP), axis=1)
            return np.repeat(sums, WARP, axis=1)[:, : lane.shape[1]]

        return self.pool.apply(ballot, predicate, self.own_lane)


def _pick(values: Any, source: Any, lane: Any) -> Array:
    """Each thread gets the value of lane `source` of its own warp."""
    thread = np.arange(np.size(lane))[None, :]
    source = np.minimum(thread // WARP * WARP + np.asarray(source).astype(np.int64) % WARP, thread.size - 1)
    values, source = np.broadcast_arrays(np.asarray(values, np.uint64), source)
    return np.take_along_axis(values, source, axis=1)


def source_lanes(parts: tuple[str, ...], own: Array, lane: Any, clamp: Any) -> Any:
    """The lane that each thread of a shuffle reads; 32 more than its own where that is out of range."""
    own, lane, segment, bound = (
        np.asarray(field & 31).astype(np.int64) for field in (own, lane, clamp >> 8, clamp)
    )
    first, last = own & segment, own & segment | bound & ~segment
    if "up" in parts:
        return np.where(own - lane >= last, own - lane, own + WARP)
    source = own + lane if "down" in parts else own ^ lane if "bfly" in parts else first | lane & ~segment
    return np.where(source <= last, source, own + WARP)
