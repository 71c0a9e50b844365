"""Loops must end, including those that touch nothing and so would be left out of the slice.

A counted loop steps a register by a fixed amount, and leaves on comparing it with a fixed bound. The register
takes every value of one residue class and no other, so whether the loop ends can be told without running it.
"""

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from unrace.checker.rules.functions import comparison_function
from unrace.checker.rules.registers import needs_no_data
from unrace.checker.simt.segments import LANES, Group, Segment
from unrace.checker.slicing.branches import Branch
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.slicing.trip_counts import Leavers, is_repeatable
from unrace.checker.values import Unknown, Value, Varying, where
from unrace.ir import ops
from unrace.ir.flow import Flow
from unrace.ir.integers import INTEGER_BITS, mask_of
from unrace.ir.operands import Operand, Scalar

_MAX_COPIES = 8
_PASSES_BETWEEN_TESTS = 4096
_SPLITS_BEFORE_CARRYING, _FAILURES_TO_CARRY, _TRIPS_WORTH_CARRYING = 12, 2, 40


class CountedLoop(NamedTuple):
    comparison: ops.Operation
    counter_is_first: bool
    leaves_if: bool
    counter: Scalar
    bound: Scalar
    step: Scalar

    def ends(self, counter: Any, bound: Any, step: Any) -> Any:
        """Some value of the class leaves if one of its extremes does, signed or unsigned, or the bound."""
        compare, bits = comparison_function(self.comparison), INTEGER_BITS[self.comparison.types[-1]]
        assert compare
        full, half = mask_of(bits), 1 << bits - 1
        fixed = (step & full ^ full) & (step & full) + full & full  # the low bits, which never change
        lowest, highest = counter & fixed, counter & fixed | full ^ fixed
        flipped = half & (full ^ fixed)
        hit = where((bound ^ counter) & fixed == 0, bound, lowest)
        leaves = 0
        for value in (lowest, highest, lowest ^ flipped, highest ^ flipped, hit):
            leaves = leaves | (compare(value, bound) if self.counter_is_first else compare(bound, value)) ^ (
                not self.leaves_if
            )
        return leaves

    @property
    def always_ends(self) -> bool:
        """Whatever the counter starts at, and whatever the bound if that is a register."""
        full = mask_of(INTEGER_BITS[self.comparison.types[-1]])
        bounds = (
            [self.bound & full] if isinstance(self.bound, int) else [0, full, full >> 1, full ^ full >> 1]
        )
        step = self.step & full if isinstance(self.step, int) else 0
        return all(self.ends(start, bound, step) for bound in bounds for start in (0, full, bound ^ 1, bound))


class CountedBranch(Branch):
    """The exit of a counted loop. A loop that only counts is not run at all."""

    def __init__(
        self, lowering: Lowering, block: int, entries: dict[int, Segment], loop: CountedLoop
    ) -> None:
        super().__init__(lowering, block, entries)
        self.loop = loop
        self.slots = [lowering.read(operand) for operand in (loop.counter, loop.bound, loop.step)]
        self.reads += tuple(self.slots)
        self._ends = self.machine.memo(partial(lowering.pool.apply, loop.ends))
        self._passes = self._failures = 0
        self._stay = self.machine.memo(lambda _: [None], stateful=True)

    def finish(self, group: Group, segment: Segment) -> Segment | None:
        self._passes += 1
        if self._only_counts or not self._passes % _PASSES_BETWEEN_TESTS:
            lanes, ends = (
                group.registers[LANES],
                self._ends[tuple(group.registers[slot] for slot in self.slots)],
            )
            if not isinstance(ends, Unknown):
                if stuck := lanes.mask ^ self.machine.true_in[ends, lanes]:
                    problem = "this loop never ends: its counter never meets its bound"
                    self.machine.fail("hang", problem, self.op, lanes.only(stuck))
                if self._only_counts:
                    return self.join
        guard, stay = group.registers[self.reads[1]], self._stay[group.cta.index]
        if (
            stay[0] is None
            and self._classes_split >= _SPLITS_BEFORE_CARRYING
            and self._can_carry(group, guard)
        ):
            stay[0] = Leavers(self.machine, self.scheduler.live[self._ways[0]])
        if stay[0] is None:
            return Branch.finish(self, group, segment)
        return self._carry(group, segment, guard, stay)

    def _carry(self, group: Group, segment: Segment, guard: Value, stay: list[Any]) -> Segment | None:
        """Goes round as long as any cluster of the class does."""
        leavers: Leavers = stay[0]
        if isinstance(guard, Unknown) or getattr(guard, "by_thread", False) or not group.lanes.is_everyone:
            leavers.give_up()
            stay[0], self._failures = None, self._failures + 1
            return Branch.finish(self, group, segment)
        holds = np.asarray(guard if isinstance(guard, int) else guard.array[:, 0]) & 1 == 1
        if leavers.go_round(group.registers, holds != self.loop.leaves_if):
            return self._ways[1]
        is_long = len(leavers.trip_ends) > _TRIPS_WORTH_CARRYING
        stay[0], self._failures = None, self._failures + (not leavers.leave(group.registers) and is_long)
        return self._ways[0]

    def _can_carry(self, group: Group, guard: Value) -> bool:
        machine = self.machine
        is_by_cluster = isinstance(guard, Varying) and guard.by_cluster and not guard.by_thread
        is_alone = group.lanes.is_everyone and not group.lanes.maybe and machine.kernel.cluster_size == 1
        is_worth_it = self._failures < _FAILURES_TO_CARRY and machine.clusters_guard == 1
        is_alone = is_alone and not machine.focus.as_events
        return is_by_cluster and is_alone and is_worth_it and self._is_repeatable

    @cached_property
    def _is_repeatable(self) -> bool:
        flow = self.flow
        inside = (
            flow.program.body[at] for block in _Loop(flow, self.block).blocks for at in flow.positions(block)
        )
        return all(is_repeatable(self.lowering, op) for op in inside)

    @cached_property
    def _ways(self) -> list[Segment]:
        """Out of the loop, and round it."""
        ways = [self.entries[target] for target in self.flow.targets[self.block]]
        return ways[::-1] if self.loop.leaves_if != self.op.negated else ways

    @cached_property
    def _only_counts(self) -> bool:
        """An inner loop must still be shown to end."""
        if self.effect != Effect.NONE or self.converges:
            return False
        region, written = self.flow.region(self.block), {item.destination for item in self._items}
        is_innermost = not any(
            self.flow.on_cycle(each, lambda b: b in region and b != self.block)
            for each in region - {self.block}
        )
        return is_innermost and written.isdisjoint(self.scheduler.live[self.join])


def loop_exits(flow: Flow) -> list[int]:
    """The blocks whose branch decides how often a loop runs."""
    latches = (block for block, after in enumerate(flow.successors) if min(after, default=block + 1) <= block)
    exits: set[int] = set()
    for latch in latches:
        branches = [latch] if len(flow.successors[latch]) > 1 else flow.controllers[latch]
        exits.update(branch for branch in branches if branch in flow.region(branch))
    return sorted(exits)


def depends_on_data(flow: Flow, block: int) -> bool:
    """Whether anything but indices and parameters decides this branch, or whether it is reached."""
    branches, stack = {block}, [block]
    while stack:
        branch = flow.last(stack[-1])
        if not needs_no_data(flow.program, branch.guard or 0):
            return True
        new = set(flow.controllers[stack.pop()]) - branches
        stack += new
        branches |= new
    return False


def counted_loop(flow: Flow, block: int) -> CountedLoop | None:
    """If the block's branch is the only way out of a counted loop."""
    branch, region = flow.last(block), flow.region(block)
    outside = [
        target not in region or block not in flow.reach([target], region.__contains__)
        for target in flow.targets[block]
    ]
    if not branch.guard or block not in region or sorted(outside) != [False, True]:
        return None
    loop = _Loop(flow, block)
    test = loop.writer(branch.guard)
    if loop.has_other_exits or not isinstance(test, ops.Compute) or test.operation.name != "setp":
        return None
    if (
        len(test.arguments) != 2
        or len(test.destinations) != 1
        or test.operation.types[-1] not in INTEGER_BITS
    ):
        return None
    for counter_is_first in (True, False):
        counter, bound = test.arguments[:: 1 if counter_is_first else -1]
        step = loop.step_of(counter, INTEGER_BITS[test.operation.types[-1]])
        if step is not None and (fixed := loop.invariant(bound)) is not None and isinstance(counter, str):
            return CountedLoop(
                test.operation, counter_is_first, outside[1] != branch.negated, counter, fixed, step
            )
    return None


class _Loop:
    def __init__(self, flow: Flow, block: int) -> None:
        self.flow, self.block, region = flow, block, flow.region(block)
        self.blocks = {each for each in region if block in flow.reach([each], region.__contains__)}
        self.has_other_exits = any(
            target not in self.blocks for each in self.blocks - {block} for target in flow.targets[each]
        )

    def writer(self, register: Operand) -> ops.Op | None:
        """Its one writer in the loop, if that runs exactly once in each iteration."""
        flow, inside = self.flow, self._writers(register)
        if len(inside) != 1 or flow.program.body[inside[0]].guard:
            return None
        home = flow.block_of[inside[0]]
        skipped = home != self.block and flow.on_cycle(self.block, lambda each: each in self.blocks - {home})
        repeated = home != self.block and flow.on_cycle(home, lambda each: each in self.blocks - {self.block})
        nested = flow.on_cycle(self.block, lambda each: each == self.block) and len(self.blocks) > 1
        return None if skipped or repeated or nested else flow.program.body[inside[0]]

    def invariant(self, operand: Operand) -> Scalar | None:
        if isinstance(operand, int) or (isinstance(operand, str) and not self._writers(operand)):
            return operand
        return None

    def step_of(self, counter: Operand, bits: int) -> Scalar | None:
        """Follows the counter back through copies and one addition, to itself."""
        register, steps = counter, []
        for _ in range(_MAX_COPIES):
            match self.writer(register):
                case ops.Move(values=(source,)):
                    register = source
                case ops.Compute(ops.Operation("add" | "sub" as name, (kind,), ()), _, (first, second)):
                    swaps = name == "add" and self.invariant(second) is None
                    register, step = (second, first) if swaps else (first, second)
                    steps.append(self.invariant(step) if INTEGER_BITS.get(kind) == bits else None)
                case _:
                    return None
            if register == counter:
                return steps[0] if len(steps) == 1 else None
        return None

    def _writers(self, register: Operand) -> list[int]:
        positions = self.flow.program.writers.get(str(register), ())
        return [at for at in positions if self.flow.block_of[at] in self.blocks]
