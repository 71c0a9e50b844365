"""Branches: on which the threads agree, disagree, or depend on unknown data."""

from functools import cached_property
from operator import itemgetter

from unrace.checker.outcomes import Undecided
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.scheduler import Split
from unrace.checker.simt.segments import LANES, Group, Registers, Segment
from unrace.checker.slicing.lowering import Effect, Item, Lowering
from unrace.checker.values import Sameness, Unknown, Value, Varying, unknown_from
from unrace.ir import ops

_MAX_NESTED_GUESSES = 40
_REPEATS_THAT_SETTLE = 2
_SPLITS_BEFORE_MERGING = 2
LOOPS_END = "loops whose length depends on unknown data come to an end"
Sides = list[tuple[int, Segment]]


class Branch:
    """Ends block `block`. `entries` must hold every block's first segment before it runs."""

    def __init__(self, lowering: Lowering, block: int, entries: dict[int, Segment]) -> None:
        self.lowering, self.block, self.entries = lowering, block, entries
        self.machine, self.scheduler, self.flow = lowering.machine, lowering.scheduler, lowering.flow
        self.op = op = lowering.at(self.flow.starts[block + 1] - 1)
        self.index = op.index if isinstance(op, ops.Branch) else None
        self.reads: tuple[int, ...] = (LANES, lowering.guard(), lowering.read(self.index))
        self.key = itemgetter(*self.reads)
        self.plans = self.machine.memo(self._plan)
        self._exploring = self._classes_split = 0
        self._last_split: object = None
        self._visits = self.machine.memo(lambda *_: [0], stateful=True)

    def finish(self, group: Group, _: Segment) -> Segment | None:
        plan = self.plans[self.key(group.registers)]
        if type(plan) is Segment:
            return plan
        if type(plan) is Unknown:
            return self._follow_unknown(group, plan)
        if type(plan) is not list:
            return self._run_for_all_clusters(group, plan)
        if group.lanes.maybe:
            return self._run_each_side(group, plan, None)
        return self.scheduler.diverge(group, plan, self.join, in_loop=self.repeats)

    @cached_property
    def join(self) -> Segment:
        return self.entries[self.flow.joins[self.block]]

    @cached_property
    def effect(self) -> Effect:
        """The most that anything between here and the join does."""
        region, block_of = self.flow.region(self.block), self.flow.block_of
        return max(
            (e for at, e in self.lowering.effects.items() if block_of[at] in region), default=Effect.NONE
        )

    @cached_property
    def converges(self) -> bool:
        """Whether anything between here and the join needs its lanes together."""
        return any(item.converges for item in self._items)

    @cached_property
    def _can_merge(self) -> bool:
        """Whether it is safe to take both sides in every thread: they only read, or touch global memory."""
        body, region = self.flow.program.body, self.flow.region(self.block)
        inside = (
            (body[at], effect)
            for at, effect in self.lowering.effects.items()
            if self.flow.block_of[at] in region
        )
        return (
            self.index is None
            and not (self._holds_loops or self.converges or any(item.may_block() for item in self._items))
            and all(
                isinstance(op, ops.Load) or (effect == Effect.GLOBAL and isinstance(op, ops.MemoryOp))
                for op, effect in inside
                if effect
            )
        )

    def _plan(self, lanes: Lanes, guard: Value, index: Value) -> Segment | Sides | Unknown | Varying:
        """A branch that keeps dividing the grid, as a border test does, is run for all clusters at once."""
        machine = self.machine
        if not isinstance(guard, Varying) or not guard.by_cluster or not machine.focus.merges_branches:
            return self._sides(lanes, guard, index)
        if self._can_merge and (self._classes_split >= _SPLITS_BEFORE_MERGING or machine.clusters_guard != 1):
            return guard
        alive = machine.group.alive.sum()
        plan = self._sides(lanes, guard, index)
        if machine.group.alive.sum() < alive and self._last_split is not machine.run:
            self._classes_split, self._last_split = self._classes_split + 1, machine.run
        return plan

    def _run_for_all_clusters(self, group: Group, guard: Varying) -> Segment:
        """Global accesses keep their exact guards. Shared reads count as possible in every thread."""
        machine, registers, pool = self.machine, group.registers, self.machine.pool
        machine.run.has_merged_branches = True
        taken = self.lowering.negate(guard) if self.op.negated else guard
        outer, ends = machine.clusters_guard, []
        for runs, target in zip(
            (self.lowering.negate(taken), taken), self.flow.targets[self.block], strict=True
        ):
            side = Group(group.cta, registers.copy(), self.entries[target])
            if side.segment is not self.join:
                side.registers[LANES] = group.lanes.doubted()
                machine.clusters_guard = machine.both[runs, outer]
                self.scheduler.advance(side, side.segment, self.join)
            ends.append(side.registers)
        machine.clusters_guard = outer
        for slot in self.scheduler.live[self.join]:
            registers[slot] = pool.choose(taken, ends[1][slot], ends[0][slot])
        return self.join

    def _sides(self, lanes: Lanes, guard: Value, index: Value) -> Segment | Sides | Unknown:
        targets = self.flow.targets[self.block]
        if isinstance(guard, Unknown) and self.index is None:
            taken, passed = (
                self.machine.possibly(lanes, guard, side != self.op.negated) for side in (True, False)
            )
            if taken & passed:
                return guard
        else:
            running = self.machine.active(lanes, guard, self.op, synchronises=True)
            taken = running.mask if running else 0
        sides = {targets[0]: lanes.mask ^ taken}
        if taken:
            table = targets[1:] if self.op.guard else targets
            for some, (entry,) in self.machine.spread(lanes.only(taken), self.op, "a jump's target", index):
                if entry >= len(table):
                    raise Undecided(self.op, "a jump goes past the end of its table")
                sides[table[entry]] = sides.get(table[entry], 0) | some.mask
        if any(mask and target in self.flow.trapping for target, mask in sides.items()):
            raise Undecided(self.op, "the kernel traps here")
        plan = [(mask, self.entries[target]) for target, mask in sides.items() if mask]
        return plan if len(plan) > 1 else plan[0][1]

    def _follow_unknown(self, group: Group, guard: Unknown) -> Segment | None:
        machine, lanes, registers = self.machine, group.lanes, group.registers
        if self._holds_loops:
            machine.assume(LOOPS_END)
        if self.effect <= Effect.LOCAL and not self.flow.endless.isdisjoint(self.flow.region(self.block)):
            machine.ask_for(guard)
            raise Undecided(self.op, machine.explain(guard, "whether the threads enter an endless loop"))
        if self.effect == Effect.NONE and not self.converges:
            self._forget_written(registers, guard)
            return self.join
        if self.effect != Effect.NONE:
            (machine.note_unknown if self.effect == Effect.GLOBAL else machine.ask_for)(guard)
        passed, taken = self.flow.targets[self.block]
        sides = [
            (machine.possibly(lanes, guard, side != self.op.negated), self.entries[target])
            for side, target in ((False, passed), (True, taken))
        ]
        certain = [(mask & ~sides[1 - at][0], segment) for at, (mask, segment) in enumerate(sides)]
        if not lanes.maybe and any(mask for mask, _ in certain):
            undecided = sides[0][0] & sides[1][0], self.again
            return self.scheduler.diverge(
                group, [side for side in (undecided, *certain) if side[0]], self.join
            )
        if self.effect < Effect.LOCAL or (
            self.effect == Effect.LOCAL and (self.is_in_loop or not machine.can_guess(guard, lanes))
        ):
            return self._run_each_side(group, sides, guard)
        leaves = not self.flow.reach([taken], lambda block: block != self.flow.joins[self.block]) & {
            self.block
        }
        if self.repeats and self._has_settled(group):
            return sides[leaves][1]
        outcome = machine.guess(guard, lanes, self.op, leaves != self.op.negated)
        return sides[outcome != self.op.negated][1]

    @cached_property
    def again(self) -> Segment:
        return Segment(self.op, finish=self.finish)

    @cached_property
    def is_in_loop(self) -> bool:
        return self.flow.on_cycle(self.block)

    @cached_property
    def repeats(self) -> bool:
        """Whether it decides how often a loop runs."""
        return self.block in self.flow.region(self.block)

    @cached_property
    def _holds_loops(self) -> bool:
        region = self.flow.region(self.block)
        return any(
            after <= block and after in region for block in region for after in self.flow.successors[block]
        )

    def _has_settled(self, group: Group) -> bool:
        """A loop whose known values have repeated would only repeat its events."""
        live = {
            slot
            for block in self.flow.successors[self.block]
            for slot in self.scheduler.live[self.entries[block]]
        }
        known = (
            None if type(group.registers[slot]) is Unknown else group.registers[slot] for slot in sorted(live)
        )
        visits = self._visits[group.lanes, *known]
        visits[0] += 1
        return bool(visits[0] > _REPEATS_THAT_SETTLE)

    def _run_each_side(self, group: Group, sides: Sides, guard: Unknown | None) -> Segment | None:
        """Runs them one after the other, as things that may happen. Neither can block."""
        registers, pool = group.registers, self.machine.pool
        if guard and self.repeats:
            if self._exploring:
                return None
            self._forget_written(registers, guard)
        if self._exploring > _MAX_NESTED_GUESSES:
            raise Undecided(self.op, "a loop under a branch on unknown data divides its threads too often")
        ends, splits, depth = [], self.scheduler.splits, len(self.scheduler.splits)
        self._exploring += 1
        try:
            for taken, (mask, segment) in enumerate(sides):
                if guard:
                    other = self.flow.targets[self.block][1 - taken]
                    splits.append(Split(self.op, guard, bool(taken) != self.op.negated, other))
                side = Group(group.cta, registers.copy(), segment)
                side.registers[LANES] = group.lanes.only(mask).doubted()
                self.scheduler.advance(side, segment, self.join)
                ends.append((side.lanes.predicate, side.registers))
                del splits[depth:]
        finally:
            self._exploring -= 1
        for slot in self.scheduler.live[self.join]:
            value = ends[0][1][slot]
            for predicate, theirs in ends[1:]:
                value = pool.choose(guard or predicate, theirs[slot], value)
            registers[slot] = value
        if guard and self.repeats:
            self._forget_written(registers, guard)
        return self.join

    def _forget_written(self, registers: Registers, guard: Unknown) -> None:
        """Threads that agree on the guard, and on all that the region reads, agree on what it writes."""
        steps = [item for item in self._items if item.table is not None and not item.emits]
        sameness = Sameness.NONE
        if guard.sameness and all(item.reads != (LANES,) for item in steps):
            slots = {slot for item in steps for slot in (item.destination, *item.reads)} - {LANES}
            values = [registers[slot] for slot in slots if isinstance(registers[slot], Value)]
            sameness = unknown_from([guard, *values]).sameness
        for item in steps:
            registers[item.destination] = Unknown(guard.sources, sameness)

    @cached_property
    def _items(self) -> list[Item]:
        region, block_of = self.flow.region(self.block), self.flow.block_of
        inside = (parts for at, parts in self.lowering.items.items() if block_of[at] in region)
        return [item for parts in inside for part in parts for item in part]
