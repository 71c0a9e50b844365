"""Whether unknown data can part lanes that must stay together (PTX ISA 9.5).

Both sides of such a branch are run with every lane that could take them. That hides a split, so an
instruction that needs its lanes together is decided only if they provably agree on each such branch.

It can miss: a mask from activemask or match is taken to name the lanes that use it.
"""

from collections.abc import Iterable
from functools import cache

from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Scheduler, Split
from unrace.checker.values import Sameness, Unknown, Value
from unrace.ir import ops
from unrace.ir.operands import Operand, names_in

_MAX_STEPS_FROM_A_MASK = 64
_OPPOSITES = [{"eq", "ne"}, {"lt", "ge"}, {"le", "gt"}, {"lo", "hs"}, {"ls", "hi"}]
_FLOAT_OPPOSITES = [
    {pair[0], pair[1] + "u"} for each in _OPPOSITES for pair in (sorted(each), sorted(each)[::-1])
]
_MEETS = (
    ops.Exchange,
    ops.WarpBarrier,
    ops.NamedBarrier,
    ops.ClusterArrive,
    ops.ClusterWait,
    ops.MbarrierWait,
)


class UnknownSplits:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.scheduler = machine, machine.unit(Scheduler)
        self.program, self.flow = machine.kernel.program, machine.kernel.flow
        self._only_leaves = cache(self._leaves)

    def reset(self) -> None:
        pass

    def require_agreement(self, op: ops.Op, lanes: Lanes, guard: Value, sets: list[int], unit: str) -> None:
        """Each of `sets` must come as a whole."""
        for split in self._around(op, guard):
            if not self._agree(split, lanes, sets):
                self._give_up(op, split.guard, f"whether the whole {unit} comes here")

    def check_mask(
        self, op: ops.Exchange | ops.WarpBarrier, lanes: Lanes, guard: Value, mask: Value, sets: list[int]
    ) -> None:
        """`sets` are the threads that the mask names, if it is known. Lanes that exit need not come."""
        assert op.members is not None
        splits = [
            split
            for split in self._around(op, guard)
            if not (split.other is not None and self._only_leaves(split.other))
        ]
        voted = [split for split in self._around(op, guard) if self._is_ballot_of(op.members, split)]
        parting = [split for split in splits if split not in voted and not self._agree(split, lanes, sets)]
        if not parting and (voted or not isinstance(mask, Unknown)):
            return
        if self._follows_active_lanes(op):
            self.machine.assume("a mask from activemask or match names the lanes that use it")
        elif isinstance(mask, Unknown):
            self._give_up(op, mask, "a member mask")
        else:
            self._give_up(op, parting[0].guard, "whether all the lanes of the member mask come here")

    def _around(self, op: ops.Op, guard: Value) -> list[Split]:
        own = [Split(op, guard, not op.negated, None)] if isinstance(guard, Unknown) else []
        return [*self.scheduler.splits, *own]

    def _give_up(self, op: ops.Op, value: Unknown, what: str) -> None:
        self.machine.ask_for(value)
        self.machine.gap(op, self.machine.explain(value, what))

    def _agree(self, split: Split, lanes: Lanes, sets: list[int]) -> bool:
        return split.guard.sameness >= Sameness.WARP or all(each.bit_count() == 1 for each in sets)

    def _leaves(self, block: int) -> bool:
        """Whether threads that go there exit without waiting for anything."""
        reached = self.flow.reach([block], lambda _: True)
        return not any(self.flow.block_of[at] in reached for at, _ in self.program.find(*_MEETS))

    def _is_ballot_of(self, mask: Operand, split: Split) -> bool:
        """Whether the mask is the vote on the very condition under which the threads came here."""
        ballot = self._definition(mask)
        if not (isinstance(ballot, ops.Exchange) and ballot.mode == "ballot"):
            return False
        voted = str(ballot.arguments[0])
        first, second = self._definition(voted.lstrip("!")), self._definition(split.op.guard or 0)
        is_same = voted.startswith("!") != split.outcome
        if first is None or first is second:
            return first is not None and is_same
        if not (isinstance(first, ops.Compute) and isinstance(second, ops.Compute)):
            return False
        alike = first.arguments == second.arguments and first.operation[:2] == second.operation[:2]
        if not alike or first.operation.name != "setp" or len(first.arguments) != 2:
            return False
        relations = {first.operation.modifiers[0], second.operation.modifiers[0]}
        opposites = _FLOAT_OPPOSITES if "f" in first.operation.types[-1] else _OPPOSITES
        return len(relations) == 1 if is_same else relations in opposites

    def _definition(self, operand: Operand) -> ops.Op | None:
        """The one operation that gives a register its value, through copies."""
        for _ in range(_MAX_STEPS_FROM_A_MASK):
            writers = self.program.written_by(operand) if isinstance(operand, str) else []
            if len(writers) != 1 or writers[0].guard:
                break
            if not isinstance(writers[0], ops.Move) or len(writers[0].values) > 1:
                return writers[0]
            operand = writers[0].values[0]
        return None

    def _follows_active_lanes(self, op: ops.Exchange | ops.WarpBarrier) -> bool:
        """Cooperative groups also branch on the active mask, to use a full one where it is full."""
        block = self.flow.block_of[self.program.position_of[op]]
        guards = [self.flow.last(branch).guard or "" for branch in self.flow.controllers[block]]
        return self._comes_from(names_in(op.members or 0), ("active_mask", "match")) or self._comes_from(
            guards, ("active_mask",)
        )

    def _comes_from(self, registers: Iterable[str], kinds: tuple[str, ...]) -> bool:
        stack, seen = list(registers), set[str]()
        while stack and len(seen) < _MAX_STEPS_FROM_A_MASK:
            seen.add(register := stack.pop())
            for writer in self.program.written_by(register):
                if isinstance(writer, ops.Exchange) and writer.kind in kinds:
                    return True
                if isinstance(writer, ops.Compute | ops.Move | ops.Exchange):
                    stack += sorted(set(writer.sources) - seen)
        return False
