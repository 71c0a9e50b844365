"""Whether unknown data can part lanes that must stay together (PTX ISA 9.5).

Both sides of such a branch are run with every lane that could take them. That hides a split, so an
instruction that needs its lanes together is decided only if they provably agree on each such branch.

It can miss: a mask from activemask, match or a binary partition is taken to name the lanes that use it.
"""

from collections.abc import Iterable
from functools import cache, partial
from itertools import product

from unrace.checker.judging.dataflow.numbering import guard_numbers
from unrace.checker.rules.functions import comparison_function
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Scheduler, Split
from unrace.checker.values import MASK64, Sameness, Unknown, Value
from unrace.ir import ops
from unrace.ir.operands import Operand, names_in
from unrace.model.threads import members

_MAX_STEPS_FROM_A_MASK = 64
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
        self._numbers = cache(partial(guard_numbers, machine.kernel))
        self._only_leaves = cache(self._leaves)

    def reset(self) -> None:
        pass

    def require_agreement(self, op: ops.Op, lanes: Lanes, guard: Value, sets: list[int], unit: str) -> None:
        """Each of `sets` must come as a whole."""
        for split in self._around(op, guard):
            if not self._agree(split, lanes, sets):
                self._give_up(op, split.guard, f"whether the whole {unit} comes here")

    def check_mask(
        self,
        op: ops.Exchange | ops.WarpBarrier,
        lanes: Lanes,
        guard: Value,
        mask: Value,
        sets: list[int],
        *,
        may_exit: bool,
    ) -> None:
        """`sets` are the threads that the mask names. With `may_exit`, lanes that exit need not come."""
        assert op.members is not None
        splits = [
            split
            for split in self._around(op, guard)
            if not (may_exit and split.other is not None and self._only_leaves(split.other))
        ]
        voted = [split for split in self._around(op, guard) if self._is_ballot_of(op.members, split)]
        parting = [split for split in splits if split not in voted and not self._agree(split, lanes, sets)]
        if not parting and (voted or not isinstance(mask, Unknown)):
            return
        if self._follows_active_lanes(op) or (not parting and self._is_side_of_a_vote(op.members)):
            self.machine.assume("a mask that a warp works out for itself names the lanes that use it")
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
        if split.guard.sameness >= Sameness.WARP or all(each.bit_count() == 1 for each in sets):
            return True
        numbers = self._numbers(self.program.position_of[split.op])
        return all(len(set(numbers[members(each & lanes.mask)].tolist())) <= 1 for each in sets)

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
        answers = [_answers(each, first, second) for each in (first, second)]
        if answers[0] is None or answers[1] is None:
            return False
        return all((ours == theirs) == is_same for ours, theirs in zip(answers[0], answers[1], strict=True))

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

    def _is_side_of_a_vote(self, mask: Operand) -> bool:
        """As in a binary partition, where each lane takes the vote or its complement."""
        choice = self._definition(mask)
        is_choice = isinstance(choice, ops.Compute) and choice.operation.name in ("selp", "xor")
        return is_choice and self._comes_from(names_in(mask), ("vote",))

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


def _answers(test: ops.Compute, *both: ops.Compute) -> list[int] | None:
    """A comparison's results on every case that tells two comparisons of the same registers apart."""
    compare = (
        test.operation.name == "setp" and len(test.arguments) == 2 and comparison_function(test.operation)
    )
    registers = sorted({name for each in both for name in each.sources})
    if not compare or len(registers) > 2 or set(test.sources) != set(registers):
        return None
    edges = [0, *(1 << bits - 1 for bits in (16, 32, 64))]  # beside these lie the extremes, and NaN
    edges += [operand for each in both for operand in each.arguments if isinstance(operand, int)]
    values = [edge + step & MASK64 for edge in edges for step in (-1, 0, 1)]
    cases = (dict(zip(registers, case, strict=True)) for case in product(values, repeat=len(registers)))
    return [
        int(
            compare(*(each & MASK64 if isinstance(each, int) else case[str(each)] for each in test.arguments))
        )
        for case in cases
    ]
