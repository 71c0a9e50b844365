"""What the code alone says of two stores. That is quick, and settles most of a compiler's replicated
stores."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

from unrace.checker.judging.dataflow.dependences import Dependences
from unrace.checker.judging.dataflow.domain import Bytes
from unrace.checker.judging.dataflow.numbering import Numbered, Numbering
from unrace.checker.judging.dataflow.numbers import STRICT, Numbers
from unrace.checker.judging.dataflow.operands import operands_of
from unrace.checker.judging.equality.comparing import Likeness, compare_pairs
from unrace.checker.judging.equality.races import Pairs, Race
from unrace.checker.outcomes import Run
from unrace.checker.values import MASK64
from unrace.ir import ops
from unrace.ir.operands import Address
from unrace.ir.ops import Op
from unrace.ordering.events import Access
from unrace.ordering.trace import distinct_events

_OFFSET_BITS = 0xFFFF


class _Side(NamedTuple):
    op: Op
    numbered: Numbered
    data: Bytes

    @property
    def is_known(self) -> bool:
        return isinstance(self.op, ops.Store) and all(len(value) == 1 for value in self.numbered.inputs[1:])

    @property
    def starts(self) -> Bytes:
        address = next(operand for operand in self.op.inputs if isinstance(operand, Address))
        return self.numbered.inputs[0][STRICT] + (address.offset & MASK64)


class FromCode:
    def __init__(self, dependences: Dependences, stores: list[Op], runs: list[Run]) -> None:
        self.dependences, self.stores, self.runs = dependences, stores, runs
        self._numbered = cache(self._number)

    def compare(self, race: Race) -> Likeness:
        """UNMET if the code does not settle it."""
        ours, theirs = (self._numbered(True).get(op) for op in race.stores)
        if not ours or not theirs:
            return Likeness.UNMET
        if self._are_one_constant(ours, theirs):
            return Likeness.SAME
        pairs = race.pairs(ours.data.shape[2])
        found = max(
            [Likeness.UNMET, *(compare_pairs(ours.data, theirs.data, each, False, 0) for each in pairs)]
        )
        if found > Likeness.SAME and ours.is_known and theirs.is_known:
            return Likeness.DIFFERENT
        is_timely = race.first is race.second or all(self._are_in_step(ours, theirs, each) for each in pairs)
        if race.first.cta != race.second.cta or not is_timely:
            return Likeness.UNMET
        if found > Likeness.SAME and (mirrors := self.dependences.mirrors(ours.op)):
            found = self._mirrored(race, pairs, mirrors)
        return found if found < Likeness.UNKNOWN else Likeness.UNMET

    def _mirrored(self, race: Race, pairs: list[Pairs], mirrors: int) -> Likeness:
        ours, theirs = (self._numbered(False).get(op) for op in race.stores)
        if not ours or not theirs:
            return Likeness.UNKNOWN
        return max(compare_pairs(ours.data, theirs.data, each, False, mirrors) for each in pairs)

    def _are_one_constant(self, ours: _Side, theirs: _Side) -> bool:
        """Whether every thread of every CTA stores the same at both, whenever it does."""
        a, b = ours.data, theirs.data
        is_one_byte = (a == a.flat[0]).all() and (b == a.flat[0]).all()
        is_aligned = (
            isinstance(ours.op, ops.Store) and isinstance(theirs.op, ops.Store) and a.shape == b.shape
        )
        if not (is_one_byte or (is_aligned and (a == a[:, :1]).all() and (a == b).all())):
            return False
        names = [name for side in (ours, theirs) for name in operands_of(side.op)[1:]]
        return all(self.dependences.is_invariant(n) and not self.dependences.depends_on_cta(n) for n in names)

    def _are_in_step(self, ours: _Side, theirs: _Side, pairs: Pairs) -> bool:
        """Whether what the numbers say of one pass holds for any two passes in which the two meet.

        It does if both threads store there in the same passes: the one that is behind then catches up.
        """
        dependences = self.dependences
        blocks = {dependences.block_of(side.op) for side in (ours, theirs)}
        names = (name for side in (ours, theirs) for name in operands_of(side.op)[1:])
        if not any(map(dependences.is_in_loop, blocks)) or all(map(dependences.is_invariant, names)):
            return True
        distances = theirs.starts[:, pairs.theirs] - ours.starts[:, pairs.ours] & _OFFSET_BITS
        paths = ours.numbered.control[STRICT, pairs.ours] == theirs.numbered.control[STRICT, pairs.theirs]
        return len(blocks) == 1 and bool((distances == pairs.distance & _OFFSET_BITS).all() and paths.all())

    def _number(self, strict_only: bool) -> dict[Op, _Side]:
        dependences, groups = self.dependences, defaultdict(set)
        for event in distinct_events([run.trace for run in self.runs]):
            if type(event) is Access and not event.kind.writes:
                groups[event.origin].add(event.mask)
        numbering = Numbering(dependences.kernel, dependences, Numbers(strict_only=strict_only), groups)
        plain = (op for op in self.stores if not isinstance(op, ops.BulkCopy))
        found = numbering.of([op for op in plain if strict_only or dependences.mirrors(op)])
        sides = ((op, numbered, numbering.data_of(op, numbered)) for op, numbered in found.items())
        return {op: _Side(op, numbered, data) for op, numbered, data in sides if data is not None}
